"""A checkpoint on disk: one safetensors file, with a checksum."""

import json
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from scheduler_app.engine.core.progress import Progress
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.layout import PIECE_VALUES, Layout, TensorSpec
from scheduler_app.protocol.tensors import DTYPE_CODES, DTYPES, bytes_of

FORMAT = 3  # 2 lacks how far each fragment is behind, and 1 also the progress's steps and world size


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
    tensors = {"weights": snapshot.weights}
    for index, buffer in enumerate(snapshot.buffers):
        tensors[f"buffer.{index}"] = buffer
    if snapshot.momentum is not None:
        tensors["momentum"] = snapshot.momentum
    facts = {"progress": snapshot.progress.model_dump(), "tensors": [asdict(spec) for spec in layout.specs]}
    save(path, tensors, json.dumps(facts))


class Reader:
    """An open file. It reads with plain calls, because a memory map would count as a second copy."""

    def __init__(self, path: Path) -> None:
        """Reads only the header."""
        try:
            safe_open(path, framework="numpy")  # checks the header against the file's size
            self.file = path.open("rb")
        except (OSError, SafetensorError) as error:
            raise Damaged(str(error)) from None
        header_size = int.from_bytes(self.file.read(8), "little")
        self.entries = json.loads(self.file.read(header_size))
        self.metadata = self.entries.pop("__metadata__", None) or {}
        self.facts: str = self.metadata.get("facts", "")
        self._name = path.name
        self._start = self.file.tell()

    def close(self) -> None:
        self.file.close()

    def layout(self) -> Layout:
        return Layout(map(TensorSpec.from_json, json.loads(self.facts)["tensors"]))

    def verify(self) -> None:
        checksum = zlib.crc32(self.facts.encode())
        for name, entry in sorted(self.entries.items()):
            checksum = zlib.crc32(_describe(name, self._dtype(name), entry["shape"]), checksum)
            for piece in self.pieces(name, 0, math.prod(entry["shape"])):
                checksum = zlib.crc32(bytes_of(piece), checksum)
        if self.metadata.get("crc32") != str(checksum):
            raise Damaged("its checksum does not match")
        if self.metadata.get("format") not in [str(version) for version in range(1, FORMAT + 1)]:
            raise RunFailed(
                "system_error", f"{self._name} was written by a newer Roundhouse. Upgrade this one."
            )

    def tensor(self, name: str) -> Tensor:
        shape = self.entries[name]["shape"]
        return self._read(name, 0, math.prod(shape)).view(shape)

    def pieces(self, name: str, first: int, count: int) -> Iterator[Tensor]:
        """A stretch of a flattened tensor, a little at a time."""
        for done in range(0, count, PIECE_VALUES):
            yield self._read(name, first + done, min(PIECE_VALUES, count - done))

    def _read(self, name: str, first: int, count: int) -> Tensor:
        values = torch.empty(count, dtype=self._dtype(name))
        offset, _ = self.entries[name]["data_offsets"]
        try:
            self.file.seek(self._start + offset + first * values.itemsize)
            if self.file.readinto(bytes_of(values)) != values.nbytes:
                raise Damaged("it is cut short")
        except OSError as error:
            raise Damaged(str(error)) from None
        return values

    def _dtype(self, name: str) -> torch.dtype:
        for dtype, code in DTYPE_CODES.items():
            if code == self.entries[name]["dtype"]:
                return DTYPES[dtype]
        raise Damaged("it has a tensor of an unknown type")


def read_layout(path: Path) -> Layout:
    with closing(Reader(path)) as reader:
        return reader.layout()


def load_snapshot(path: Path) -> tuple[Layout, Snapshot]:
    with closing(Reader(path)) as reader:
        reader.verify()
        layout = reader.layout()
        buffers = [reader.tensor(f"buffer.{index}") for index in range(len(layout.buffers))]
        momentum = reader.tensor("momentum") if "momentum" in reader.entries else None
        progress = Progress.model_validate(json.loads(reader.facts)["progress"])
        return layout, Snapshot(progress, reader.tensor("weights"), buffers, momentum)


def save(path: Path, tensors: dict[str, Tensor], facts: str = "") -> None:
    """Raises OSError. The file is not safe from a power cut until it is flushed."""
    write(path, tensors, {"format": str(FORMAT), "facts": facts, "crc32": _checksum(tensors, facts)})


def load(path: Path) -> tuple[dict[str, Tensor], str]:
    with closing(Reader(path)) as reader:
        reader.verify()
        return {name: reader.tensor(name) for name in reader.entries}, reader.facts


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


def _describe(name: str, dtype: torch.dtype, shape: Sequence[int]) -> bytes:
    return f"{name} {dtype} {list(shape)}".encode()


def _checksum(tensors: dict[str, Tensor], facts: str) -> str:
    checksum = zlib.crc32(facts.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(_describe(name, tensor.dtype, tensor.shape), checksum)
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    return str(checksum)
