"""What a job declares, read from its syntax tree: the coordinator never runs job code."""

import ast
import re
import tomllib
from collections.abc import Callable, Iterator
from importlib.util import decode_source
from pathlib import PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BaseModel

from scheduler_app.errors import BadInput, suggestion
from scheduler_app.spec.parameters import SCALARS, Parameter, as_json
from scheduler_app.spec.settings import with_plain_names
from scheduler_app.wire.contract import COMMON_ARGUMENTS, FUNCTIONS

REQUIRED = {"make_model": "an nn.Module", "make_data": "a Dataset or an iterable of batches"}
SETTINGS_WITH_SIGNATURE_DEFAULTS = ("lr", "batch_size", "seed")
HEADER = re.compile(r"^# /// script[ \t]*\n((?:^#(?:| .*)\n)+?)^# ///[ \t]*$", re.MULTILINE)

ReadFile = Callable[[str], bytes | None]  # a file of the job, by its path from the job's folder


class Outline(BaseModel):
    summary: str = ""
    functions: list[str] = []
    parameters: list[Parameter] = []
    dependencies: list[str] = []
    include: list[str] = []
    settings: dict[str, Any] = {}  # the job's own defaults: its header over its signatures


def read_outline(entry: str, read: ReadFile) -> Outline:
    source = read(entry) or b""
    tree = parse(entry, source)
    definitions = {name: found for name in FUNCTIONS if (found := _define(name, entry, read))}
    for name, returns in REQUIRED.items():
        if name not in definitions:
            hint = suggestion(name, (node.name for node in tree.body if isinstance(node, ast.FunctionDef)))
            hint = hint.replace("Did you mean", "Should it replace") if "make" in hint else ""
            raise BadInput(f"{entry} has no {name}. Add `def {name}():` that returns {returns}.{hint}", "job")

    declared: dict[str, Parameter] = {}
    for function, (module, node) in definitions.items():
        for parameter in _arguments(node, module):
            if parameter.name.startswith("rh_"):
                raise BadInput(f"Rename {function}'s {parameter.name}: names with rh_ are reserved.", "job")
            earlier = declared.get(parameter.name)
            if parameter.name not in FUNCTIONS[function] and (earlier is None or earlier.required):
                declared[parameter.name] = parameter

    dependencies, own = _header(entry, decode_source(source))
    include = own.pop("include", [])
    signature_defaults = {
        name: declared[name].default
        for name in SETTINGS_WITH_SIGNATURE_DEFAULTS
        if name in declared and declared[name].default is not None
    }
    return Outline(
        summary=(ast.get_docstring(tree) or "").partition("\n")[0],
        functions=list(definitions),
        parameters=[parameter for name, parameter in declared.items() if name not in COMMON_ARGUMENTS],
        dependencies=dependencies,
        include=[str(glob) for glob in include] if isinstance(include, list) else [str(include)],
        settings=signature_defaults | own,
    )


def parse(path: str, source: bytes) -> ast.Module:
    try:
        return ast.parse(source, path)
    except SyntaxError as error:
        if b"\0" in source:
            raise BadInput(f"{path} is not Python source. Save it as UTF-8 text.", "job") from None
        line = f"\n    {error.text.strip()}" if error.text else ""
        raise BadInput(
            f"{path}, line {error.lineno}: {error.msg}. Mend this syntax error.{line}", "job"
        ) from None
    except (ValueError, RecursionError, MemoryError):
        raise BadInput(f"{path} is not Python source. Save it as UTF-8 text.", "job") from None


def module_paths(importer: str, module: str | None, level: int) -> list[str]:
    """The files that importing `module` from the file `importer` may run, outermost first."""
    folders = PurePosixPath(importer).parts[:-level] if level else ()
    parts = [*folders, *(module.split(".") if module else ())]
    stems = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    return [path for stem in stems for path in (f"{stem}/__init__.py", f"{stem}.py")]


def _define(name: str, path: str, read: ReadFile, depth: int = 0) -> tuple[ast.Module, ast.AST] | None:
    """The statement that gives `name` its value, followed into the job's other modules."""
    source = read(path)
    if source is None or depth > 8:
        return None
    tree = parse(path, source)
    for node in reversed(list(_top_level(tree))):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return tree, node
        if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
            return tree, node.value
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) not in (name, "*"):
                    continue
                original = name if alias.name == "*" else alias.name
                for other in module_paths(path, node.module, node.level)[-2:]:
                    if found := _define(original, other, read, depth + 1):
                        return found
                if alias.name != "*" and (name in REQUIRED or depth):
                    return tree, node
    return None


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _top_level(child)


def _arguments(function: ast.AST, module: ast.Module) -> Iterator[Parameter]:
    if not isinstance(function, ast.FunctionDef | ast.Lambda):
        return
    arguments = function.args
    if arguments.posonlyargs:
        raise BadInput(f"Remove the / on line {function.lineno}: job functions get arguments by name.", "job")
    missing: list[ast.expr | None] = [None] * (len(arguments.args) - len(arguments.defaults))
    defaults = [*missing, *arguments.defaults, *arguments.kw_defaults]
    for argument, default in zip([*arguments.args, *arguments.kwonlyargs], defaults, strict=True):
        facts: dict[str, Any] = {"required": True} if default is None else _default(default, module)
        annotated = ast.unparse(argument.annotation) if argument.annotation else ""
        annotated = re.sub(r"^Optional\[(.*)\]$|^(.*) \| None$", r"\1\2", annotated.strip("'"))
        kind = annotated if annotated in SCALARS else type(facts.get("default")).__name__
        yield Parameter.model_validate(
            {"name": argument.arg, **facts} | ({"type": kind} if kind in SCALARS else {})
        )


def _default(expression: ast.expr, module: ast.Module) -> dict[str, Any]:
    source = ast.unparse(expression)
    constants = [
        node.value
        for node in module.body
        if isinstance(node, ast.Assign) and source in map(ast.unparse, node.targets)
    ]
    try:
        return {"default": as_json(ast.literal_eval(constants[0] if len(constants) == 1 else expression))}
    except (ValueError, TypeError):
        return {"computed": source}


def _header(entry: str, source: str) -> tuple[list[str], dict[str, Any]]:
    """The dependencies and the [tool.roundhouse] table of a PEP 723 header."""
    match = HEADER.search(source)
    try:
        header = tomllib.loads("\n".join(line[2:] for line in match[1].splitlines())) if match else {}
        dependencies = [str(Requirement(line)) for line in header.get("dependencies", [])]
        return dependencies, as_json(with_plain_names(header.get("tool", {}).get("roundhouse", {})))
    except (InvalidRequirement, ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"Mend the `# /// script` header of {entry}: {error}", "job") from None
