"""An experiment in a YAML file: `job:`, `script:` or `command:`, any settings, `params:` and `sweep:`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scheduler_app.errors import BadInput, LineError
from scheduler_app.spec.bundle import own_or_example
from scheduler_app.spec.commands import words_of
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.parameters import DECIMAL_COMMA
from scheduler_app.spec.settings import Settings, plain_name
from scheduler_app.spec.yaml_tree import Item, read_tree

RUN_ID = re.compile(r"\d+(\.\d+)?")
LEADING_ZERO = re.compile(r"0\d+")
KINDS = ("command", "script", "job")
WANDB_KEYS = ("program", "method", "metric", "parameters", "early_terminate", "run_cap")
OUR_FORM = """
    job: train.py
    best: val_loss:min
    params:
      dropout: 0.1
    sweep:
      lr: [0.001, 0.0001]"""


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


class ExperimentFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries = self._named(read_tree(path), "the file", plain_name)
        # The keys are those that a BadInput gives as its field.
        self.lines = {name: item.line for name, item in self.entries.items()}
        if key := next((key for key in self.entries if key in WANDB_KEYS), None):
            cause = (
                f"{key} is a key of a Weights & Biases sweep. Ours tries every combination, and is written:"
            )
            raise self._refusal(self.entries[key], cause + OUR_FORM)
        kinds = [kind for kind in KINDS if kind in self.entries]
        if not kinds:
            lines = "`job: my_job.py`, `script: train.py` or `command: python -m pkg.train`"
            raise BadInput(f"{path} names no job. Add a line such as {lines}.")
        self.kind, *others = kinds
        if others:
            cause = f"an experiment has a {others[0]} or a {self.kind}. Remove one."
            raise self._refusal(self.entries[others[0]], cause)
        self.lines["job"] = self.lines[self.kind]

    def args(self) -> list[str] | None:
        """Those of its script, all the words of its command, or None if it has a job."""
        if self.kind == "command":
            return words_of(self._setting("command", self.entries["command"]))
        given = self._setting("args", self.entries["args"]) if "args" in self.entries else []
        return Settings.parse({"args": given}).args if self.kind == "script" else None

    def listed(self, name: str) -> Any:
        """A setting that is needed before the job is packed."""
        return self._setting(name, self.entries[name]) if name in self.entries else []

    def job(self, examples: Mapping[str, Path]) -> Path:
        """Finds the job beside this file, or else among the examples."""
        item = self.entries[self.kind]
        if not isinstance(item.value, str):
            raise self._refusal(
                item, f"{self.kind} takes the path of a {self.kind}, such as my_{self.kind}.py."
            )
        return own_or_example(self._beside(item.value), item.value, examples)

    def settings(self, outline: Outline) -> dict[str, Any]:
        """Gives text, as flags do, which each setting or parameter then reads by its own type."""
        types = {parameter.name: parameter.type for parameter in outline.parameters}
        by_plain_name = {plain_name(name): name for name in types}

        def spelled(name: str) -> str:
            return name if name in types else by_plain_name.get(plain_name(name), plain_name(name))

        given: dict[str, Any] = {}
        for key, item in self.entries.items():
            if key in ("params", "sweep"):
                named = self._named(item, key, spelled)
                self.lines |= {f"{key}.{name}": entry.line for name, entry in named.items()}
                read = self._fixed if key == "params" else self._swept
                given[key] = {name: read(entry, types.get(name)) for name, entry in named.items()}
            elif key not in ("job", "script"):
                given[key] = self._setting(key, item)
        return given

    @contextmanager
    def naming_lines(self, except_for: Mapping[str, Any]) -> Iterator[None]:
        """Adds the file and line to a refusal of anything in this file that the flags did not replace."""
        try:
            yield
        except LineError:
            raise
        except BadInput as error:
            if line := self._line_of(error, except_for):
                raise LineError(self.path, line, str(error), error.field, advice=error.advice) from None
            raise

    def _line_of(self, error: BadInput, flags: Mapping[str, Any]) -> int | None:
        field = error.field or ""
        section, _, name = field.partition(".")
        name = error.entry or name or field
        if name in flags or any(name in flags.get(group, {}) for group in ("params", "sweep")):
            return None
        places = [f"params.{name}"] if field == "params" else [f"sweep.{name}", f"{section}.{name}", field]
        return next((self.lines[place] for place in places if place in self.lines), None)

    def _named(self, item: Item, what: str, spelled: Callable[[str], str]) -> dict[str, Item]:
        if item.value is None:
            return {}
        if not isinstance(item.value, dict):
            raise self._refusal(
                item, f"{what} must hold lines such as `name: value`, with a space after the colon."
            )
        named: dict[str, Item] = {}
        for key, entry in item.value.items():
            name = spelled(key.strip())
            if name in named:
                raise self._refusal(entry, f"{key} is also on line {named[name].line}. Remove one.")
            named[name] = entry
        return named

    def _setting(self, name: str, item: Item) -> Any:
        field = Settings.model_fields.get(name)
        if name in ("env", "data", "include"):
            return item.data(as_text=True) or []
        if name in ("args", "command"):
            words = item.data(as_text=True) or []
            if isinstance(words, dict) or not all(isinstance(word, str) for word in words):
                advice = 'Put braces in quotes: [--lr, "{lr}"].'
                raise self._refusal(item, f"{name} takes a list of words. {advice}")
            return words
        several = name in ("gpu_type", "country")
        if field and several and not isinstance(item.value, dict):
            items = item.value if isinstance(item.value, list) else [item] if item.value else []
            return [self._value(element, "str") for element in items] or field.default
        if field and isinstance(item.value, list):
            raise self._refusal(item, f"{name} takes one value. To try several, put it under `sweep:`.")
        if name == "init_from" and isinstance(item.value, str) and not RUN_ID.fullmatch(item.value):
            return str(self._beside(item.value))
        return self._value(item, "str" if name in ("name", "project") else None)

    def _fixed(self, item: Item, type: str | None) -> Any:
        if type != "literal" and isinstance(item.value, dict) and list(item.value) in (["values"], ["value"]):
            cause = "params takes one plain value for each name, and sweep takes several:"
            raise self._refusal(item, cause + OUR_FORM)
        return self._value(item, type)

    def _swept(self, item: Item, type: str | None) -> Any:
        if isinstance(item.value, dict):
            bounds = self._named(item, "a range", plain_name)
            if list(bounds) == ["values"]:
                return self._swept(bounds["values"], type)
            if list(bounds) == ["value"]:
                return [self._value(bounds["value"], type)]
            bounds = (
                self._named(bounds["range"], "a range", plain_name) if list(bounds) == ["range"] else bounds
            )
            return {"range": {name: self._value(bound, None) for name, bound in bounds.items()}}
        if not isinstance(item.value, list):
            return self._value(item, type) if item.value and not item.quoted else [self._value(item, type)]
        for element in item.value:
            if (
                type != "str"
                and isinstance(element.value, str)
                and not element.quoted
                and LEADING_ZERO.fullmatch(element.value)
            ):
                raise self._refusal(
                    element, f"{element.value} is ambiguous. Write fractions with a point: 0.01."
                )
        return [self._value(element, type) for element in item.value]

    def _value(self, item: Item, type: str | None) -> Any:
        if not isinstance(item.value, str):
            return item.data()
        if item.quoted:
            return repr(item.value) if type == "literal" else item.value
        if type != "str" and DECIMAL_COMMA.fullmatch(item.value):
            fraction = item.value.replace(",", ".")
            raise self._refusal(
                item,
                f"{item.value} is ambiguous. Write {fraction}, a whole number with no comma, or a [list].",
            )
        return item.value

    def _beside(self, name: str) -> Path:
        path = self.path.parent / os.path.expanduser(name.strip())  # noqa: PTH111 (never raises)
        return path if os.path.lexists(path) else Path(str(path).replace("\\", "/"))

    def _refusal(self, item: Item, cause: str) -> LineError:
        return LineError(self.path, item.line, cause)
