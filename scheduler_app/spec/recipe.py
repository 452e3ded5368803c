"""How a node makes the environment of a script or a command, beyond installing its list of dependencies."""

import re
from typing import Annotated, Literal

from packaging.requirements import Requirement
from pydantic import AfterValidator, BaseModel, Field

from scheduler_app.spec.contents import Text

MAX_ENTRIES = 10_000
VARIABLE = re.compile(r"\$\{([A-Z\d_]+)\}")  # as pip reads it
LOGIN = re.compile(r"https?://([^\s/@\"']+)@")
ONLY_A_VARIABLE = re.compile(r"\$\{\w+\}|\$[A-Z_]+")
NO_PASSWORD = ("", "x-oauth-basic")  # The user's name may then be a token.
SHORTEST_TOKEN = 20
LINUX = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}

Dependency = Annotated[str, AfterValidator(lambda line: str(Requirement(line)))]


class Recipe(BaseModel):
    """Paths are names in the snapshot."""

    # What knows the dependencies: the outline's list, a requirements file, the package's build, or uv.
    source: Literal["list", "file", "package", "uv"] = "list"
    file: Text = ""
    # Whether the layout's package is installed. Loose files that only look like one run from their folder.
    package: Literal["no", "if it builds", "yes"] = "if it builds"
    python: Text = ""  # the versions that a project of uv's allows
    indexes: list[Text] = Field([], max_length=MAX_ENTRIES)  # Poetry's, as lines for pip
    constraints: list[Dependency] = Field([], max_length=MAX_ENTRIES)  # from Poetry's lock
    pins: list[Dependency] = Field([], max_length=MAX_ENTRIES)  # of torch and its kin, wherever they stand
    cuda: str = Field("", pattern=r"^(cu\d{3})?$")  # of an index for torch
    variables: list[Text] = Field([], max_length=MAX_ENTRIES)  # that pip fills in
    inputs: list[Text] = Field([], max_length=MAX_ENTRIES)  # A change to one of these builds it anew.


def has_credentials(text: str) -> bool:
    """Whether a URL in it has a password or a token written out."""
    return any(_is_secret(*login.split(":", 1)) for login in LOGIN.findall(text))


def _is_secret(user: str, password: str = "") -> bool:
    if password in NO_PASSWORD:
        return len(user) >= SHORTEST_TOKEN and not ONLY_A_VARIABLE.fullmatch(user)
    return not ONLY_A_VARIABLE.fullmatch(password)


def credentials_refusal(instead: str = "Write ${NAME} in its place, and pass that with --env NAME") -> str:
    return f"a URL has a password or token, which would be stored and sent along in the clear. {instead}."
