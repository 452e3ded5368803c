"""Receives a worker's weights whole, as at a run's start."""

import torch
from torch import Tensor

from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.sessions.link import Link
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.layout import Layout
from scheduler_app.protocol.messages import Weights
from scheduler_app.protocol.tensors import bytes_of
from scheduler_app.spec.settings import Settings
from scheduler_app.units import GIB

MAX_EXPORTED_FROZEN_BYTES = GIB


def exports_frozen(layout: Layout, settings: Settings) -> bool:
    """A script saves its own model, so its frozen weights never travel."""
    return not settings.is_script and sum(spec.nbytes for spec in layout.frozen) <= MAX_EXPORTED_FROZEN_BYTES


async def receive_first_weights(
    link: Link, reply: Weights, layout: Layout, settings: Settings
) -> tuple[Snapshot, dict[str, Tensor]]:
    """Also returns the frozen tensors, which only an export needs."""
    weights = torch.empty(layout.count, dtype=torch.float32)
    buffers = [spec.empty() for spec in layout.buffers]
    frozen = {spec.name: spec.empty() for spec in layout.frozen} if exports_frozen(layout, settings) else {}
    targets = [weights, *buffers, *frozen.values()]
    if reply.size != sum(target.nbytes for target in targets):
        raise ProtocolError("weights of the wrong size")
    await receive_into(link, targets)
    for spec, tensor in zip(layout.trainable, layout.split(weights), strict=True):
        if not tensor.sum().isfinite():
            raise RunFailed("job_error", f"{spec.name} is not finite before any training. Check make_model.")
    return Snapshot(Progress(), weights, buffers), frozen


async def receive_into(link: Link, tensors: list[Tensor]) -> None:
    for target in map(bytes_of, tensors):
        async for chunk in link.data(len(target)):
            target[: len(chunk)] = chunk
            target = target[len(chunk) :]
