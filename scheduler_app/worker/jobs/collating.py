"""Tells whether a job's stream holds samples for its `collate`, or batches that it has collated itself.

The source cannot say: a job may use `collate` in evaluate, in its stream, or in both. So its calls are
watched until the stream's first item is there. Python's tracing does that without touching the job's objects.

An item with the form of what `collate` was given is a sample, and one with the form of what it returned is a
batch. Where the form does not decide, it is a batch if `collate` ran while the item was being made.
"""

from __future__ import annotations

import inspect
import mmap
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import DataLoader


class SharedFlag:
    """Processes that are forked later share it, so a pool's calls are seen too."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1)

    def set(self, value: bool) -> None:
        self._memory[0] = value

    def __bool__(self) -> bool:
        return bool(self._memory[0])


class Collating:
    def __init__(self, names: dict[str, Any]) -> None:
        """`names` are the job's globals, which may get their `collate` while it is watched."""
        self._names = names
        self._collate: Any = None
        self._code: CodeType | None = None
        self._given: set[str] = set()
        self._returned: set[str] = set()
        self._is_watching = SharedFlag()
        self._has_run = SharedFlag()

    @contextmanager
    def watched(self) -> Iterator[None]:
        own_tracer = sys.gettrace()
        threads_tracer = threading.gettrace()
        self._has_run.set(False)
        self._is_watching.set(True)
        sys.settrace(self._note_call)
        threading.settrace(self._note_call)
        try:
            yield
        finally:
            self._is_watching.set(False)
            sys.settrace(own_tracer)
            threading.settrace(threads_tracer)

    def has_made(self, item: Any) -> bool:
        """`item` is what came of the last watch."""
        form = _form_of(item)
        if (form in self._given) != (form in self._returned):
            return form in self._returned
        return bool(self._has_run)

    def _note_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_watching:  # in a thread or a process that outlives the watch
            sys.settrace(None)
            return None
        collate = self._names.get("collate")
        if collate is not self._collate:
            self._code = _code_of(collate)  # first, since other threads are traced too
            self._collate = collate
        # A loader's processes may be spawned, and then their calls cannot be seen.
        if frame.f_code is DataLoader.__iter__.__code__ and frame.f_locals["self"].collate_fn is collate:
            self._has_run.set(True)
        if frame.f_code is not self._code:
            return None
        self._has_run.set(True)
        lists = (value for value in frame.f_locals.values() if isinstance(value, list | tuple))
        if samples := next(lists, None):
            self._given.add(_form_of(samples[0]))
        return self._note_result

    def _note_result(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "return":
            self._returned.add(_form_of(result))
        return self._note_result


def _code_of(function: Any) -> CodeType | None:
    if isinstance(function, partial):
        return _code_of(function.func)
    if not callable(function):
        return None
    function = inspect.unwrap(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    return getattr(function, "__code__", None)


def _form_of(value: Any) -> str:
    """How it is nested and how many dimensions its arrays have, but no length."""
    if isinstance(value, Mapping):
        return str(sorted((str(key), _form_of(entry)) for key, entry in value.items()))
    if isinstance(value, list | tuple):
        return str(sorted(set(map(_form_of, value))))
    return f"{type(value).__name__} {getattr(value, 'ndim', '')}"
