"""Where a new run's weights come from: one worker's `make_model`."""

import torch
from torch import Tensor

from scheduler_app.engine import messages
from scheduler_app.engine.member import Member
from scheduler_app.engine.model import Snapshot, checked_layout, exports_frozen, specs_of
from scheduler_app.engine.rounds import Progress
from scheduler_app.errors import RunFailed
from scheduler_app.wire.frames import ProtocolError
from scheduler_app.wire.layout import Layout
from scheduler_app.wire.tensors import bytes_of


async def first_weights(member: Member) -> tuple[Layout, Snapshot, dict[str, Tensor]]:
    """Also returns the frozen tensors, which only an export needs. Raises Lost."""
    async with member.link.exchange(member.setup_limit("sending the first weights")):
        layout = checked_layout(specs_of(member.ready.tensors))
        weights = torch.empty(layout.count, dtype=torch.float32)
        buffers = [spec.empty() for spec in layout.buffers]
        frozen = {spec.name: spec.empty() for spec in layout.frozen} if exports_frozen(layout) else {}
        targets = [bytes_of(tensor) for tensor in (weights, *buffers, *frozen.values())]

        await member.link.send("send_weights", frozen=bool(frozen))
        if (await member.expect(messages.Weights)).size != sum(map(len, targets)):
            raise ProtocolError("weights of the wrong size")
        for target in targets:
            async for chunk in member.link.data(len(target)):
                target[: len(chunk)] = chunk
                target = target[len(chunk) :]

    for spec, tensor in zip(layout.trainable, layout.split(weights), strict=True):
        if not tensor.sum().isfinite():
            raise RunFailed("job_error", f"{spec.name} is not finite before any training. Check make_model.")
    return layout, Snapshot(Progress(), weights, buffers), frozen
