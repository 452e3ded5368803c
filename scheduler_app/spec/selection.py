"""Chooses the files of a snapshot, and keeps account of what stays behind and why.

Strangers own the machines. So a hidden file, a private key or a file of secrets goes only if `include` names
it, and a link in a project goes as a link, or not at all.
"""

import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from scheduler_app.errors import BadInput
from scheduler_app.protocol.files import folders_of, stays_inside
from scheduler_app.protocol.messages import storable
from scheduler_app.protocol.outside import is_in_the_way, name_for, path_for
from scheduler_app.spec import archive
from scheduler_app.spec.archive import CLUTTER, check_limits, is_visible
from scheduler_app.spec.contents import MAX_HELD_NAMES, MAX_LEFT_BEHIND, Contents, LeftBehind, Reason
from scheduler_app.spec.ignoring import Ignoring, holds_home, ignoring_in
from scheduler_app.spec.project import absolute
from scheduler_app.units import counted, size

# The key's own text must follow, so that code which only mentions the heading still goes along.
PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z\d ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn]|[\w-]+: .*\n)++[A-Za-z\d+/]{40}"
)
PUTTY_KEY = b"PuTTY-User-Key-File-"
KEY_SEARCH_BYTES = 32 << 10
SECRET_NAME = re.compile(
    r".+\.env|kaggle\.json|client_secret.*\.json"
    r"|(.+[._-])?(secrets|credentials|api[_-]?keys?|hf[_-]token)(\.(json|ya?ml|toml|txt|ini|cfg))?",
    re.IGNORECASE,
)
# Nobody misses these, so they are not worth a word.
UNMISSED = re.compile(r"\.git(hub|ignore|keep|attributes|modules)?|\.DS_Store|\.\w+_(cache|checkpoints)")
ROOT_MARKS = (".project-root", ".here")  # Libraries find the top of a project by these.
LARGEST_SHOWN = 3
MAX_NAMED_FILES = 20_000  # in a folder that goes because it is named
DESCRIBED_FOLDERS = 20


class Left(NamedTuple):
    why: Reason
    path: str | None  # None stands for all that its folder lacks.


