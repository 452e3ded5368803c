"""What code and arguments refer to: the modules that are imported, and the paths that are named."""

import ast
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from scheduler_app.spec.project import absolute
from scheduler_app.spec.scripts import PLACEHOLDER
from scheduler_app.spec.source import module_paths, parse, read_source

OURS = ("roundhouse", "scheduler_app")  # a node gets these with its worker
HYDRA_TARGET = re.compile(rb"""_target_: *["']?([\w.]+)""")
# Only this much of a folder's modules is checked. A mistake in the rest shows on the worker.
MAX_CHECKED_BYTES = 4 << 20


class Module(NamedTuple):
    name: str  # in the snapshot
    path: Path


class Root(NamedTuple):
    """A folder in which imports are looked for."""

    path: Path
    name: PurePosixPath  # of the snapshot's folder in which its modules go


def imported(
    entry: str,
    roots: Sequence[Root],
    by_name: Iterable[str] = (),
    nodes: Callable[[str, ast.AST], Iterator[ast.AST]] = lambda _, tree: ast.walk(tree),
) -> Iterator[Module]:
    """`entry` is a file in the first root. Parsing the modules on the way refuses any syntax error."""
    seen = set()
    waiting = [*by_name, entry]
    while waiting:
        if (wanted := waiting.pop()) in seen or wanted.partition("/")[0] in OURS:
            continue
        seen.add(wanted)
        places = (Module(str(root.name / wanted), root.path / wanted) for root in roots)
        # Path would raise on a name that is too long.
        module = next((place for place in places if os.path.isfile(place.path)), None)  # noqa: PTH113
        if module is None:
            continue
        yield module
        for node in nodes(wanted, parse(module.name, read_source(module.path) or b"")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = getattr(node, "module", None)
                level = getattr(node, "level", 0)
                for alias in node.names:
                    waiting += module_paths(wanted, f"{parent}.{alias.name}" if parent else alias.name, level)


def surely_imported(entry: str, roots: Sequence[Root]) -> Iterator[Module]:
    """A folder may hold scripts for another Python, so an import under an `if` does not count.

    Nor does one in a function, outside the main file.
    """

    def surely_run(path: str, tree: ast.AST) -> Iterator[ast.AST]:
        skipped = ast.If if path == entry else (ast.If, ast.FunctionDef, ast.AsyncFunctionDef)
        waiting = [tree]
        while waiting:
            yield (node := waiting.pop())
            waiting += (child for child in ast.iter_child_nodes(node) if not isinstance(child, skipped))

    total = 0
    for module in imported(entry, roots, nodes=surely_run):
        if (total := total + module.path.stat().st_size) > MAX_CHECKED_BYTES:
            break
        yield module


def hydra_targets(files: Iterable[str]) -> list[str]:
    """The modules that the `_target_` keys of the YAML files among them may name."""
    configs = (read_source(Path(file)) or b"" for file in files if file.endswith((".yaml", ".yml")))
    targets = (dotted.decode() for config in configs for dotted in HYDRA_TARGET.findall(config))
    return [path for dotted in targets for path in module_paths("", dotted, 0)]


def named_in_code(modules: Iterable[Module], bases: Iterable[Path]) -> Iterator[Path]:
    trees = (parse(module.name, read_source(module.path) or b"") for module in modules)
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = {text for text in constants if isinstance(text, str) and len(text) < 200}
    return _matching(map(glob.escape, texts), bases)


def named_in_arguments(args: Sequence[str], bases: Iterable[Path], *, by_keys: bool) -> Iterator[Path]:
    """A {NAME} stands for any file, since a sweep may fill it in many ways.

    `by_keys` takes the KEY of KEY=VALUE for a name too, as a group of Hydra's is.
    """
    for part in (part for arg in args for part in arg.split("=")[0 if by_keys or "=" not in arg else 1 :]):
        pattern = PLACEHOLDER.sub("*", glob.escape(part))
        is_exact = not PLACEHOLDER.search(part)
        if not part.startswith("/"):  # On the node that would lead elsewhere.
            yield from (path for path in _matching([pattern], bases) if is_exact or path.is_file())


def _matching(patterns: Iterable[str], bases: Iterable[Path]) -> Iterator[Path]:
    """Hydra names its files without their suffix."""
    for pattern, base, suffix in product(sorted(patterns), bases, ("", ".yaml")):
        if pattern.isprintable() and pattern.strip("*./"):
            matches = glob.glob(pattern + suffix, root_dir=base)  # noqa: PTH207 (it takes any text)
            yield from (absolute(base / match) for match in sorted(matches))
