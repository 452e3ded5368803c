"""What a job declares, read from its syntax tree: the coordinator never runs job code."""

import ast
import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from pydantic import BaseModel

from scheduler_app.errors import Advice, BadInput, LineError, suggestion
from scheduler_app.protocol.contract import COMMON_ARGUMENTS, FUNCTIONS, own_arguments
from scheduler_app.spec.contents import Contents, Layout
from scheduler_app.spec.header import read_header
from scheduler_app.spec.parameters import SCALARS, Parameter, as_json
from scheduler_app.spec.recipe import Recipe
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.source import module_paths, parse, text_of, too_deep, written
from scheduler_app.spec.unused import unused_by

REQUIRED = {"make_model": "an nn.Module", "make_data": "a Dataset or an iterable of batches"}
SETTINGS_WITH_SIGNATURE_DEFAULTS = ("lr", "batch_size", "seed")
UNSTORABLE = dict.fromkeys([0, *range(0xD800, 0xE000)])
MAX_SEARCHED_BYTES = 2 << 20
MAX_SHOWN = 200  # This many characters of a computed default are shown.
MISSPELT = 0.82  # A name counts as misspelt if it is as alike as collate_fn is to collate.

ReadFile = Callable[[str], bytes | None]  # This reads a file of the job, by its path from the job's folder.
Trees = Callable[[str], ast.Module | None]
# A definition is a file, its tree, and the statement or value in it.


class Definition(NamedTuple):
    """Where one of the job's functions gets its value."""

    path: str
    module: ast.Module
    node: ast.AST


class Outline(BaseModel):
    is_script: bool = False
    is_command: bool = False  # a script with no file of its own, whose `args` begin with its program
    summary: str = ""
    functions: list[str] = []
    parameters: list[Parameter] = []
    dependencies: list[str] = []
    recipe: Recipe = Recipe()
    include: list[str] = []  # the patterns that it was packed with
    layout: Layout = Layout()
    contents: Contents = Contents()
    # These are the job's own defaults, where its header wins over its signatures.
    settings: dict[str, Any] = {}
    unused_settings: dict[str, str] = {}  # Each has the reason why it is unused.
    # This has a warning for each setting that replaces a default in a signature.
    overruled: dict[str, str] = {}

    @property
    def kind(self) -> str:
        return "command" if self.is_command else "script" if self.is_script else "job"


def read_outline(entry: str, read: ReadFile) -> Outline:
    try:
        return _outline(entry, read)
    except RecursionError:
        raise too_deep(entry) from None


def _outline(entry: str, read: ReadFile) -> Outline:
    trees = _trees(entry, read)
    if not (tree := trees(entry)):
        raise BadInput(f"{entry} is over the limit of 1 MiB for a job's main file. Move data out.", "job")
    definitions = {name: found for name in FUNCTIONS if (found := _define(name, entry, trees, set()))}
    _check_names(entry, tree, [name for name in FUNCTIONS if name not in definitions])
    declared = _declared(definitions)
    header = read_header(entry, text_of(entry, read(entry) or b""))
    signature_defaults = {
        name: declared[name].default
        for name in SETTINGS_WITH_SIGNATURE_DEFAULTS
        if name in declared and declared[name].default is not None
    }
    unused = unused_by({name: definition.node for name, definition in definitions.items()})
    parameters = [
        parameter.model_copy(update={"unused": unused.pop(name, "")})
        for name, parameter in declared.items()
        if name not in COMMON_ARGUMENTS
    ]
    return Outline(
        summary=(ast.get_docstring(tree) or "").partition("\n")[0].translate(UNSTORABLE),
        functions=list(definitions),
        parameters=parameters,
        dependencies=header.dependencies,
        settings=signature_defaults | header.settings,
        unused_settings={name: why for name, why in unused.items() if name in Settings.model_fields},
        overruled={
            name: warning
            for name in SETTINGS_WITH_SIGNATURE_DEFAULTS
            if name in declared and name not in header.settings and (warning := _overruled(declared[name]))
        },
    )


def _overruled(setting: Parameter) -> str:
    """All functions get a setting's one value, whatever default each gives it."""
    name = setting.name
    if setting.computed:
        cause = "only a plain number there becomes the setting's default"
        return f"The default {name}={setting.computed} has no effect: {cause}. Write one, or set {name}."
    for function, default in setting.defaults.items():
        if default not in (setting.default, None):
            cause = f"every function gets the run's {name}. To keep it, rename that argument"
            return f"The default {name}={default} of {function} has no effect: {cause}."
    return ""


def _trees(entry: str, read: ReadFile) -> Trees:
    sizes = []

    @cache
    def tree(path: str) -> ast.Module | None:
        if (source := read(path)) is None:
            return None
        sizes.append(len(source))
        if sum(sizes) > MAX_SEARCHED_BYTES:
            cause = f"The modules that {entry} may take its functions from are over the limit of 2 MiB."
            raise BadInput(f"{cause} Define the functions in {entry}, and import no *.", "job")
        return parse(path, source)

    return tree


def refuse_job_as_script(entry: str, tree: ast.Module) -> None:
    """Run as a script, a job would define its functions, train nothing, and finish."""
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom):
            defined |= {alias.asname or alias.name for alias in statement.names}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if set(REQUIRED) <= defined and used.isdisjoint({"make_model", "__name__", "globals"}):
        as_job = Advice(
            "Start it with `train`, or send no args over the API", "Choose “A job” and upload it again"
        )
        text = f"{entry} is a job: nothing in it calls make_model, so as a script it would train nothing."
        raise BadInput(f"{text} {as_job}.", "job", advice=as_job)


