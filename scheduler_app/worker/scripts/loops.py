"""Reads the loops around a script's optimizer step, to learn whether they can go on after a restart.

A restarted script runs from its top, so each loop around the step must find its own place again:

    EPOCHS    for epoch in run.epochs(10)       starts at the epoch that is under way
    SHARD     for batch in run.shard(loader)    skips the batches that are done
    COUNTED   for step in range(run.step, 100)  and any `while`, whose variables are put back
    OWN       for epoch in range(10)            would begin at 0 again

The first two are known by the line that asked for their last item, whatever was wrapped around them. The
third is known from the syntax tree: its header depends on a place where `run.step` was read.
"""

from __future__ import annotations

import ast
import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from scheduler_app.worker.scripts.stack import Site

Line = tuple[str, int]  # a file and a line's number
LoopNode = ast.For | ast.While
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COUNTERS = {"range", "trange", "islice", "count"}  # beside a shard in a header, these would begin at 0 again
ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.Subscript, ast.operator, ast.expr_context)
HARMLESS_CALLS = ("int", "len", "min", "max", "round", "ceil")


class Kind(Enum):
    EPOCHS = auto()
    SHARD = auto()
    COUNTED = auto()
    OWN = auto()


@dataclass(frozen=True)
class Loop:
    kind: Kind
    file: str
    header: range  # its lines
    callers: Site  # of its function; two calls of that make unequal loops
    length: int | None  # of a plain `range`
    changes: frozenset[str]  # the variables and attributes that its body assigns or adds to
    unpacked: frozenset[frozenset[str]]  # those that it assigns together, as in `x, y = get_batch()`
    counts_by_itself: bool  # as `while epoch < 10` does, which would be tested again in mid-epoch
    may_break: bool
    step_limit: float  # at which it ends: infinite if only its data ends it, and 1 if that is not known
    last_step: int | None  # of one that counts from `run.step`, if its header tells

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.header.start).strip()

    @property
    def where(self) -> str:
        return f"{Path(self.file).name}, line {self.header.start}"

    def is_in(self, site: Site) -> bool:
        return any(file == self.file and line in self.header for file, line in site)

    def is_at_header(self, frame: FrameType) -> bool:
        return frame.f_lineno in self.header and frame.f_code.co_filename == self.file


class Flow(NamedTuple):
    """A name that is given a value, by an assignment or in a call."""

    name: str
    value: ast.AST


class LoopReader:
    def __init__(self) -> None:
        # The lines of the script that were running when it asked for an epoch, a batch, or the step.
        self.epoch_lines: set[Line] = set()
        self.batch_lines: set[Line] = set()
        self.step_lines: set[Line] = set()

    def around(self, frames: list[FrameType]) -> list[Loop]:
        """Outermost first."""
        files = {frame.f_code.co_filename for frame in frames} | {file for file, _ in self.step_lines}
        from_step = self._names_from_step(files)
        site = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        return [
            self._read(node, frame, site[:depth], from_step)
            for depth, frame in enumerate(frames)
            for node in _loops_around(_tree(frame.f_code.co_filename), frame.f_lineno)
        ]

    def _read(self, node: LoopNode, frame: FrameType, callers: Site, from_step: set[str]) -> Loop:
        file = frame.f_code.co_filename
        source = node.iter if isinstance(node, ast.For) else node.test
        header = range(node.lineno, (source.end_lineno or node.lineno) + 1)
        lines = {(file, line) for line in header}
        is_by_step = self._depends_on_step(source, file, from_step)
        has_counter = _has_counter(source)
        if isinstance(node, ast.While):
            kind = Kind.COUNTED
        elif lines & self.epoch_lines:
            kind = Kind.EPOCHS
        elif lines & self.batch_lines and not has_counter:
            kind = Kind.SHARD
        else:
            kind = Kind.COUNTED if is_by_step else Kind.OWN
        exits = [branch.test for branch in ast.walk(node) if isinstance(branch, ast.If) and _leaves(branch)]
        counts_by_itself = isinstance(source, ast.Compare) and not is_by_step
        is_counted_by_step = is_by_step and kind is Kind.COUNTED
        changes = _changed_in(node)
        limits = [_limit(test, changes | from_step | {"step"}, frame) for test in exits]
        return Loop(
            kind,
            file,
            header,
            callers,
            length=_length(source, frame),
            changes=changes,
            unpacked=_unpacked_in(node),
            counts_by_itself=counts_by_itself,
            may_break=_leaves(node),
            step_limit=1 if is_counted_by_step else min(limits, default=math.inf),
            last_step=_last_step(source, changes | from_step, frame) if is_counted_by_step else None,
        )

    def _depends_on_step(self, node: ast.AST, file: str, from_step: set[str]) -> bool:
        reads = (part for part in ast.walk(node) if isinstance(part, ast.Attribute) and part.attr == "step")
        is_read_here = any((file, read.end_lineno) in self.step_lines for read in reads)
        return is_read_here or not from_step.isdisjoint(_names(node))

    def _names_from_step(self, files: set[str]) -> set[str]:
        """Those whose value depends on `run.step`, directly or through other such names.

        Scopes are ignored: a name is one name in all the files.
        """
        flows = [(file, flow) for file in files for flow in _flows(file, tuple(files))]
        found: set[str] = set()
        while True:
            reached = {flow.name for file, flow in flows if self._depends_on_step(flow.value, file, found)}
            if reached <= found:
                return found
            found |= reached


