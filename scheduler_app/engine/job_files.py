"""Brings back what a worker wrote, and lets it write nowhere but in the run's own folder of files."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from scheduler_app.engine.masking import Masker
from scheduler_app.engine.ports import Assignment
from scheduler_app.engine.terms import most_file_bytes
from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_FILES, files_limit
from scheduler_app.protocol.frames import CHUNK, ProtocolError
from scheduler_app.protocol.messages import FilePart, SendFiles

if TYPE_CHECKING:
    from scheduler_app.engine.session import WorkerSession

KEPT_FREE = 64 << 20  # of the disk, for checkpoints and the database


class Delivery:
    """One worker's answer to SendFiles. It waits in a scratch folder, to count whole or not at all."""

    def __init__(self, scratch: Path, secrets: list[str], most_bytes: int) -> None:
        self.scratch, self.secrets, self.bytes_left = scratch, secrets, most_bytes
        self.files: dict[PurePosixPath, Path] = {}
        self.removed: list[PurePosixPath] = []
        self.warnings: list[str] = []
        self._count = 0
        self._due: FilePart | None = None  # the next part of a file that has begun
        self._masker, self._has_room = Masker([]), True

    def take(self, part: FilePart, data: bytes) -> None:
        name = self._checked(part.name)
        if part != (self._due or FilePart(part.name, part.size, 0)):
            raise ProtocolError("the parts of a file out of order")
        if not self._due:
            self._count, self.bytes_left = self._count + 1, self.bytes_left - part.size
            if self.bytes_left < 0 or self._count > MAX_OUTPUT_DIR_FILES:
                raise ProtocolError("files of the wrong size")
            self._masker = Masker(self.secrets)
            self._has_room = not part.size or part.size + KEPT_FREE < shutil.disk_usage(self.scratch).free
        end, path = part.offset + len(data), self.scratch / str(self._count)
        self._due = FilePart(part.name, part.size, end) if end < part.size else None
        if self._has_room:
            with path.open("ab") as file:
                file.write(self._masker.next_chunk(data) + (b"" if self._due else self._masker.flush()))
        if self._due:
            return
        if not self._has_room:
            self.warnings.append(f"{name} is not brought back: the coordinator's disk has no room for it.")
        elif self._masker.found and not _is_text(path):
            self.warnings.append(f"{name} is not brought back: it holds a secret, and is not text.")
        else:
            self.files[name] = path

    def end(self, removed: list[str]) -> None:
        self.removed = [self._checked(name) for name in removed]

    def _checked(self, name: str) -> PurePosixPath:
        relative = PurePosixPath(Masker(self.secrets).whole(name))
        if relative.is_absolute() or ".." in relative.parts or not 0 < len(relative.parts) <= 32:
            raise ProtocolError("a file outside output_dir")
        return relative


class RunFiles:
    def __init__(self, assignment: Assignment, warn: Callable[[str], None]) -> None:
        self.folder, self.warn = assignment.folder / "files", warn
        self.is_script, self.most_bytes = assignment.settings.is_script, most_file_bytes(assignment.settings)
        self.secrets = list(assignment.secrets.values())
        self.collecting = asyncio.Lock()
        self._owners: dict[PurePosixPath, int] = {}

    async def collect(self, sessions: Iterable["WorkerSession"], *, finished_only: bool = False) -> None:
        """Where two workers wrote the same name, the lower rank wins and the other sends nothing."""
        async with self.collecting:
            if not self.is_script:  # a job's files come from whichever worker evaluated last
                self._owners.clear()
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            for session in sessions:
                taken = {name for name, rank in self._owners.items() if rank < session.rank}
                with tempfile.TemporaryDirectory(dir=self.folder.parent, prefix=".file-") as scratch:
                    delivery = Delivery(Path(scratch), self.secrets, self.most_bytes)
                    if await session.fetch_files(SendFiles(list(map(str, taken)), finished_only), delivery):
                        await asyncio.to_thread(self._keep, delivery, taken)
                        self._owners |= dict.fromkeys(delivery.files.keys() - taken, session.rank)
                        for warning in delivery.warnings:
                            self.warn(warning)

    def sizes(self) -> dict[str, int]:
        files = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}

    def _keep(self, delivery: Delivery, taken: set[PurePosixPath]) -> None:
        # A script removes its old checkpoints, and expects them to be gone.
        removed = set(delivery.removed) - taken - delivery.files.keys() if self.is_script else set()
        kept = self.sizes() if delivery.files else {}
        for name in removed:
            kept.pop(str(name), None)
        total = sum(kept.values())
        for name in sorted(delivery.files.keys() - taken):
            size = delivery.files[name].stat().st_size
            growth = size - kept.get(str(name), 0)
            if total + growth > self.most_bytes or len(kept) + (str(name) not in kept) > MAX_OUTPUT_DIR_FILES:
                delivery.warnings.append(
                    f"The run's files are at the limit of {files_limit(self.most_bytes)}."
                )
                continue
            try:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                delivery.files[name].replace(self.folder / name)
            except OSError as error:
                delivery.warnings.append(f"{name} from output_dir could not be kept: {error.strerror}.")
            else:
                kept[str(name)], total = size, total + growth
        for name in () if delivery.warnings else removed:
            with suppress(OSError):
                (self.folder / name).unlink()
                for parent in name.parents[:-1]:
                    (self.folder / parent).rmdir()


def _is_text(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            return not any("\0" in part for part in iter(lambda: file.read(CHUNK), ""))
    except UnicodeDecodeError:
        return False
