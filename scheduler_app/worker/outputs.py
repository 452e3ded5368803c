"""What the job wrote to `output_dir` since it was last asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_BYTES, MAX_OUTPUT_DIR_FILES
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.messages import Files, Warn
from scheduler_app.worker.channel import Channel


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sent: dict[Path, tuple[int, int]] = {}

    def send(self, channel: Channel) -> None:
        stats = {}
        for path in filter(Path.is_file, sorted(self.folder.rglob("*"))):
            with suppress(FileNotFoundError):  # the job trains on meanwhile, and may remove its files
                stats[path] = path.stat()
        for path in [path for path in stats if not str(path).isprintable()]:
            channel.send(Warn(f"{path.name!a} is not brought back. Give it a plain name."))
            del stats[path]
        found = {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
        if (
            len(found) > MAX_OUTPUT_DIR_FILES
            or sum(size for size, _ in found.values()) > MAX_OUTPUT_DIR_BYTES
        ):
            limit = f"1 GiB or {MAX_OUTPUT_DIR_FILES:,} files"
            channel.send(Warn(f"output_dir is over the limit of {limit}, so it was not brought back."))
            found = {}
        sizes = {path: version[0] for path, version in found.items() if self.sent.get(path) != version}
        files = {path.relative_to(self.folder).as_posix(): size for path, size in sizes.items()}
        channel.send(Files(files, sum(sizes.values())), _contents(sizes))
        self.sent = found


def _contents(sizes: dict[Path, int]) -> Iterator[bytes]:
    for path, size in sizes.items():
        file: BinaryIO = BytesIO()
        with suppress(FileNotFoundError):
            file = path.open("rb")
        with file:
            for start in range(0, size, CHUNK):
                count = min(CHUNK, size - start)
                yield file.read(count).ljust(count, b"\0")  # a background writer may have shortened it