def _check_names(entry: str, tree: ast.Module, absent: list[str]) -> None:
    own = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name not in FUNCTIONS]
    for name, returns in REQUIRED.items():
        if name in absent:
            alike = (node.name for node in own if re.search("make|" + name[5:], node.name))
            hint = suggestion(name, alike, question="Should it replace")
            as_script = None
            if not hint and set(REQUIRED) <= set(absent):
                as_script = Advice(
                    "start it with `run`, or send args over the API", "choose “A script” and upload it again"
                )
                hint = f" If it is a script with its own loop, {as_script}."
            text = f"{entry} has no {name}. Add `def {name}():` that returns {returns}.{hint}"
            raise BadInput(text, "job", advice=as_script)
    # A misspelt make_optimizer would silently leave the job with SGD.
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in own:
        unused = node.name not in used and not node.name.startswith("_")
        if unused and (meant := difflib.get_close_matches(node.name.lower(), absent, 1, MISSPELT)):
            advice = f"Rename it to {meant[0]}, or to _{node.name} to leave it unused."
            raise LineError(entry, node.lineno, f"nothing would call {node.name}. {advice}", "job")


def _declared(definitions: dict[str, Definition]) -> dict[str, Parameter]:
    """Every argument but the functions' own, each with the first default that any function gives it."""
    declared: dict[str, Parameter] = {}
    defaults: dict[str, dict[str, Any]] = defaultdict(dict)
    misnamed = []
    for function, (path, module, node) in definitions.items():
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            continue
        if node.args.posonlyargs:
            raise LineError(path, node.lineno, "job functions get arguments by name. Remove the /.", "job")
        arguments = {argument.name: argument for argument in _arguments(node.args, module)}
        own = own_arguments(function, {name: argument.required for name, argument in arguments.items()})
        for name, parameter in arguments.items():
            if name.startswith("rh_") and name not in COMMON_ARGUMENTS:
                raise LineError(path, node.lineno, f"names with rh_ are reserved. Rename {name}.", "job")
            if name in own.values():
                continue
            if name not in declared or declared[name].required:
                declared[name] = parameter
            if not parameter.required:
                defaults[name][function] = parameter.written_default
        for ours, theirs in zip(FUNCTIONS[function], arguments, strict=False):
            if ours not in own and theirs not in (*own.values(), *COMMON_ARGUMENTS):
                cause = f"{function} gets its arguments by name. Make it take {ours} in place of {theirs}."
                misnamed.append((theirs, LineError(path, node.lineno, cause, "job")))
    if refusal := next((refusal for name, refusal in misnamed if declared[name].required), None):
        raise refusal
    for name, by_function in defaults.items():
        if any(default != declared[name].written_default for default in by_function.values()):
            declared[name].defaults = by_function
    return declared


def _define(name: str, path: str, trees: Trees, asked: set[tuple[str, str]]) -> Definition | None:
    """The statement that gives `name` its value, followed into the job's other modules."""
    followed = bool(asked)
    if (name, path) in asked or not (tree := trees(path)):
        return None
    asked.add((name, path))
    for node in reversed(list(_top_level(tree))):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return Definition(path, tree, node)
        if value := _assigned(node, name):
            renamed = _define(value.id, path, trees, asked) if isinstance(value, ast.Name) else None
            return renamed or Definition(path, tree, value)
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) not in (name, "*"):
                    continue
                original = name if alias.name == "*" else alias.name
                for other in module_paths(path, node.module, node.level)[-2:]:
                    if found := _define(original, other, trees, asked):
                        return found
                if alias.name != "*" and (name in REQUIRED or followed):
                    return Definition(path, tree, node)
    return None


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that an import runs."""
    for child in ast.iter_child_nodes(node):
        yield child
        script_only = isinstance(child, ast.If) and written(child.test) == "__name__ == '__main__'"
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With) and not script_only:
            yield from _top_level(child)


def _assigned(node: ast.AST, name: str) -> ast.expr | None:
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return None
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return (
        node.value if any(isinstance(target, ast.Name) and target.id == name for target in targets) else None
    )


def _arguments(arguments: ast.arguments, module: ast.Module) -> Iterator[Parameter]:
    missing: list[ast.expr | None] = [None] * (len(arguments.args) - len(arguments.defaults))
    defaults = [*missing, *arguments.defaults, *arguments.kw_defaults]
    for argument, default in zip([*arguments.args, *arguments.kwonlyargs], defaults, strict=True):
        facts: dict[str, Any] = {"required": True} if default is None else _default(default, module)
        annotated = written(argument.annotation) if argument.annotation else ""
        annotated = re.sub(r"^Optional\[(.*)\]$|^(.*) \| None$", r"\1\2", annotated.strip("'"))
        kind = annotated if annotated in SCALARS else type(facts.get("default")).__name__
        yield Parameter.model_validate(
            {"name": argument.arg, **facts} | ({"type": kind} if kind in SCALARS else {})
        )


def _default(expression: ast.expr, module: ast.Module) -> dict[str, Any]:
    source = written(expression)
    constants = [value for node in module.body if (value := _assigned(node, source))]
    try:
        return {"default": as_json(ast.literal_eval(constants[0] if len(constants) == 1 else expression))}
    except (ValueError, TypeError, OverflowError):
        return {"computed": source if len(source) <= MAX_SHOWN else f"{source[:MAX_SHOWN]}…"}
