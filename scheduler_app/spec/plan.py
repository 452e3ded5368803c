"""Turns a job's outline and the settings given for it into the runs of one experiment."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from scheduler_app.errors import Advice, BadInput, suggestion
from scheduler_app.spec.commands import launched_processes, launcher_warnings, with_processes, words_of
from scheduler_app.spec.effects import warnings_for
from scheduler_app.spec.methods import AUTOMATIC, resolved
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.recipe import VARIABLE
from scheduler_app.spec.scripts import SCRIPT_DEFAULTS, filled, refuse_inapplicable, with_placeholders
from scheduler_app.spec.settings import Settings, plain_name, with_plain_names

MAX_RUNS = 10_000
MAX_SET_BYTES = 100 << 20
QUOTED = r"""(?<![\w\\])(['"])(?:\\.|(?!\1)[^\\])*+\1"""
NUMBER = r"\s*([-+]?(?:\d{0,99}\.)?\d{1,99}(?:[eE][-+]?\d{1,9})?)\s*"
RANGE = re.compile(rf"{NUMBER}\.\.{NUMBER}(?:by{NUMBER})?")
DRY_ROUNDS, DRY_STEPS = 3, 5
ON_EVERY_NODE = ("HOME", "PWD")
REPEATED = "The sweep of {} lists a value more than once, and runs it once. For repeats, sweep a seed."
SWEEPABLE = [
    name
    for name in Settings.model_fields
    if (Settings.group_of(name) in ("Training", "Method") and name != "init_from") or name == "gpu_type"
]


@dataclass(frozen=True)
class PlannedRun:
    settings: Settings  # its `params` holds only the values that were given
    params: dict[str, Any]  # every parameter of the job, and whatever was swept


@dataclass(frozen=True)
class Plan:
    settings: Settings
    runs: list[PlannedRun]
    warnings: list[str]


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later settings win over earlier ones; `params`, `sweep` and plain variables do so name by name."""
    merged: dict[str, Any] = {}
    for layer in map(with_plain_names, layers):
        if (command := layer.pop("command", None)) is not None:
            if layer.get("args") is not None:
                raise BadInput("A command has its arguments among its words. Leave out args.", "args")
            layer["args"] = words_of(command)
        for key in ("params", "sweep"):
            if not isinstance(layer.get(key) or {}, dict):
                raise BadInput(f"{key} must map names to values.", key)
        # A single value given later also replaces an earlier sweep of the same name.
        fixed = {*layer, *(layer.get("params") or {})}
        earlier = merged.get("sweep", {})
        sweep = {name: earlier[name] for name in earlier if fixed.isdisjoint([name, plain_name(name)])}
        params = merged.get("params", {}) | (layer.get("params") or {})
        if "rounds" in {*layer, *(layer.get("sweep") or {})}:  # it replaces an earlier length in steps
            merged.pop("steps", None)
        if "env" in layer:
            layer["env"] = _layered_env(merged.get("env", []), layer["env"])
        merged |= layer | {"params": params, "sweep": sweep | (layer.get("sweep") or {})}
    return merged


def _layered_env(earlier: list[str], given: Any) -> list[str]:
    """A secret is passed only if the last list names it."""
    later = Settings.parse({"env": given}).env
    replaced = {entry.partition("=")[0] for entry in later}
    return [entry for entry in earlier if "=" in entry and entry.partition("=")[0] not in replaced] + later


def make_plan(outline: Outline, given: Mapping[str, Any]) -> Plan:
    asked = layered(outline.settings, given)
    if outline.is_script:
        asked = SCRIPT_DEFAULTS | asked | {"args": asked.get("args") or []}
        outline = with_placeholders(outline, Settings.parse({"args": asked["args"]}).args or [])
    refuse_inapplicable(outline, asked)
    if asked.get("steps") or "steps" in asked["sweep"]:
        asked.setdefault("local_steps", None)
    words = filled(words_of(asked["args"]), asked["params"]) if outline.is_command else []
    launched = launched_processes(words) if words else None
    settings = Settings.parse(with_processes(asked, launched) if launched else asked)
    if settings.best and not outline.is_script and "evaluate" not in outline.functions:
        raise BadInput("best needs figures to compare. Add evaluate(model, device) to the job.", "best")
    _check_variables(outline, settings)
    sweep = {_swept_name(outline, name): _values(name, values) for name, values in settings.sweep.items()}
    _check_size(math.prod(map(len, sweep.values())))
    _check_weight(outline, settings, sweep)
    listed = sweep
    sweep = {name: _distinct(outline, name, values) for name, values in listed.items()}
    params = _read_params(outline, settings.params)
    gpus = 0 if settings.gpus is None and settings.processes > 1 else settings.gpus
    settings = settings.model_copy(update={"gpus": gpus, "sweep": sweep, "params": params})
    combinations = (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))
    runs = [_plan_run(outline, settings, swept) for swept in combinations]
    # What a sweep makes differ from run to run stays as it was asked for.
    alike = [name for name in (*AUTOMATIC, "rounds", "local_steps") if name not in sweep]
    values = {name: {getattr(run.settings, name) for run in runs} for name in alike}
    shared = resolved(settings)
    kept = {name: seen.pop() if len(seen) == 1 else getattr(settings, name) for name, seen in values.items()}
    settings = shared.model_copy(update=kept)
    warnings = warnings_for(outline, layered(given), settings, [run.settings for run in runs])
    warnings += [REPEATED.format(name) for name in sweep if len(sweep[name]) < len(listed[name])]
    return Plan(settings, runs, warnings + launcher_warnings(asked, settings, launched))


def _check_variables(outline: Outline, settings: Settings) -> None:
    """pip would leave a missing one as it is written, and fail to log in once a machine has been paid for."""
    used = [*outline.recipe.variables, *VARIABLE.findall(" ".join(outline.dependencies))]
    given = {*settings.variables, *settings.secret_names, *ON_EVERY_NODE}
    if missing := next((name for name in used if name not in given), None):
        raise BadInput(f"The dependencies use ${{{missing}}}. Add {missing} to env.", "env")


def dry_run_of(plan: Plan) -> Plan:
    """A few steps of its first run, on one worker."""
    run = plan.runs[0]
    few: dict[str, Any] = {
        "rounds": DRY_ROUNDS,
        "eval_every": DRY_ROUNDS,
        "round_seconds": None,
        "profile": False,
    }
    few["local_steps"] = min(run.settings.local_steps or DRY_STEPS, DRY_STEPS)
    few |= {"steps": None, "overlap": "off"}  # so that training and transfer can be timed apart
    if run.settings.is_script:  # no other run of a script has `steps`, at which the engine cuts it off
        few |= {"local_steps": DRY_STEPS, "steps": DRY_ROUNDS * DRY_STEPS}
    settings = run.settings.model_copy(update=few | {"nodes": 1, "min_nodes": 1})
    return Plan(settings, [PlannedRun(settings, run.params)], plan.warnings)


def _plan_run(outline: Outline, base: Settings, swept: dict[str, Any]) -> PlannedRun:
    own = {parameter.name for parameter in outline.parameters}
    params = base.params | _read_params(outline, {name: swept[name] for name in swept if name in own})
    changed = {name: value for name, value in swept.items() if name not in own}
    if automatic := next((name for name in AUTOMATIC if changed.get(name) == "auto"), None):
        raise BadInput(
            f"A sweep of {automatic} takes the values to compare. Leave out auto.", "sweep", automatic
        )
    settings = resolved(Settings.parse(dict(base) | changed | {"params": params, "sweep": {}}))

    shown = {}
    for parameter in outline.parameters:
        name = parameter.name
        if parameter.required and name not in params:
            if outline.is_script:
                advice = Advice(f"needs --param {name}=VALUE", "needs a value, here or in the sweep")
                text = f"{{{name}}} {advice}. For plain braces, write {{{{{name}}}}}."
            else:
                advice = Advice(f"Set it: --param {name}=VALUE", "Give it a value")
                text = f"The job's {name} has no default. {advice}."
            raise BadInput(text, f"params.{name}", advice=advice)
        if name in params or not parameter.computed:
            shown[name] = params.get(name, parameter.default)
        if name not in params:  # each function keeps its own default
            others = parameter.defaults.items()
            shown |= {
                f"{where}.{name}": value for where, value in others if value != parameter.written_default
            }
    return PlannedRun(settings, shown | {name: getattr(settings, name) for name in changed})


def _read_params(outline: Outline, given: Mapping[str, Any]) -> dict[str, Any]:
    known = {parameter.name: parameter for parameter in outline.parameters}
    for name in given:
        if name in known:
            continue
        if outline.is_script:
            raise BadInput(
                f"Nothing would take {name}. Put {{{name}}} among the script's arguments.", "params", name
            )
        if plain_name(name) in Settings.model_fields:
            hint = f" It is a setting: use --{plain_name(name).replace('_', '-')}."
        else:
            hint = suggestion(name, known) or f" It has: {', '.join(known) or 'none'}."
        raise BadInput(f"The job has no parameter called {name}.{hint}", "params", name)
    return {name: known[name].read(value) for name, value in given.items()}


def _swept_name(outline: Outline, name: str) -> str:
    own = [parameter.name for parameter in outline.parameters]
    if name in own:
        return name
    if plain_name(name) in SWEEPABLE:
        return plain_name(name)
    hint = "" if plain_name(name) in Settings.model_fields else suggestion(name, [*own, *SWEEPABLE])
    raise BadInput(f"{name} cannot be swept: it is no parameter or training setting.{hint}", "sweep", name)


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, dict) and list(given) in (["values"], ["value"]):  # as Weights & Biases has it
        given = given.get("values", [given.get("value")])
    if isinstance(given, dict):
        return _range(name, given.get("range", given))
    if isinstance(given, str) and (span := RANGE.fullmatch(given)):
        low, high, step = span.groups()
        if not step:
            raise BadInput(f"The range of {name} needs a step, such as {low}..{high} by 1.", "sweep", name)
        return _range(name, {"min": low, "max": high, "step": step})
    if isinstance(given, str) and re.search(r"(^|[,;\s])0,0\d+([,;\s]|$)", given):
        raise BadInput(
            f"The sweep of {name} is ambiguous. Write fractions with a point: 0.01.", "sweep", name
        )
    values = _split(given) if isinstance(given, str) else given if isinstance(given, list) else [given]
    if not values or "" in values:
        raise BadInput(f"The sweep of {name} has an empty value. Write it as {name}=a,b,c.", "sweep", name)
    return values


def _distinct(outline: Outline, name: str, values: list[Any]) -> list[Any]:
    """Values are compared as a run would read them, so 0.01 and 1e-2 are one."""
    parameter = next((parameter for parameter in outline.parameters if parameter.name == name), None)
    first: dict[str, Any] = {}
    for value in values:
        read = (
            parameter.read(value) if parameter else getattr(Settings.parse({name: value}, partial=True), name)
        )
        first.setdefault(json.dumps(read, sort_keys=True), value)
    return list(first.values())


def _split(text: str) -> list[str]:
    """Splits at the commas that no bracket or quote encloses."""
    values = []
    depth = 0
    start = 0
    for found in re.finditer(rf"{QUOTED}|[()\[\]{{}},]", text):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if found[0] == "," and depth == 0:
            values.append(text[start : found.start()])
            start = found.end()
    return [value.strip() for value in (*values, text[start:])]


def _range(name: str, given: Any) -> list[Any]:
    try:
        # Decimal keeps 0.1 + 0.2 from missing a max of 0.3.
        low, high, step = (Decimal(str(given[key])) for key in ("min", "max", "step"))
        valid = len(given) == 3 and step > 0 and low <= high and all(map(math.isfinite, (low, high, step)))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        valid = False
    if not valid:
        advice = "Or list its values: a sweep tries them all, and draws none at random."
        raise BadInput(
            f"The range of {name} needs a min, a max no lower, and a step above 0. {advice}", "sweep", name
        )
    count = int((high - low) / step) + 1 if high - low < step * MAX_RUNS else MAX_RUNS + 1
    _check_size(count)
    number = int if low == int(low) and step == int(step) else float
    return [number(low + index * step) for index in range(count)]


def _check_weight(outline: Outline, settings: Settings, sweep: dict[str, list[Any]]) -> None:
    """Every run stores its own copy of the values."""
    longest = [max(map(str, values), key=len) for values in sweep.values()]
    defaults = {parameter.name: parameter.default for parameter in outline.parameters}
    bytes_per_run = len(str([settings.model_dump(exclude={"sweep"}), defaults, longest]))
    if bytes_per_run * math.prod(map(len, sweep.values())) > MAX_SET_BYTES:
        advice = "Put long values in the job's files."
        raise BadInput(f"The runs' settings together are over the limit of 100 MiB. {advice}", "sweep")


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise BadInput(
            f"The sweep is over the limit of {MAX_RUNS:,} runs in a set. Try fewer values.", "sweep"
        )
