"""Says at once when the user's code misses something that stayed behind, or saves where nothing comes back.

It runs in a script's process and in each Python of a command, so it imports little. Opening and listing are
heard as audit events. `stat` has none, so it is wrapped, as are the savers that open their files natively.
What other native code or a shell does goes unseen. It only tells, and never raises: a script may well go on
without the file, as when it then downloads it.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, TypedDict

from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.patching import around

if TYPE_CHECKING:
    from scheduler_app.protocol.messages import LeftBehind

# ruff: noqa: PTH100, PTH120 (this runs at each open, and pathlib is slow)

BRIEF = "ROUNDHOUSE_WATCHING"  # the variable with the path of the Brief
WRITING = os.O_WRONLY | os.O_RDWR
STANDARD_LIBRARY = os.path.dirname(os.__file__)
OUR_CODE = str(Path(__file__).parents[2])
TEMPORARY = ("/tmp/", "/var/tmp/", "/private/", "/var/folders/")
SYSTEM = ("/dev/", "/proc/", "/sys/", "/run/", "/etc/", "/usr/", "/var/log/")
CACHE_WORDS = ("cache", "-packages/", "/.", "/nltk_data", "/scikit_learn_data")
CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "WANDB_DIR")
# What follows the path of the rank's folder where we save: scripts/handover.py, and the kept states.
OUR_SAVES = ("/looks/", ".")
# These look at a path with no thought of reading it.
INCIDENTAL = {"makedirs", "mkdir", "realpath", "resolve", "rmtree", "samefile", "_samefile"}
WRAPPERS = {"wrapped", "_fetching_first", "_open", "_mkdir"}  # ours, around the user's calls


class Brief(TypedDict):
    top: str  # of the project. This and the next two are real paths.
    start: str
    nest: str  # What is written in it comes back.
    cache: str
    pipe: str
    named: list[str]  # the absolute paths among the arguments
    left_behind: list[LeftBehind]


def watch() -> None:
    if path := os.environ.get(BRIEF):
        Watcher(json.loads(Path(path).read_text())).install()


class Watcher:
    def __init__(self, brief: Brief) -> None:
        self.brief = brief
        self.rank_folder = os.path.dirname(brief["nest"])
        self.left = {
            os.path.normpath(f"{brief['top']}/{left['path']}"): left for left in brief["left_behind"]
        }
        self.thinned: dict[str, list[str]] = {}  # For each folder, what a listing at home would also have.
        for path, left in self.left.items():
            if left["is_listed"]:
                self.thinned.setdefault(os.path.dirname(path), []).append(path)
        self._told: set[str] = set()
        self._state = threading.local()

    def install(self) -> None:
        sys.addaudithook(self._audit)
        for name in ("stat", "lstat"):
            original = getattr(os, name)
            around(os, name, self._stat)
            for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if original in supported:
                    supported.add(getattr(os, name))
        if sys.version_info < (3, 11):
            around(Path, "stat", self._stat)
        sys.meta_path.append(self)
        when_imported(
            "torch.serialization", lambda module: self._wrap_saver(module, "_open_zipfile_writer", 0)
        )
        when_imported("safetensors.torch", lambda module: self._wrap_saver(module, "serialize_file", 1))

    # Hearing.

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._check(self._on_write if arguments[2] & WRITING else self._on_read, arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self._check(self._on_listing, arguments[0] or ".")
        elif event == "os.rename":
            self._check(self._on_write, arguments[1])
        elif event == "os.mkdir" and arguments[2] in (None, -1):
            self._check(self._make_way, arguments[0])

    def _stat(self, stat: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return stat(*arguments, **options)
        except FileNotFoundError:
            if arguments and options.get("dir_fd") is None:
                self._check(self._on_missing, arguments[0])
            raise

    def _wrap_saver(self, module: ModuleType, name: str, position: int) -> None:
        def save(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            for path in arguments[position : position + 1]:
                self._check(self._on_save, path)
            return original(*arguments, **options)

        if hasattr(module, name):
            around(module, name, save)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the last finder, this hears of the imports that fail."""
        for folder in path or sys.path:
            for suffix in ("", ".py"):
                self._check(self._on_import, f"{folder or '.'}/{name.rpartition('.')[2]}{suffix}")

    def _check(self, handle: Callable[[str], None], path: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike) or getattr(self._state, "is_busy", False):
            return
        self._state.is_busy = True
        try:
            with suppress(OSError, ValueError):
                handle(os.fsdecode(path))
        finally:
            self._state.is_busy = False

    # Judging.

    def _on_read(self, path: str) -> None:
        if not os.access(path, os.F_OK):
            self._on_missing(path)

    def _on_missing(self, given: str) -> None:
        if given.endswith(".pyc") or _is_incidental():
            return
        path = os.path.realpath(given)
        # Only data is linked in from outside.
        is_in_data = path != os.path.abspath(given) and _is_under(os.path.abspath(given), self.brief["nest"])
        if place := self._left_around(path):
            # Where all the rest of the folder stayed, any search of a library's would match.
            if place != self.brief["top"] or self._is_users_call():
                self._tell_of_left(place, f"looked for {self._shown(path)}")
        elif not _is_under(path, self.brief["top"]) and not is_in_data and self._may_be_at_home(path):
            shown = self._shown(path)
            entry = shown if _is_under(path, self.brief["nest"]) else f"NAME={shown} and read it as NAME"
            text = f"The code looked for {shown}, which is outside the project and not on this machine."
            self._tell(path, f"{text} If it is needed, add --data {entry}.")

    def _on_import(self, path: str) -> None:
        if (place := os.path.abspath(path)) in self.left:
            self._tell_of_left(place, f"tried to import {self._shown(place)}")

    def _on_listing(self, given: str) -> None:
        if not os.access(given, os.F_OK):
            self._on_missing(given)
            return
        path = os.path.realpath(given)
        places = [path] if path in self.left else self.thinned.get(path, [])
        # Libraries search the folders of imports, and we search all.
        is_searched = path == self.brief["top"] or path in sys.path
        if places and not _is_incidental() and (self._is_users_call() or not is_searched):
            pattern = _pattern_of_listing()
            if matching := [place for place in places if place == path or Path(place).match(pattern)]:
                self._tell_of_left(matching[0], f"listed {self._shown(path)}", others=len(matching) - 1)

    def _on_save(self, given: str) -> None:
        if not os.path.realpath(given).startswith(tuple(self.rank_folder + own for own in OUR_SAVES)):
            self._on_write(given, is_model=True)

    def _on_write(self, given: str, *, is_model: bool = False) -> None:
        path = os.path.realpath(given)
        if _is_under(path, self.brief["nest"]):
            self._make_way(path)
        elif self._is_a_result(path, is_model=is_model):
            text = f"The code writes {path}, which is outside the project and does not come back."
            self._tell(os.path.dirname(path), f"{text} Write it to a relative path, such as outputs/.")

    def _make_way(self, given: str) -> None:
        """A folder that stayed behind is made once it is written to. Any sooner, it might pass for data."""
        folder = os.path.dirname(os.path.realpath(given))
        place = self._left_around(folder)
        if place and self.left[place]["path"] != ".":
            Path(folder).mkdir(parents=True, exist_ok=True)

    def _left_around(self, path: str) -> str | None:
        """What stayed behind that is, or may hold, this path."""
        inner = ""
        while _is_under(path, self.brief["nest"]):
            if left := self.left.get(path):
                return path if not inner or left["holds"] is None or inner in left["holds"] else None
            path, inner = os.path.split(path)
        return None

    def _may_be_at_home(self, path: str) -> bool:
        """Libraries look in many places for what is not there, so only the user's own lines count."""
        return not (self._is_temporary(path) or self._is_machines(path)) and self._is_users_call()

    def _is_a_result(self, path: str, *, is_model: bool) -> bool:
        """A temporary folder holds one if an argument names it, or a model is saved under a chosen name."""
        is_ours = _caller().startswith(OUR_CODE)
        is_named = any(_is_under(path, folder) for folder in self.brief["named"])
        is_meant = is_named or (is_model and _is_chosen_in_temporary(path))
        return not self._is_machines(path) and (is_meant or not self._is_temporary(path)) and not is_ours

    def _is_temporary(self, path: str) -> bool:
        own = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
        return f"{path}/".startswith((*TEMPORARY, f"{own}/")) and not _is_under(path, self.rank_folder)

    def _is_machines(self, path: str) -> bool:
        """A cache, or a part of the system. The rank's folder may itself lie in either."""
        rest = path.removeprefix(self.rank_folder)
        if any(word in rest.lower() for word in CACHE_WORDS) or path.endswith(".lock"):
            return True
        caches = [self.brief["cache"], sys.prefix, *filter(None, map(os.environ.get, CACHE_VARIABLES))]
        return rest == path and (path.startswith(SYSTEM) or any(_is_under(path, folder) for folder in caches))

    def _is_users_call(self) -> bool:
        """The rank's folder has the project, and its installed copy."""
        caller = _caller()
        is_file = not caller.startswith("<")
        return caller == "<string>" or (is_file and _is_under(os.path.realpath(caller), self.rank_folder))

    # Telling.

    def _shown(self, path: str) -> str:
        return os.path.relpath(path, self.brief["start"]) if _is_under(path, self.brief["nest"]) else path

    def _tell_of_left(self, place: str, action: str, others: int = 0) -> None:
        left = self.left[place]
        shown = self._shown(place)
        more = f" and {others:,} more" if others else ""
        what = "which" if action.endswith(f" {shown}") else f"but {shown}{more}"
        self._tell(place, f"The code {action}, {what} stayed behind ({left['why']}). {left['fix']}")

    def _tell(self, subject: str, text: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            pipe = os.open(self.brief["pipe"], os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, f"{json.dumps([subject, text])}\n".encode())
            finally:
                os.close(pipe)


def _is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _is_chosen_in_temporary(path: str) -> bool:
    """As /tmp/out is. The names that `tempfile` makes have tmp in them."""
    names = (path.removeprefix(folder) for folder in TEMPORARY if path.startswith(folder))
    return any("tmp" not in name for name in names)


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(STANDARD_LIBRARY) and "-packages/" not in file)


def _callers() -> Iterator[FrameType]:
    """From the innermost outwards, past this module and the wrappers around the call."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_filename != __file__ and frame.f_code.co_name not in WRAPPERS:
            yield frame
        frame = frame.f_back


def _caller() -> str:
    """The file of the nearest code that is not the standard library's."""
    files = (frame.f_code.co_filename for frame in _callers())
    return next((file for file in files if not _is_standard(file)), "<none>")


def _is_incidental() -> bool:
    """By the functions of the standard library that lie between the caller and the call."""
    for frame in _callers():
        file = frame.f_code.co_filename
        if not _is_standard(file):
            return file.startswith(OUR_CODE)
        if frame.f_code.co_name in INCIDENTAL or "importlib" in file or file.endswith("linecache.py"):
            return True
    return False


def _pattern_of_listing() -> str:
    """A glob lists a whole folder, and wants only some of it."""
    for frame in _callers():
        if not _is_standard(frame.f_code.co_filename):
            break
        if frame.f_code.co_name in ("_glob1", "glob", "rglob") and frame.f_locals.get("pattern"):
            return os.path.basename(os.fsdecode(frame.f_locals["pattern"])) or "*"  # noqa: PTH119
    return "*"
