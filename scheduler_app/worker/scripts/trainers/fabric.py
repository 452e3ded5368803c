"""Puts Lightning's Trainer and Fabric into their data-parallel mode, over the run's world."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.script_process import ScriptProcess

SHARDING = ("fsdp", "deepspeed", "modelparallel")


def adapt(framework: ModuleType, script: ScriptProcess) -> None:
    take_to_world(framework.Fabric, script, any_ddp="ddp")


def take_to_world(kind: type, script: ScriptProcess, *, any_ddp: str) -> None:
    """`any_ddp` is the strategy for a program that has not chosen DDP itself."""

    def make(init: Callable[..., None], thing: Any, *arguments: Any, **options: Any) -> None:
        nodes = script.setup.training["nodes"]
        if script.world_size == 1:
            if _count(options.get("devices", "auto"), script) > 1:  # it starts processes of its own
                for name in ("TORCHELASTIC_RUN_ID", "LOCAL_RANK", "RANK", "WORLD_SIZE", "GROUP_RANK"):
                    os.environ.pop(name, None)
            init(thing, *arguments, **options)
            return
        strategy = options.get("strategy", "auto")
        name = (strategy if isinstance(strategy, str) else type(strategy).__name__).lower().replace("_", "")
        if nodes > 1 and any(word in name for word in SHARDING):
            script.refuse_sharding(strategy if isinstance(strategy, str) else type(strategy).__name__)
        has_own_launcher = isinstance(strategy, str) and any(
            word in name for word in ("spawn", "fork", "notebook")
        )
        if name in ("auto", "dp") or name.startswith("single") or has_own_launcher:
            options["strategy"] = any_ddp
        init(thing, *arguments, **options | {"devices": script.setup.processes, "num_nodes": nodes})

    around(kind, "__init__", make)


def _count(devices: Any, script: ScriptProcess) -> int:
    if devices in ("auto", -1, "-1"):
        return len(script.setup.gpus)
    if isinstance(devices, str):
        return len(devices.split(",")) if "," in devices else int(devices)
    return devices if isinstance(devices, int) else len(devices)