class Selection:
    def __init__(self, top: Path, start: Path, data: Iterable[str], *, keeps_links: bool) -> None:
        """`data` has the paths that travel apart, or that data takes the place of.

        Without `keeps_links` a link goes as what it leads to.
        """
        self.keeps_links = keeps_links
        self.top = top
        self.start = start
        self.files: dict[str, str] = {}  # paths by name
        self.links: dict[str, str] = {}  # targets by name
        self.folders: set[str] = set()
        self._data = tuple(f"{path}/" for path in data)
        self._sizes: dict[str, int] = {}
        self._left: dict[str, Left] = {}
        self._trusted: set[str] = set()  # These go even if they hold a secret.
        self._asked_for: list[str] = []

    def name_of(self, path: Path) -> str:
        return name_for(os.path.relpath(path, self.top))

    def add_code(self, name: str, path: Path) -> None:
        if not self.is_behind_link(name):
            self._add_file(name, str(path))
            self._trusted.add(name)

    def add_folder(self, folder: Path, ignoring: Ignoring | None = None) -> None:
        name = self.name_of(folder)
        prefix = "" if name == "." else f"{name}/"
        self._left.pop(name, None)
        if prefix:
            self.folders.add(name)
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            name = prefix + entry.name
            if self._is_passed_over(entry) or name in self.links:
                continue
            if why := _reason_to_stay(entry, ignoring):
                self._leave(name, entry.path, why)
            elif self.keeps_links and entry.is_symlink():
                self._add_link(name, entry.path)
            elif entry.is_file():
                self._add_file(name, entry.path)
            elif entry.is_dir() and not _leads_back(inner := Path(entry.path)):
                self.add_folder(inner, ignoring and ignoring.within(inner))

    def add_named(self, path: Path, most_bytes: int) -> None:
        """What the code or an argument seems to name. It goes even if git ignores it."""
        if not self._may_be_named(path):
            return
        name = self.name_of(path)
        if _is_within(path, most_bytes):
            self._add_asked_for(path)
        elif name not in self.files and name not in self.folders:
            self._leave(name, str(path), Reason.LARGE)

    def add_package(self, folder: Path) -> None:
        """One that the environment installs. It goes as a project does, without what its git ignores."""
        if folder.is_dir() and self._may_be_named(folder):
            self._add_asked_for(folder, ignoring_in(folder))

    def add_included(self, patterns: Sequence[str]) -> None:
        """As in a shell, a wildcard matches no hidden name. Nor does it match a private key."""
        for pattern in patterns:
            place = absolute(self.start / pattern)
            is_inside = place.is_relative_to(self.top) and not self.start.is_relative_to(place)
            if not is_inside or Path(pattern).is_absolute():
                raise BadInput(
                    f"include cannot be {pattern!r}. Name files inside the job's folder.", "include"
                )
            is_exact = os.path.lexists(place)
            matches = [pattern] if is_exact else glob.glob(pattern, root_dir=self.start, recursive=True)  # noqa: PTH207
            if not matches:
                text = f"include names {pattern}, but no such file is in the folder that the job starts in."
                raise BadInput(f"{text} To upload both, zip them.", "include")
            for match in matches:
                path = absolute(self.start / match)
                if not self._is_data(str(path)):
                    self._add_asked_for(path)
            if is_exact:
                self._trusted.add(self.name_of(place))

    def leave_the_rest(self) -> None:
        """Notes what lies beside the files that were chosen one by one."""
        around = {folder for name in (*self.files, *self.folders) for folder in folders_of(name)}
        for name in sorted({".", *around} - self.folders):
            folder = self.top / name
            if holds_home(folder):  # Its names stay private.
                self._left[name] = Left(Reason.UNNAMED, None)
            elif folder.is_dir():
                with os.scandir(folder) as entries:
                    for entry in islice(entries, MAX_LEFT_BEHIND):
                        inner = posixpath.normpath(f"{name}/{entry.name}")
                        if not (self._is_passed_over(entry) or inner in around or inner in self._left):
                            self._leave(inner, entry.path, _reason_to_stay(entry, None) or Reason.UNNAMED)

    def finish(self, project: str = "") -> Contents:
        """Only now is any file read, so that too many are refused quickly."""
        self._check_limits()
        for name in self.files.keys() - self._trusted:
            if why := _secret_in(self.files[name]):
                del self._sizes[name]
                self._leave(name, self.files.pop(name), why)
        asked_for = [name for name in self._asked_for if name not in self._left]
        return Contents(
            project=storable(project),
            files=len(self.files),
            size=sum(self._sizes.values()),
            asked_for=[storable(path_for(name)) for name in asked_for[:MAX_LEFT_BEHIND]],
            left_behind=self._left_behind(),
        )

    def _left_behind(self) -> list[LeftBehind]:
        """A folder stands for its entries where they are many, as in a data set."""
        counts = Counter(map(posixpath.dirname, self._left))
        merged: dict[str, Left] = {}
        for name, left in self._left.items():
            folder = posixpath.dirname(name)
            if counts[folder] > MAX_HELD_NAMES and left.why in (Reason.IGNORED, Reason.UNNAMED):
                merged[folder or "."] = Left(left.why, None)
            else:
                merged[name] = left
        reasons = list(Reason)
        names = sorted(merged, key=lambda name: (reasons.index(merged[name].why), name.count("/"), name))
        described = [_described(name, merged[name]) for name in names[:MAX_LEFT_BEHIND]]
        for entry in [entry for entry in described if entry.holds][DESCRIBED_FOLDERS:]:
            entry.holds = None  # The list must stay small, since it is stored and sent with each try.
        return described

    def _may_be_named(self, path: Path) -> bool:
        name = self.name_of(path)
        is_allowed = stays_inside(name) and not is_in_the_way(name) and all(map(is_visible, name.split("/")))
        if not is_allowed or self.start.is_relative_to(path) or holds_home(path) or self._is_data(str(path)):
            return False
        return all(map(is_visible, _beyond(path.resolve(), self.top.resolve()))) and not _is_environment(path)

    def _add_asked_for(self, path: Path, ignoring: Ignoring | None = None) -> None:
        if self.is_behind_link(self.name_of(path)):
            path = self.top / os.path.relpath(path.resolve(), self.top.resolve())
        name = self.name_of(path)
        count = len(self.files)
        if path.is_file():
            self._add_file(name, str(path))
        elif path.is_dir():
            self.add_folder(path, ignoring)
        if len(self.files) > count:
            self._asked_for.append(name)

    def _add_file(self, name: str, path: str) -> None:
        self._left.pop(name, None)
        if name not in self.files:
            self.files[name] = path
            self._sizes[name] = os.stat(path).st_size  # noqa: PTH116 (twice as fast)
            if len(self.files) > archive.MAX_FILES:
                self._check_limits()

    def _add_link(self, name: str, path: str) -> None:
        if name in self.files or name in self.folders:
            return
        target = Path(os.path.realpath(path))
        top = self.top.resolve()
        link = os.path.relpath(target, (top / name).parent)
        if target.is_relative_to(top) and path_for(name) == name and stays_inside(name, link):
            self._left.pop(name, None)
            self.links[name] = link
        else:
            self._leave(name, path, Reason.LINK)

    def _leave(self, name: str, path: str, why: Reason) -> None:
        if name in self.files or name in self.folders or name in self.links:
            return
        held = _names_in(path) if why in (Reason.IGNORED, Reason.UNNAMED) else None
        if held is not None and all(self._is_data(f"{path}/{inner}") for inner in held):
            self.folders.add(name)  # Nothing in it stays, and the script may expect to save there.
        else:
            self._left[name] = Left(why, path)

    def is_behind_link(self, name: str) -> bool:
        return any(way in self.links for way in (*folders_of(name), name))

    def _is_data(self, path: str) -> bool:
        return f"{path}/".startswith(self._data)

    def _is_passed_over(self, entry: os.DirEntry[str]) -> bool:
        return _is_unmissed(entry.name) or self._is_data(entry.path)

    def _check_limits(self) -> None:
        check_limits(len(self.files), sum(self._sizes.values()), self._largest)

    def _largest(self) -> str:
        """Of the entries at the top and along the way to the start, by whichever is over its limit."""
        start = self.name_of(self.start)
        opened = {*folders_of(start), start}
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for name, length in self._sizes.items():
            entry = next((folder for folder in folders_of(name) if folder not in opened), name)
            counts[entry] += 1
            sizes[entry] += length
        has_too_many = len(self.files) > archive.MAX_FILES
        largest = [name for name, _ in (counts if has_too_many else sizes).most_common(LARGEST_SHOWN)]
        shown = [
            f"{os.path.relpath(self.top / path_for(name), self.start)} "
            f"({counted(counts[name], 'file')}, {size(sizes[name])})"
            for name in largest
        ]
        return f" The largest {'so far ' * has_too_many}are {', '.join(shown)}."


