"""Moves the shared model to a new description, after a worker found that tensors changed role or shape.

All workers are waiting by then, with every fragment merged. What the coordinator holds carries over by name.
What it lacks, such as a layer that was frozen until now, becomes the mean of the workers' own, as a merge
would have made it.
"""

import asyncio

import torch
from torch import Tensor

from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.engine.sessions.weights import receive_into
from scheduler_app.engine.storage.checkpoint_files import Snapshot
from scheduler_app.merging.merger import Tensors
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.layout import FROZEN, Layout, TensorSpec, as_real


async def reshaped(
    old: Layout, model: Tensors, layout: Layout, sessions: dict[WorkerSession, int], progress: Progress
) -> Snapshot | None:
    """`sessions` have their weights in the mean. None if no worker could give what is lacking."""
    held = {_key(spec): tensor for spec, tensor in zip(old.trainable, old.split(model.weights), strict=True)}
    held |= {_key(spec): buffer for spec, buffer in zip(old.buffers, model.buffers, strict=True)}
    lacking = [spec for spec in layout.specs if spec.role != FROZEN and _key(spec) not in held]
    means: list[Tensor] = []
    total = 0
    for session, weight in sessions.items() if lacking else ():
        if tensors := await fetch_tensors(session, lacking):
            total += weight
            means = await asyncio.to_thread(_with, means or tensors, tensors, weight / total)
    if lacking and not means:
        return None
    held |= {_key(spec): mean for spec, mean in zip(lacking, means, strict=True)}

    def flat(values: dict[tuple[object, ...], Tensor]) -> Tensor:
        result = torch.zeros(layout.count)
        for spec, part in zip(layout.trainable, layout.split(result), strict=True):
            part.copy_(as_real(values.get(_key(spec), part)))
        return result

    weights = await asyncio.to_thread(flat, held)
    momentum = None
    if model.momentum is not None:
        velocities = dict(zip(map(_key, old.trainable), old.split(model.momentum), strict=True))
        momentum = await asyncio.to_thread(flat, velocities)
    buffers = [spec.empty() for spec in layout.buffers]
    for spec, buffer in zip(layout.buffers, buffers, strict=True):
        as_real(buffer).copy_(as_real(held[_key(spec)]))
    return Snapshot(progress, weights, buffers, momentum)


def _key(spec: TensorSpec) -> tuple[object, ...]:
    return spec.name, spec.dtype, spec.shape


async def fetch_tensors(session: WorkerSession, specs: list[TensorSpec]) -> list[Tensor]:
    """Empty if the worker is lost, or its own do not have these shapes, or its weights are not finite."""
    received: list[list[Tensor]] = []

    async def read(reply: m.Weights) -> None:
        if reply.size not in (0, sum(spec.nbytes for spec in specs)):
            raise ProtocolError("weights of the wrong size")
        tensors = [spec.empty() for spec in specs] if reply.size else []
        await receive_into(session.link, tensors)
        session.attempt.account.carried("first weights", reply.size)
        weights = (tensor for spec, tensor in zip(specs, tensors, strict=False) if spec.role == "trainable")
        are_finite = all(as_real(weight).float().isfinite().all() for weight in weights)
        received.append(tensors if are_finite else [])

    session.expect(m.Weights, read)
    session.outbox.put(m.SendTensors([vars(spec) for spec in specs]))
    await session.attempt.until(lambda: bool(received) or not session.is_live)
    return received[0] if received else []


def _with(means: list[Tensor], tensors: list[Tensor], share: float) -> list[Tensor]:
    def mean(old: Tensor, new: Tensor) -> Tensor:
        if not (new.is_floating_point() or new.is_complex()):
            return old
        old, new = (tensor if tensor.itemsize >= 4 else tensor.float() for tensor in (old, new))
        return torch.where(old == new, old, old + (new - old) * share)  # a mask may hold -inf

    return list(map(mean, means, tensors))
