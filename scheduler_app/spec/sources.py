"""From what a user names on their own machine to a bundle and its settings. It needs no Django, so that a
laptop prepares a submission for a server exactly as it does for itself."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

from scheduler_app.bundled import BASE_DIR
from scheduler_app.errors import BadInput
from scheduler_app.protocol.messages import storable
from scheduler_app.spec.bundle import Bundle, Wishes, own_or_example, pack, python_path
from scheduler_app.spec.commands import words_of
from scheduler_app.spec.data import as_setting, laid_over, located, with_header
from scheduler_app.spec.ignoring import git
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import layered
from scheduler_app.spec.project import COMMAND, goes_whole, working_folder
from scheduler_app.spec.script_bundle import pack_script
from scheduler_app.spec.scripts import with_placeholders
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.yaml_file import ExperimentFile, is_yaml


def examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BASE_DIR.glob("jobs/*.py"))}


def script_examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BASE_DIR.glob("jobs/scripts/*.py"))}


@dataclass(frozen=True)
class Request:
    path: Path
    args: Sequence[str] | None  # A script has them, even if it has none, and a job does not.
    flags: Mapping[str, Any]
    file: ExperimentFile | None = None
    entry: str | None = None  # as `packed` takes it

    @property
    def data(self) -> dict[str, str]:
        """The paths of `data` by name, without the header's. Flags replace the file's name by name."""
        layers = [(self.file.listed("data"), self.file.path.parent)] if self.file else []
        layers.append((self.flags.get("data", []), Path()))
        found = (located(Settings.parse({"data": given}).data, base, self._folder) for given, base in layers)
        return reduce(laid_over, found)

    @property
    def include(self) -> list[str]:
        """The file's patterns and the flags', without the header's. They add up."""
        layers: list[Any] = [self.file.listed("include") if self.file else [], self.flags.get("include", [])]
        return [pattern for given in layers for pattern in Settings.parse({"include": given}).include]

    def settings(self, outline: Outline) -> Mapping[str, Any]:
        data = with_header(outline.settings, self._folder, self.data)
        flags = {**self.flags, "data": as_setting(data)} if data else self.flags
        if outline.include:
            flags = {**flags, "include": outline.include}
        if not self.file:
            return flags
        outline = outline if self.args is None else with_placeholders(outline, list(self.args))
        return layered(self.file.settings(outline), flags)

    @property
    def _folder(self) -> Path:
        return working_folder(self.path, is_script=self.args is not None)


@contextmanager
def requested(source: Path, flags: Mapping[str, Any]) -> Iterator[Request]:
    """`source` may also be a YAML file. A refusal within the block then names its line."""
    if not is_yaml(source):
        if flags.get("command") is None:
            yield Request(source, flags.get("args"), flags)
        else:
            yield Request(source, words_of(flags["command"]), flags, entry=COMMAND)
        return
    file = ExperimentFile(source)
    if file.kind == "command":
        flags = {"command" if name == "args" else name: value for name, value in flags.items()}
    elif flags.get("command") is not None:
        raise BadInput(f"{source} names a {file.kind}, so it takes no command. Leave one out.", "command")
    with file.naming_lines(except_for=flags):
        yield _request_of(file, flags)


def _request_of(file: ExperimentFile, flags: Mapping[str, Any]) -> Request:
    """A command or a shell script runs in the file's folder."""
    folder = file.path.parent
    if file.kind == "command":
        words = words_of(flags["command"]) if "command" in flags else file.args()
        return Request(folder, words, flags, file, COMMAND)
    args = flags.get("args", file.args())
    path = file.job(examples() if args is None else script_examples())
    inside = Path(os.path.relpath(path, folder))
    if args is not None and goes_whole(inside.as_posix()) and ".." not in inside.parts:
        return Request(folder, args, flags, file, inside.as_posix())
    return Request(path, args, flags, file)


def packed(
    source: Path,
    args: Sequence[str] | None,
    target: Path,
    data: Mapping[str, str] = {},
    *,
    include: Sequence[str] = (),
    entry: str | None = None,
    uploaded: bool = False,
) -> Bundle:
    """Packs a file, a folder, a zip, or the example of that name. With `args` it is a script.

    With an `entry`, which is COMMAND or the path of a shell script, it is a folder or zip that goes whole.
    What was `uploaded` gets no modules from this machine's PYTHONPATH, which are not its sender's.
    """
    wishes = Wishes(data, include, search=[] if uploaded else python_path())
    known, kind = (examples(), "job") if args is None else (script_examples(), "script")
    source = own_or_example(source, str(source), known) if entry is None else source
    if not os.path.exists(source):  # noqa: PTH110  (Path raises on a name that is too long)
        raise BadInput(
            f"There is no file {source}. Give the path of a {kind} (a .py file, folder or zip) "
            f"or the name of an example: {', '.join(known)}.",
            "job",
        )
    try:
        if args is None:
            bundle = pack(source, target, wishes)
        else:
            bundle = pack_script(source, args, target, wishes, entry=entry, uploaded=uploaded)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or source}: {error.strerror}.", "job") from None
    folder = source if source.is_dir() else source.parent
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    branch = _git(folder, "branch", "--show-current")
    return replace(bundle, commit=commit, branch=branch)


def opened_weights(source: str) -> BinaryIO:
    """Reads the header first, so that a wrong file is refused at once, whatever its size."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadInput(f"{source} is not a file. Name a .safetensors file.", "init_from")
        with path.open("rb"):  # safetensors would not say why it cannot be read
            check_weights(path, source)
        return path.open("rb")
    except OSError as error:
        raise BadInput(f"init-from cannot read {source}: {error.strerror or error}.", "init_from") from None


def check_weights(path: Path, name: str) -> None:
    try:
        safe_open(path, framework="numpy")
    except SafetensorError:
        advice = "Save the weights with safetensors.torch.save_model."
        raise BadInput(f"{name} is not a safetensors file. {advice}", "init_from") from None


def _git(folder: Path, *arguments: str) -> str:
    return storable(git(folder, *arguments) or "").strip()