def safe_loop(loops: list[Loop]) -> Loop | None:
    """The innermost loop at whose header the script can start again. None if there is no loop."""
    if not loops:
        return None
    outermost = loops[0]
    if outermost.kind is Kind.OWN:  # mended code may go on from there
        return next((loop for loop in loops if loop.kind is Kind.SHARD), outermost)
    may_hold_a_shard = outermost.kind is not Kind.SHARD and not outermost.counts_by_itself
    if may_hold_a_shard and len(loops) > 1 and loops[1].kind is Kind.SHARD:
        return loops[1]
    return outermost


def advice_for(loops: list[Loop]) -> str:
    """The one line that lets such a script go on."""
    if not loops:
        return (
            "This script's loop would begin at 0 again after a restart. Write `for epoch in run.epochs(n)`, "
            "or `for step in range(run.step, total)`."
        )
    outermost = loops[0]
    if len(loops) == 1 and outermost.kind is Kind.OWN:
        line = "for step in range(run.step, total)"
    elif outermost.kind is Kind.OWN and "range(" in outermost.text:
        header = outermost.text.removesuffix(":").replace("trange(", "range(")
        line = header.replace("range(", "run.epochs(", 1)
    else:
        line = "for epoch in run.epochs(n)"
    return f"The loop at {outermost.where} would begin at 0 again after a restart. Write `{line}`."


@cache
def _tree(file: str) -> ast.AST:
    return ast.parse("".join(linecache.getlines(file)))


def _loops_around(node: ast.AST, line: int) -> list[LoopNode]:
    """Those of the innermost function that has the line."""
    loops: list[LoopNode] = []
    while child := next((child for child in _blocks(node) if _holds([child], line)), None):
        node = child
        if isinstance(node, FUNCTIONS):
            loops = []
        elif isinstance(node, LoopNode) and _holds(node.body, line):
            loops.append(node)
    return loops


def _blocks(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.excepthandler):
            yield child
        elif isinstance(child, ast.match_case):
            yield from child.body


def _holds(statements: list, line: int) -> bool:
    return statements[0].lineno <= line <= statements[-1].end_lineno


