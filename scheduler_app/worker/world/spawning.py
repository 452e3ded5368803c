"""Tells the ranks that a program has started by itself from those of the run.

Their numbers may be the run's by chance, as with two of them on each of two machines.
"""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from scheduler_app.worker.patching import around

IS_ONE_OF_SEVERAL = "ROUNDHOUSE_SPAWNED"
OWN_RANKS = (
    "The program spawns ranks of its own. They are not the run's, and what they train is not merged. To join "
    "the run, call init_process_group in the process itself, and take its rank from RANK and LOCAL_RANK."
)


def watch(warn: Callable[[str], None]) -> None:
    def start_processes(start: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        asked = inspect.signature(start).bind(*arguments, **options).arguments
        if asked.get("nprocs", 1) == 1 or is_one_of_several():
            return start(*arguments, **options)
        warn(OWN_RANKS)  # from here, since a forked child has no channel
        os.environ[IS_ONE_OF_SEVERAL] = "1"
        try:
            return start(*arguments, **options)
        finally:
            del os.environ[IS_ONE_OF_SEVERAL]

    module = importlib.import_module("torch.multiprocessing.spawn")  # a function hides its name
    for owner in (module, torch.multiprocessing):
        around(owner, "start_processes", start_processes)


def is_one_of_several() -> bool:
    return IS_ONE_OF_SEVERAL in os.environ
