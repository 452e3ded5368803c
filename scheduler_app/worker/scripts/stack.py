"""The script's own frames, among those of libraries: their variables, and the lines that they reach."""

from __future__ import annotations

import ctypes
import inspect
import linecache
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

Site = tuple[tuple[str, int], ...]  # the file and line of each of the script's frames, outermost first
# Before Python 3.13, a function's `f_locals` is a copy of its variables.
HAS_COPIED_LOCALS = sys.version_info < (3, 13)


class Stack:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def is_own(self, filename: str) -> bool:
        return filename.startswith(self.folder)

    def frames(self) -> list[FrameType]:
        """Outermost first."""
        found = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if self.is_own(frame.f_code.co_filename):
                found.append(frame)
            frame = frame.f_back
        return found[::-1]

    def site(self) -> Site:
        return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in self.frames())

    def modules(self) -> list[ModuleType]:
        modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
        return [module for module in modules if self.is_own(str(vars(module).get("__file__")))]

    def sources(self) -> list[str]:
        return ["".join(linecache.getlines(str(module.__file__))) for module in self.modules()]

    def has_line(self, line: str) -> bool:
        return bool(line) and any(line in source for source in self.sources())

    def variables(self) -> dict[str, Any]:
        """Each is named as `scope:name`."""
        found: dict[str, Any] = {}
        for scope, values in self._scopes():
            found |= {f"{scope}:{name}": value for name, value in values.items() if name[:2] != "__"}
        return found

    def assign(self, values: dict[str, Any]) -> None:
        for scope, variables in self._scopes():
            for key, value in values.items():
                its_scope, _, name = key.partition(":")
                if its_scope == scope:
                    variables[name] = value
        for frame in filter(_has_copied_locals, self.frames()):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def drop_copies(self) -> None:
        """The copies would keep a batch and its activations alive. A trace function must not call this."""
        for frame in filter(_has_copied_locals, self.frames()):
            frame.f_locals.clear()

    def _scopes(self) -> list[tuple[str, Any]]:
        """The script's modules, and the functions that it is in."""
        calls = [frame for frame in self.frames() if frame.f_locals is not frame.f_globals]
        modules = [(module.__name__, vars(module)) for module in self.modules()]
        return modules + [(f"{frame.f_code.co_name}()", frame.f_locals) for frame in calls]


class Tripwire:
    """Calls `action` once, just before the script runs a line for which `is_there` holds."""

    def __init__(
        self, stack: Stack, is_there: Callable[[FrameType], bool], action: Callable[[], None]
    ) -> None:
        self._stack = stack
        self._is_there = is_there
        self._action = action
        self._earlier_trace = sys.gettrace()
        self._is_set = True
        for frame in stack.frames():
            frame.f_trace = self._trace
        sys.settrace(self._trace)

    def remove(self) -> None:
        if self._is_set:
            self._is_set = False
            sys.settrace(self._earlier_trace)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if not (self._is_set and self._stack.is_own(frame.f_code.co_filename)):
            return None
        if event == "line" and self._is_there(frame):
            self.remove()
            self._action()
        return self._trace


def without_scope(variable: str) -> str:
    """The name of one of `Stack.variables`, as the script writes it."""
    _, _, name = variable.partition(":")
    return name


def line_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def _has_copied_locals(frame: FrameType) -> bool:
    return HAS_COPIED_LOCALS and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
