"""Unpacks a user's zip as Finder, Explorer or `zip` made it, within the limits of a job."""

import io
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

from scheduler_app.errors import BadInput
from scheduler_app.protocol.snapshot import extract

MAX_BYTES = 2 << 30
MAX_FILES = 50_000
MAX_DEPTH = 100
MAX_LISTING_BYTES = 16 << 20
CLUTTER = {"__pycache__", "__MACOSX", "node_modules", "Thumbs.db", "desktop.ini"}
NAMED_IN_UTF8 = 1 << 11


def check_limits(files: int, size: int, largest: Callable[[], str] = str) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        limit = f"{MAX_FILES:,} files" if files > MAX_FILES else "2 GiB"
        advice = "Name large data with --data, and have git ignore what is not needed."
        raise BadInput(f"The job is over the limit of {limit}.{largest()} {advice}", "job")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in CLUTTER


def unzip(source: Path, folder: Path, but: Container[str] = ()) -> Path:
    """Unpacks the zip, and returns the first folder that holds more than just another folder."""
    with _opened(source) as archive:
        members = [member for member in _members(archive, source.name) if member.filename not in but]
        extract(archive, members, lambda name: (folder, name))
    inner = folder
    while len(top := [path for path in inner.iterdir() if is_visible(path.name)]) == 1:
        if top[0].is_symlink() or not top[0].is_dir():
            break
        inner = top[0]
    return inner


def names_in(source: Path) -> list[str]:
    with _opened(source) as archive:
        return [member.filename for member in _members(archive, source.name)]


@contextmanager
def _opened(source: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with _Bounded(source) as file, zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        raise BadInput(f"{source.name} cannot be unpacked ({error}). Zip it anew.", "job") from None


class _Bounded(io.FileIO):
    """Limits a single read, as zipfile loads the whole list of members before we can count them."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_LISTING_BYTES:
            check_limits(MAX_FILES + 1, 0)
        return super().read(size)


def _members(archive: zipfile.ZipFile, name: str) -> list[zipfile.ZipInfo]:
    members = []
    for member in archive.infolist():
        member.filename = _name_of(member)
        path = PurePosixPath(member.filename)
        if PureWindowsPath(member.filename).anchor or ".." in path.parts:
            raise BadInput(f"{name} would unpack {path} outside its folder. Zip it anew.", "job")
        if len(path.parts) > MAX_DEPTH:
            raise BadInput(f"{name} is over the limit of {MAX_DEPTH} folders deep. Flatten it.", "job")
        if member.flag_bits & 1:
            raise BadInput(f"{name} has a password. Zip it anew without one.", "job")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile unpacks the others into memory whole, whatever size they declare.
            raise BadInput(f"{name} is not compressed with Deflate. Zip it anew with that method.", "job")
        if path.parts and CLUTTER.union([".git"]).isdisjoint(path.parts):
            members.append(member)
    check_limits(len(members), sum(member.file_size for member in members))
    return members


def _name_of(member: zipfile.ZipInfo) -> str:
    """Mends Finder's names, which are UTF-8 without saying so and have accents apart from their letters."""
    name = member.filename
    if not member.flag_bits & NAMED_IN_UTF8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return unicodedata.normalize("NFC", name).replace("\\", "/")
