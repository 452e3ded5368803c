"""Brings back what a worker wrote to `output_dir`, and lets it write nowhere else."""

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from scheduler_app.engine.link import Link
from scheduler_app.engine.masking import Masker
from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_BYTES, MAX_OUTPUT_DIR_FILES
from scheduler_app.protocol.frames import CHUNK, ProtocolError
from scheduler_app.protocol.messages import Files


async def receive_files(
    link: Link, reply: Files, folder: Path, secrets: list[str], may_write: Callable[[Path], bool]
) -> list[str]:
    """Returns warnings about files that could not be kept."""
    if reply.size != sum(reply.files.values()) or reply.size > MAX_OUTPUT_DIR_BYTES:
        raise ProtocolError("files of the wrong size")
    warnings = []
    kept = await asyncio.to_thread(_sizes, folder)
    total = sum(kept.values())
    for name, size in reply.files.items():
        relative = PurePosixPath(Masker(secrets).whole(name))
        if relative.is_absolute() or ".." in relative.parts or not 0 < len(relative.parts) <= 32:
            raise ProtocolError("a file outside output_dir")
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".file-") as scratch:
            partial, target = Path(scratch, "partial"), folder / relative
            masker = Masker(secrets)
            with partial.open("wb") as file:
                async for chunk in link.data(size):
                    await asyncio.to_thread(file.write, masker.next_chunk(chunk))
                file.write(masker.flush())
            if masker.found and not await asyncio.to_thread(_is_text, partial):
                warnings.append(f"{relative} is not brought back: it holds a secret, and is not text.")
                continue
            if not may_write(target):
                continue
            growth = size - kept.get(target, 0)
            if total + growth > MAX_OUTPUT_DIR_BYTES or (
                target not in kept and len(kept) >= MAX_OUTPUT_DIR_FILES
            ):
                warnings.append(
                    f"The run's files are at the limit of 1 GiB or {MAX_OUTPUT_DIR_FILES:,} files."
                )
                continue
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(target)
            except OSError as error:
                warnings.append(f"{relative} from output_dir could not be kept: {error.strerror}.")
            else:
                kept[target], total = size, total + growth
    return warnings


def _is_text(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            return not any("\0" in part for part in iter(lambda: file.read(CHUNK), ""))
    except UnicodeDecodeError:
        return False


def _sizes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
