"""What the job wrote to `output_dir` since it was last asked for."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from scheduler_app.wire.contract import MAX_OUTPUT_DIR_BYTES, MAX_OUTPUT_DIR_FILES
from scheduler_app.wire.frames import CHUNK
from scheduler_app.worker.channel import Channel


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sent: dict[Path, tuple[int, int]] = {}

    def send(self, channel: Channel) -> None:
        stats = {path: path.stat() for path in sorted(self.folder.rglob("*")) if path.is_file()}
        for path in [path for path in stats if not str(path).isprintable()]:
            channel.send("warning", text=f"{path.name!a} is not brought back. Give it a plain name.")
            del stats[path]
        found = {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
        if (
            len(found) > MAX_OUTPUT_DIR_FILES
            or sum(size for size, _ in found.values()) > MAX_OUTPUT_DIR_BYTES
        ):
            limit = f"1 GiB or {MAX_OUTPUT_DIR_FILES:,} files"
            channel.send(
                "warning", text=f"output_dir is over the limit of {limit}, so it was not brought back."
            )
            found = {}
        sizes = {path: version[0] for path, version in found.items() if self.sent.get(path) != version}
        files = {path.relative_to(self.folder).as_posix(): size for path, size in sizes.items()}
        channel.send("files", _contents(sizes), files=files, size=sum(sizes.values()))
        self.sent = found


def _contents(sizes: dict[Path, int]) -> Iterator[bytes]:
    for path, size in sizes.items():
        with path.open("rb") as file:
            for start in range(0, size, CHUNK):
                count = min(CHUNK, size - start)
                yield file.read(count).ljust(count, b"\0")  # a background writer may have shortened it
