"""Which server is chosen: by ROUNDHOUSE_SERVER, or else by `server use`, which keeps its choice in a file."""

import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import platformdirs

from scheduler_app.errors import BadInput, RoundhouseError, suggestion

LOCAL = "local"
NAME = re.compile(r"[\w\[][\w.:\[\]-]{0,99}")


@dataclass(frozen=True)
class Server:
    name: str
    url: str  # With `ssh`, it is the address as that machine sees it.
    token: str = field(default="", repr=False)
    ssh: str = ""

    def __str__(self) -> str:
        return self.name


class Saved(NamedTuple):
    """What servers.json holds."""

    chosen: str
    servers: dict[str, Server]


def choice() -> str:
    """A name, a URL or LOCAL."""
    return os.environ.get("ROUNDHOUSE_SERVER", "").strip() or _read().chosen


def find(wanted: str, token: str | None = None) -> Server:
    """A saved token goes only to the server that it was saved for."""
    known = saved()
    if "://" in wanted:
        url = _checked_url(wanted)
        same = (server for server in known.values() if server.url == url and not server.ssh)
        server = next(same, Server(url, url))
    elif wanted in known:
        server = known[wanted]
    else:
        hint = suggestion(wanted, known) or " Give a URL with its scheme, or a name that `server` lists."
        raise BadInput(f"There is no server called {wanted}.{hint}")
    token = (token or os.environ.get("ROUNDHOUSE_TOKEN") or server.token).strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise BadInput("The token is not one word of plain characters. Copy it again.")
    return replace(server, token=token)


def saved() -> dict[str, Server]:
    return _read().servers


def choose(server: Server | None) -> None:
    """Saves the server as the chosen one. None chooses this machine's data folder."""
    known = saved() | ({server.name: server} if server else {})
    document = {"chosen": server.name if server else LOCAL, "servers": list(map(asdict, known.values()))}
    # A temporary file is private to the user, as tokens must be.
    with tempfile.NamedTemporaryFile("w", dir=_file().parent, delete=False) as draft:
        json.dump(document, draft, indent=2)
    Path(draft.name).replace(_file())


def check_name(name: str) -> None:
    if name == LOCAL or not NAME.fullmatch(name):
        raise BadInput(f"A server cannot be called {name!r}. Give another --name, such as lab.")


def _checked_url(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text)
        has_more = url.username or url.path.strip("/") or url.query or " " in text or not text.isprintable()
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not has_more:
            return f"{url.scheme}://{url.netloc.lower()}"
    # The text is not repeated, as it may hold a password or a sign-in link.
    raise BadInput("Write the server's URL as https://train.example.org, with no path or password.")


def _read() -> Saved:
    try:
        document = json.loads(_file().read_text())
        servers = {fields["name"]: Server(**fields) for fields in document["servers"]}
        return Saved(str(document["chosen"]), servers)
    except (FileNotFoundError, NotADirectoryError):
        return Saved(LOCAL, {})
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise RoundhouseError(f"Cannot read {_file()}: {cause}. Delete it, then choose again.") from None


def _file() -> Path:
    return data_folder() / "servers.json"


def data_folder() -> Path:
    home = os.environ.get("ROUNDHOUSE_HOME") or platformdirs.user_data_dir("roundhouse")
    return Path(home).expanduser()