@cache
def _flows(file: str, files: tuple[str, ...]) -> list[Flow]:
    """Those of one file. Its calls may go to functions in any of `files`."""
    parameters = {
        node.name: [argument.arg for argument in node.args.args if argument.arg != "self"]
        for other in files
        for node in ast.walk(_tree(other))
        if isinstance(node, ast.FunctionDef)
    }
    flows: list[Flow] = []
    for node in ast.walk(_tree(file)):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                flows += _assignments(target, node.value)
        elif isinstance(node, ast.Call) and (names := parameters.get(_last_name(node.func))):
            flows += map(Flow, names, node.args)
            flows += (Flow(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)
    return flows


def _assignments(target: ast.AST, value: ast.AST) -> list[Flow]:
    if not isinstance(target, ast.Tuple):
        name = _last_name(target)
        return [Flow(name, value)] if name else []
    values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
    flows = []
    for inner_target, inner_value in zip(target.elts, values, strict=False):
        flows += _assignments(inner_target, inner_value)
    return flows


def _last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c`. Nothing for what is no name."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def _names(node: ast.AST) -> set[str]:
    return set(map(_last_name, ast.walk(node))) - {""}


def _has_counter(node: ast.AST) -> bool:
    """One within a shard, as in `run.shard(DataLoader(range(100)))`, is part of its data."""
    if isinstance(node, ast.Call) and _last_name(node.func) == "shard":
        return False
    return _last_name(node) in COUNTERS or any(map(_has_counter, ast.iter_child_nodes(node)))


def _changed_in(loop: LoopNode) -> frozenset[str]:
    changed = []
    for part in ast.walk(loop):
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            changed.append(part.value if isinstance(part, ast.Subscript) else part)
        elif isinstance(part, ast.Attribute) and (part.attr == "append" or part.attr.endswith("_")):
            changed.append(part.value)
    return frozenset(filter(None, map(_last_name, changed)))


def _unpacked_in(loop: LoopNode) -> frozenset[frozenset[str]]:
    targets = (target for part in ast.walk(loop) if isinstance(part, ast.Assign) for target in part.targets)
    return frozenset(frozenset(_names(target)) for target in targets if isinstance(target, ast.Tuple))


def _leaves(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Break | ast.Return) for part in ast.walk(node))


def _length(source: ast.AST, frame: FrameType) -> int | None:
    if not (isinstance(source, ast.Call) and _last_name(source.func) == "range"):
        return None
    bounds = [_value(argument, frame) for argument in source.args]
    return None if None in bounds else len(range(*bounds))


def _last_step(source: ast.AST, counters: frozenset[str], frame: FrameType) -> int | None:
    """Of `range(run.step, total)`, also within a progress bar, and of `while step < total`."""
    if isinstance(source, ast.Compare):
        limit = _limit(source, counters | {"step"}, frame)
        is_below = len(source.ops) == 1 and isinstance(source.ops[0], ast.Lt | ast.LtE)
        return int(limit) + isinstance(source.ops[0], ast.LtE) if is_below and 1 < limit < math.inf else None
    for part in ast.walk(source):
        if (
            isinstance(part, ast.Call)
            and _last_name(part.func) in ("range", "trange")
            and len(part.args) == 2
        ):
            start, stop = part.args
            end = _value(stop, frame, may_call=HARMLESS_CALLS)
            if not isinstance(end, int):
                return None
            return end - 1 if isinstance(start, ast.BinOp) else end  # as in range(run.step + 1, total + 1)
    return None


def _limit(test: ast.AST, counters: frozenset[str], frame: FrameType) -> float:
    """Of an exit such as `if step >= max_steps`. A limit of -1 or None is turned off."""
    limits = []
    for part in ast.walk(test):
        is_periodic = any(isinstance(inner, ast.Mod) for inner in ast.walk(part))
        counts_steps = any("step" in name or "iter" in name for name in _names(part))
        if isinstance(part, ast.Compare) and counts_steps and not is_periodic:
            sides = (side for side in (part.left, *part.comparators) if counters.isdisjoint(_names(side)))
            limits += [_value(side, frame, unknown=1) for side in sides]
    return min((limit for limit in limits if isinstance(limit, int | float) and limit > 0), default=math.inf)


def _value(source: ast.expr, frame: FrameType, unknown: Any = None, may_call: tuple[str, ...] = ()) -> Any:
    """It is worked out again only if it calls nothing else."""

    def is_harmless(part: ast.AST) -> bool:
        return (
            _last_name(part.func) in may_call if isinstance(part, ast.Call) else isinstance(part, ARITHMETIC)
        )

    if not all(map(is_harmless, ast.walk(source))):
        return unknown
    try:
        return eval(compile(ast.Expression(source), "header", "eval"), frame.f_globals, frame.f_locals)
    except Exception:  # the script has not come to it yet, and may never
        return unknown
