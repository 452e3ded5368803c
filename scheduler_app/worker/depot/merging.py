"""Has a depot's Merger do what the coordinator asks."""

from __future__ import annotations

import asyncio
import time
from dataclasses import asdict
from typing import Any

from scheduler_app.merging.captures import Copy, Packing
from scheduler_app.merging.merger import Merger, Tensors
from scheduler_app.merging.orders import MergeOrder, Method
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.layout import Layout, TensorSpec
from scheduler_app.protocol.messages import Base
from scheduler_app.worker.depot.shelf import Shelf


class Merging:
    merger: Merger  # once it is loaded

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    async def load(self, order: d.Load) -> dict[str, Any]:
        layout = Layout(map(TensorSpec.from_json, order.tensors), order.most_fragments)
        method = Method(**order.method)
        packing = Packing(layout, Codec(method.compress))
        chunks = self.shelf.read(order.parcel, packing.size(has_momentum=order.has_momentum))
        start = await packing.read(chunks, has_momentum=order.has_momentum)
        weights = start.weights
        self.merger = Merger(layout, start, method, self.shelf.folder, is_untrained=True)
        squares = [float(weights[part.flat].dot(weights[part.flat])) for part in layout.fragments]
        return asdict(self.merger.outcome) | {"weight_squares": squares}

    async def take(self, order: d.Take) -> dict[str, Any]:
        chunks = self.shelf.read(order.parcel, order.size)
        try:
            norm = await self.merger.take_update(order.sender, chunks, order.fragments, order.buffers)
        except ProtocolError:
            return asdict(d.Taken(None))
        self.shelf.remove(order.parcel)
        return asdict(d.Taken(norm))

    async def merge(self, order: d.Merge) -> dict[str, Any]:
        await self.merger.merge(MergeOrder.from_json(order.order))
        return asdict(self.merger.outcome)

    async def pack(self, order: d.Pack) -> None:
        merger = self.merger
        parts = merger.data_of(Base(**order.base)) if order.base else merger.exact_bytes()
        await merger.compute(self.shelf.write, order.parcel, parts)

    async def capture(self, order: d.Capture) -> dict[str, Any]:
        merger, began = self.merger, time.monotonic()
        tensors: Tensors = Copy(merger.base, merger.buffers, None) if order.of_base else merger
        await asyncio.to_thread(
            self.shelf.write, order.parcel, Packing(merger.layout, merger.codec).parts_of(tensors)
        )
        return asdict(d.Captured(tensors.momentum is not None, time.monotonic() - began))

    def forget_sender(self, sender: int) -> None:
        if hasattr(self, "merger"):
            self.merger.forget_updates(sender)
