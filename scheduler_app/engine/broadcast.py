"""The base weights that every worker trains from, and the cheapest way to bring each up to them."""

from dataclasses import dataclass
from typing import Any

from scheduler_app.engine.model import Snapshot
from scheduler_app.wire.codec import Codec
from scheduler_app.wire.layout import Layout
from scheduler_app.wire.tensors import bytes_of, digest_of


@dataclass(frozen=True)
class Push:
    sync: dict[str, Any]
    data: list[memoryview]

    @property
    def size(self) -> int:
        return sum(map(len, self.data))


class Broadcast:
    """Uncompressed, the base is the merged weights. Compressed, it follows them by quantized steps, and
    the gap between the two is the error that the next step feeds back.
    """

    def __init__(self, layout: Layout, codec: Codec, snapshot: Snapshot) -> None:
        self.layout, self.codec = layout, codec
        self.version, self.buffers = snapshot.progress.rounds, snapshot.buffers
        self.base = snapshot.weights.clone() if codec.lossy else snapshot.weights
        self.digest = digest_of(self.base) if codec.lossy else ""
        self._step: list[memoryview] = []
        self._changed: list[int] = []

    def advance(self, snapshot: Snapshot, changed_buffers: list[int]) -> None:
        self.version, self.buffers, self._changed = (
            snapshot.progress.rounds,
            snapshot.buffers,
            changed_buffers,
        )
        if not self.codec.lossy:
            self.base = snapshot.weights
            return
        self._step = []
        for piece in self.layout.pieces:
            base = self.base[piece.flat]
            encoded = self.codec.encode(piece, snapshot.weights[piece.flat] - base)
            base.add_(self.codec.decode(piece, encoded))
            self._step.append(bytes_of(encoded))
        self.digest = digest_of(self.base)

    def push_for(self, version: int | None) -> Push:
        if version == self.version:
            return self._push("keep", [], [])
        if version != self.version - 1:
            return self._push("whole", [bytes_of(self.base)], list(range(len(self.buffers))))
        if self.codec.lossy:
            return self._push("step", self._step, self._changed)
        return self._push("whole", [bytes_of(self.base)], self._changed)

    def _push(self, how: str, weights: list[memoryview], buffers: list[int]) -> Push:
        data = weights + [bytes_of(self.buffers[index]) for index in buffers]
        return Push({"weights": how, "buffers": buffers}, data)
