"""Checks a worker's description of its model: against harm, our memory, and the run's own."""

import math

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.layout import BUFFER, FROZEN, TRAINABLE, Layout, TensorSpec
from scheduler_app.protocol.messages import TensorInfo
from scheduler_app.protocol.tensors import DTYPES
from scheduler_app.spec.settings import Settings
from scheduler_app.units import GIB
from scheduler_app.worker.resources import memory


def models_held(settings: Settings) -> int:
    """The coordinator's peak memory in model sizes, with room for what is in flight."""
    return 2 + (settings.strategy != "average") + (settings.compress != "none")


def check_description(tensors: list[TensorInfo], settings: Settings) -> None:
    """Refuses a node's description of its model if believing it would do harm."""
    specs = [TensorSpec(**vars(tensor)) for tensor in tensors]
    names = [name for spec in specs for name in (spec.name, *spec.aliases)]
    if len(set(names)) != len(names) or "__metadata__" in names:
        raise ProtocolError("a model with a repeated or reserved name")
    for spec in specs:
        if spec.dtype not in DTYPES or (
            spec.role == TRAINABLE and "float" not in spec.dtype and not spec.is_in_pairs
        ):
            raise ProtocolError(f"a model whose {spec.name} is {spec.dtype}")
        if math.prod(max(1, side) for side in spec.shape) >= 2**48:
            raise ProtocolError(f"a model whose {spec.name} is impossibly large")
    if not any(spec.count for spec in specs if spec.role == TRAINABLE):
        raise ProtocolError("a model with nothing to train")
    if shortage := lack_of_memory(specs, settings):
        raise WorkerFailure("too_large", shortage, signature="too large")


def memory_needed(specs: list[TensorSpec], settings: Settings) -> int:
    size = sum(
        4 * spec.count if spec.role == TRAINABLE else spec.nbytes for spec in specs if spec.role != FROZEN
    )
    return models_held(settings) * size


def lack_of_memory(specs: list[TensorSpec], settings: Settings) -> str | None:
    needed, (available, _) = memory_needed(specs, settings), memory()
    if needed <= available:
        return None
    return (
        f"The coordinator needs {needed / GIB:.1f} GiB to merge this model, and may use "
        f"{available / GIB:.1f}. Use a larger machine for it, raise its limit, or freeze part of the model."
    )


def difference(layout: Layout, tensors: list[TensorInfo], rank: int) -> str | None:
    """What sets a worker's model apart from the run's, beyond the roles and buffers that training changes."""
    ours, theirs = ({spec.name: spec for spec in specs} for specs in (layout.specs, tensors))
    for name in ours | theirs:
        our, their = ours.get(name), theirs.get(name)
        if all(spec is None or spec.role == BUFFER for spec in (our, their)):
            continue
        # bitsandbytes casts a frozen bias in its first batch, which a new worker has not had yet.
        if our and their and (our.role, their.role, our.shape) == (BUFFER, FROZEN, their.shape):
            continue
        if our and their and (our.dtype, our.shape, our.aliases) == (their.dtype, their.shape, their.aliases):
            if our.role != FROZEN or our.digest == their.digest:
                continue
            if their.role == FROZEN:
                return (
                    f"The frozen parameter {name} differs on worker {rank}. Frozen weights are not sent, "
                    "so make_model must build the same ones everywhere."
                )
        return (
            f"Worker {rank} built a model with {_shown(their, name)} where the run has {_shown(our, name)}. "
            "It must be the same model everywhere."
        )
    return None


def _shown(spec: TensorInfo | None, name: str) -> str:
    return f"{spec.role} {spec.name} ({spec.dtype}, {list(spec.shape)})" if spec else f"no {name}"
