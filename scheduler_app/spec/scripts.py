"""What sets a script apart from a job: its arguments, its dependencies, and the settings that it lacks."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scheduler_app.errors import BadInput
from scheduler_app.spec.effects import chosen
from scheduler_app.spec.header import read_header
from scheduler_app.spec.outline import UNSTORABLE, Outline, refuse_job_as_script
from scheduler_app.spec.parameters import Parameter
from scheduler_app.spec.settings import Settings, plain_name
from scheduler_app.spec.source import parse, read_source, text_of

# ${NAME} is Hydra's, and {{NAME}} stands for the text {NAME}.
PLACEHOLDER = re.compile(r"(?<!\$)\{(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)\}")
SCRIPTS_ONLY = ("args", "resumes")
SCRIPT_DEFAULTS = {"nodes": 1, "local_steps": None}
_OWN_LOOP = "it has its own loop. Pass its own flag after --"
INAPPLICABLE = (
    dict.fromkeys(("rounds", "steps", "patience", "outer_fall"), "its end is the run's end")
    | dict.fromkeys(("lr", "batch_size", "accumulate", "precision", "loader_workers", "compile"), _OWN_LOOP)
    | dict.fromkeys(("find_max_batch", "profile"), "it has its own loop")
    | {"eval_every": "it evaluates by itself. Report with run.log(eval=True, ...)"}
    | {"round_seconds": "its workers keep in step. Use local-steps"}
)


def settings_for(*, script: bool) -> list[str]:
    return [name for name in Settings.model_fields if name not in (INAPPLICABLE if script else SCRIPTS_ONLY)]


def refuse_inapplicable(outline: Outline, asked: Mapping[str, Any]) -> None:
    if not outline.is_script:
        if asked.get("args") is not None:
            raise BadInput("Only a script takes args. Give a job's values with param.", "args")
        if Settings.parse({"resumes": asked.get("resumes", False)}).resumes:
            text = "Only a script or a command takes resumes. A job always goes on from its checkpoint."
            raise BadInput(text, "resumes")
        return
    swept = set(asked["sweep"]) - {parameter.name for parameter in outline.parameters}
    for name in (*chosen(asked), *map(plain_name, sorted(swept))):
        if name in INAPPLICABLE:
            example = f", as in -- --{name.replace('_', '-')} {{{name}}}" * (INAPPLICABLE[name] == _OWN_LOOP)
            example = example if name in map(plain_name, swept) else ""
            text = f"{name.replace('_', '-')} cannot apply to a script: {INAPPLICABLE[name]}{example}."
            raise BadInput(text, name if name in asked else "sweep", name)
    for name in sorted(swept):
        if plain_name(name) not in Settings.model_fields:
            text = f"Nothing would take {name}. Put {{{name}}} among the script's arguments."
            raise BadInput(text, "sweep", name)


def with_placeholders(outline: Outline, args: list[str]) -> Outline:
    """A script's parameters are the names in its arguments."""
    names = dict.fromkeys(name for arg in args for name in PLACEHOLDER.findall(arg) if name.isidentifier())
    parameters = [Parameter(name=name, type="argument", required=True) for name in names]
    return outline.model_copy(update={"parameters": parameters})


def filled(args: list[str], params: Mapping[str, Any]) -> list[str]:
    return [PLACEHOLDER.sub(lambda found: str(params.get(found[1], found[1])), arg) for arg in args]


def dependencies_in_header(folder: Path, entry: str) -> list[str] | None:
    header = read_header(entry, text_of(entry, _source_of(folder, entry)))
    return header.dependencies if header.has_dependencies else None


def _source_of(folder: Path, entry: str) -> bytes:
    if (source := read_source(folder / entry)) is None:
        raise BadInput(f"{entry} is over the limit of 1 MiB for a script. Move data out.", "job")
    return source


def outline_of_script(folder: Path, entry: str, listed: Sequence[str] = ()) -> Outline:
    """`listed` are the dependencies, unless the header has them."""
    source = _source_of(folder, entry)
    tree = parse(entry, source)
    refuse_job_as_script(entry, tree)
    header = read_header(entry, text_of(entry, source))
    return Outline(
        is_script=True,
        summary=(ast.get_docstring(tree) or "").partition("\n")[0].translate(UNSTORABLE),
        dependencies=header.dependencies if header.has_dependencies else list(listed),
        settings=header.settings,
    )