def _is_unmissed(name: str) -> bool:
    return name in CLUTTER or bool(UNMISSED.fullmatch(name))


def _reason_to_stay(entry: os.DirEntry[str], ignoring: Ignoring | None) -> Reason | None:
    is_folder = entry.is_dir(follow_symlinks=False)
    if (is_folder or entry.is_symlink()) and _is_environment(Path(entry.path)):
        return Reason.ENVIRONMENT
    is_root_mark = entry.name in ROOT_MARKS and entry.is_file(follow_symlinks=False)
    if not (is_visible(entry.name) or is_root_mark):
        return Reason.HIDDEN
    return Reason.IGNORED if ignoring and ignoring.ignores(entry.path, is_folder=is_folder) else None


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.parents))


def _beyond(path: Path, top: Path) -> list[str]:
    """The parts of a path from where it leaves the way to `top`."""
    return [part for part in Path(os.path.relpath(path, top)).parts if part != ".."]


def _is_within(path: Path, most_bytes: int) -> bool:
    """It stops counting at the limit, since a folder may be a large data set."""
    if not path.is_dir():
        return path.is_file() and path.stat().st_size <= most_bytes
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for count, file in enumerate(files):
        most_bytes -= file.lstat().st_size
        if most_bytes < 0 or count > MAX_NAMED_FILES:
            return False
    return True


def _secret_in(path: str) -> Reason | None:
    if SECRET_NAME.fullmatch(posixpath.basename(path)):
        return Reason.SECRET
    return Reason.KEY if _is_private_key(path) else None


def _is_private_key(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        start = file.read(KEY_SEARCH_BYTES)
    return start.startswith(PUTTY_KEY) or bool(PRIVATE_KEY.search(start))


def _names_in(path: str) -> list[str] | None:
    """None unless it is a folder with few enough."""
    with suppress(OSError), os.scandir(path) as entries:
        worthy = (storable(entry.name) for entry in entries if not _is_unmissed(entry.name))
        names = sorted(islice(worthy, MAX_HELD_NAMES + 1))
        return names if len(names) <= MAX_HELD_NAMES else None
    return None


def _described(name: str, left: Left) -> LeftBehind:
    is_folder = left.path is None or os.path.isdir(left.path)  # noqa: PTH112
    is_private = left.why in (Reason.HIDDEN, Reason.LINK, Reason.ENVIRONMENT)
    holds = _names_in(left.path) if left.path and not is_private else None
    return LeftBehind(path=storable(path_for(name)), why=left.why, is_folder=is_folder, holds=holds)
