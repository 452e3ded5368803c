"""One worker's answer to SendFiles. It waits in a scratch folder, to count whole or not at all."""

import hashlib
import shutil
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from scheduler_app.engine.files.masking import Masker
from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_FILES
from scheduler_app.protocol.files import Entry, stays_inside
from scheduler_app.protocol.frames import CHUNK, ProtocolError
from scheduler_app.protocol.messages import FilePart, FilesSent

KEPT_FREE = 64 << 20  # of the disk, for checkpoints and the database
NO_ROOM = "the coordinator's disk has no room"


@dataclass(frozen=True)
class Arrival:
    path: Path  # in the scratch folder
    entry: Entry
    digest: str
    is_unfinished: bool


class Delivery:
    def __init__(self, scratch: Path, secrets: list[str], most_bytes: int) -> None:
        self.scratch = scratch
        self.secrets = secrets
        self.bytes_left = most_bytes
        self.files: dict[str, Arrival] = {}
        self.removed: list[str] = []
        self.spare: list[str] = []
        self.start = 0.0
        self.refused: dict[str, str] = {}  # with the reason
        self.secret: list[str] = []  # refused too, and for good
        self.node_names: dict[str, str] = {}  # ours may have a secret starred out
        self._count = 0
        self._due: FilePart | None = None  # the next part of a file that has begun
        self._masker = Masker([])
        self._hash = hashlib.sha256()
        self._has_room = True

    def take(self, part: FilePart, data: bytes) -> None:
        name = self._checked(part.name, part.link)
        link = Masker(self.secrets).whole(part.link)
        if part != (self._due or replace(part, offset=0)):
            raise ProtocolError("the parts of a file out of order")
        if not self._due:
            self._begin(part)
        end = part.offset + len(data)
        path = self.scratch / str(self._count)
        self._due = replace(part, offset=end) if end < part.size else None
        if self._has_room:
            masked = self._masker.next_chunk(data)
            if not self._due:
                masked += self._masker.flush()
            self._hash.update(masked)
            with path.open("ab") as file:
                file.write(masked)
        if self._due:
            return
        if not self._has_room:
            self.refused[name] = NO_ROOM
        elif self._masker.found and not _is_text(path):
            self.secret.append(name)
        else:
            entry = Entry(part.size, part.modified, part.mode, link)
            self.files[name] = Arrival(path, entry, self._hash.hexdigest(), part.is_unfinished)

    def end(self, sent: FilesSent) -> None:
        self.start = sent.start
        self.removed = [self._checked(name) for name in sent.removed]
        self.spare = [self._checked(name) for name in sent.spare]

    def _begin(self, part: FilePart) -> None:
        self._count += 1
        self.bytes_left -= part.size
        if self.bytes_left < 0 or self._count > MAX_OUTPUT_DIR_FILES:
            raise ProtocolError("files of the wrong size")
        self._masker = Masker(self.secrets)
        self._hash = hashlib.sha256()
        self._has_room = not part.size or part.size + KEPT_FREE < shutil.disk_usage(self.scratch).free

    def _checked(self, node_name: str, link: str = "") -> str:
        masker = Masker(self.secrets)
        name = masker.whole(node_name)
        if not stays_inside(name, masker.whole(link)):
            raise ProtocolError("a file outside output_dir")
        name = PurePosixPath(name).as_posix()
        self.node_names[name] = node_name
        return name


def _is_text(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            return not any("\0" in part for part in iter(lambda: file.read(CHUNK), ""))
    except UnicodeDecodeError:
        return False
