"""Lets our hooks see the optimizer steps that a script replays from a CUDA graph.

While a graph is captured, `optimizer.step()` calls its hooks but changes no weight. A replay changes the
weights but runs no Python. So a hook that is registered here sleeps during a capture. It is called after each
replay instead, once for each step that the graph holds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

Hook = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], None]

_before: WeakKeyDictionary[Optimizer, list[Hook]] = WeakKeyDictionary()
_after: WeakKeyDictionary[Optimizer, list[Hook]] = WeakKeyDictionary()
_steps: WeakKeyDictionary[Any, list[Optimizer]] = WeakKeyDictionary()  # that each graph holds
_capturing: list[Any] = []  # the graph, if there is one


def before_step(optimizer: Optimizer, hook: Hook) -> None:
    """In place of `register_step_pre_hook`."""
    _before.setdefault(optimizer, []).append(hook)
    optimizer.register_step_pre_hook(_unless_capturing(hook))


def after_step(optimizer: Optimizer, hook: Hook) -> None:
    """In place of `register_step_post_hook`."""
    _after.setdefault(optimizer, []).append(hook)
    optimizer.register_step_post_hook(_unless_capturing(hook))


def is_capturing() -> bool:
    return bool(_capturing)


def watch() -> None:
    """Call it before the script runs, which may capture a graph before it joins."""
    kind: Any = torch.cuda.CUDAGraph
    begin = kind.capture_begin
    end = kind.capture_end
    replay = kind.replay

    def capture_begin(
        graph: Any, pool: Any = None, capture_error_mode: str = "global", **options: Any
    ) -> None:
        # In the global mode, our other threads would spoil the capture by waiting for the GPU.
        mode = "thread_local" if capture_error_mode == "global" else capture_error_mode
        begin(graph, pool, capture_error_mode=mode, **options)
        _steps[graph] = []
        _capturing.append(graph)

    def capture_end(graph: Any) -> None:
        _capturing.clear()
        end(graph)

    def replay_and_count(graph: Any) -> None:
        replay(graph)
        for optimizer in _steps.get(graph, []):
            for hook in (*_before.get(optimizer, []), *_after.get(optimizer, [])):
                hook(optimizer, (optimizer,), {})

    kind.capture_begin = capture_begin
    kind.capture_end = capture_end
    kind.replay = replay_and_count
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))


def _note_step(optimizer: Optimizer, *_: object) -> None:
    for graph in _capturing:
        _steps[graph].append(optimizer)


def _unless_capturing(hook: Hook) -> Any:
    def guarded(*arguments: Any) -> None:
        if not is_capturing():
            hook(*arguments)

    return torch.compiler.disable(guarded)
