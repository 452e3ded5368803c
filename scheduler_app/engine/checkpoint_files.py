"""A checkpoint on disk: one safetensors file, with a checksum."""

import json
import os
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from scheduler_app.engine.progress import Progress
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.layout import Layout, TensorSpec
from scheduler_app.protocol.tensors import bytes_of

FORMAT = 2  # 1 lacks the progress's steps and world size


@dataclass(frozen=True)
class Snapshot:
    """The run after some round."""

    progress: Progress
    weights: Tensor  # the trainable ones, flat, in fp32
    buffers: list[Tensor]
    momentum: Tensor | None = None


class Damaged(Exception):
    pass


def save_snapshot(path: Path, layout: Layout, snapshot: Snapshot) -> None:
    tensors = {"weights": snapshot.weights} | {f"buffer.{i}": each for i, each in enumerate(snapshot.buffers)}
    if snapshot.momentum is not None:
        tensors["momentum"] = snapshot.momentum
    facts = {"progress": snapshot.progress.model_dump(), "tensors": [asdict(spec) for spec in layout.specs]}
    save(path, tensors, json.dumps(facts))


def load_snapshot(path: Path) -> tuple[Layout, Snapshot]:
    tensors, text = load(path)
    facts = json.loads(text)
    layout = Layout(
        TensorSpec(**spec | {"shape": tuple(spec["shape"]), "aliases": tuple(spec["aliases"])})
        for spec in facts["tensors"]
    )
    buffers = [tensors[f"buffer.{index}"] for index in range(len(layout.buffers))]
    progress = Progress.model_validate(facts["progress"])
    return layout, Snapshot(progress, tensors["weights"], buffers, tensors.get("momentum"))


def save(path: Path, tensors: dict[str, Tensor], facts: str = "") -> None:
    """Raises OSError. The file is not safe from a power cut until it is flushed."""
    write(path, tensors, {"format": str(FORMAT), "facts": facts, "crc32": _checksum(tensors, facts)})


def load(path: Path) -> tuple[dict[str, Tensor], str]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, RuntimeError) as error:
        raise Damaged(str(error)) from None
    facts = metadata.get("facts", "")
    if metadata.get("crc32") != _checksum(tensors, facts):
        raise Damaged("its checksum does not match")
    if metadata.get("format") not in [str(each) for each in range(1, FORMAT + 1)]:
        raise RunFailed("system_error", f"{path.name} was written by a newer Roundhouse. Upgrade this one.")
    return tensors, facts


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        path.unlink(missing_ok=True)
        raise OSError(str(error).removeprefix("Error while serializing: ")) from None


def flush(path: Path) -> None:
    _fsync(path)
    for folder in (path.parent, path.parent.parent):
        with suppress(OSError):  # not every file system can flush a folder
            _fsync(folder)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(tensors: dict[str, Tensor], facts: str) -> str:
    checksum = zlib.crc32(facts.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    return str(checksum)
