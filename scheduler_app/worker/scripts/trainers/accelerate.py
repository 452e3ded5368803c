"""Has Accelerate, and all that is built on it, take to the world as `accelerate launch` would have it."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.script_process import ScriptProcess

SHARDING_VARIABLES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}


def adapt(state: ModuleType, script: ScriptProcess) -> None:
    def make_state(init: Callable[..., None], partial_state: Any, cpu: bool = False, **options: Any) -> None:
        if partial_state._shared_state:  # it has been made before
            init(partial_state, cpu, **options)
            return
        for name, what in SHARDING_VARIABLES.items():
            if os.environ.get(name, "").lower() == "true" and script.setup.training["nodes"] > 1:
                script.refuse_sharding(what)
        has_gpu = torch.cuda.is_available()
        if has_gpu and not state.check_cuda_p2p_ib_support():  # as on the RTX 4000 series
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        with script.as_plain_python(is_wanted=len(script.setup.gpus) > script.world_size == 1):
            # On CPUs it trains each rank alone, unless it is told that they are meant.
            init(partial_state, cpu or (not has_gpu and script.world_size > 1), **options)

    around(state.PartialState, "__init__", make_state)
