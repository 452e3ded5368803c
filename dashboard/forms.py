"""The submit form, made from `Settings` and a job's own parameters.

Every field is plain text that those two judge, so the form accepts and refuses what the command line does.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from django import forms
from pydantic import ValidationError

from scheduler_app.errors import BadInput
from scheduler_app.reports.text.page_wording import for_page
from scheduler_app.spec.commands import words_of
from scheduler_app.spec.data import as_data_entries
from scheduler_app.spec.methods import as_asked
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.parameters import Parameter
from scheduler_app.spec.plan import SWEEPABLE, layered
from scheduler_app.spec.scripts import SCRIPT_DEFAULTS, settings_for, with_placeholders
from scheduler_app.spec.settings import Settings, plain_name

ARGUMENTS, PARAMETERS, SWEEP, DETAILS = "Arguments", "Job parameters", "Sweep", "Name and variables"
COMMAND = "Command"
ALWAYS_OPEN = (COMMAND, ARGUMENTS, PARAMETERS, "Training", "Machines", SWEEP)
HELP = {
    "args": "As you would type them in a shell. A {NAME} is filled from the sweep, or gets its own field.",
    "command": "Such as torchrun train.py --lr {lr}. No shell reads it. A {NAME} is filled from the sweep, "
    "or gets its own field.",
    "sweep": "One name on each line, with a list (lr = 0.1, 0.01) or a range (seed = 1..5 by 1). "
    "Every combination becomes a run.",
    "init_from": "Starting weights: the id of a run, such as 7.2",
    "data": "Uploads, one on each line, as NAME=upload:DIGEST. The train and run commands make them.",
    "include": "Hidden files that go along, one on each line. Replace the file after you change this.",
    "env": "One on each line. NAME=VALUE is stored and shown. A NAME alone passes a secret of the server's.",
}


@dataclass(frozen=True)
class Group:
    title: str
    fields: list[forms.BoundField]
    open: bool


class SubmitForm(forms.Form):
    def __init__(
        self,
        outline: Outline,
        backends: Sequence[str],
        earlier: Mapping[str, Any] | None,
        data: Any = None,
        *,
        kept: Mapping[str, str] | None = None,
    ) -> None:
        """`earlier` holds the settings of a run to start from, instead of the job's defaults.

        `kept` holds the `changes` of a form for other code, and takes the place of `earlier` in the fields.
        """
        self.is_script = outline.is_script
        self.words_field = "command" if outline.is_command else "args"
        self.words_group = {"command": COMMAND, "script": ARGUMENTS, "job": PARAMETERS}[outline.kind]
        self.names = [name for name in settings_for(script=self.is_script) if name not in ("params", "args")]
        self.packed_with = outline.include
        self.own_sweep = layered(outline.settings)["sweep"]
        defaults = {name: field.default for name, field in Settings.model_fields.items()}
        defaults |= SCRIPT_DEFAULTS if self.is_script else {}
        defaults |= layered(outline.settings)
        start = defaults | as_asked(dict(earlier)) if earlier else defaults
        if self.is_script:  # its parameters follow the arguments that the form now has
            args = start["args"] if kept is None else kept.get(self.words_field, defaults["args"])
            outline = with_placeholders(outline, _words((data or {}).get(self.words_field, args)))
        self.parameters = {f"params.{parameter.name}": parameter for parameter in outline.parameters}
        self.own_variables = Settings.parse({"env": defaults["env"]}).variables
        self.earlier_sweep = start["sweep"]
        self.defaults = self._texts(defaults)
        initial = self._texts(start)
        if kept is not None:
            initial = {name: kept.get(name, default) for name, default in self.defaults.items()}
        self.backend_notice = ""
        if initial["backend"] not in backends:
            if earlier or "backend" in layered(outline.settings):
                self.backend_notice = (
                    f"You may not use the backend {initial['backend']}, so it was changed to {backends[0]}. "
                    "Ask staff for that permission."
                )
            initial["backend"] = backends[0]
        sent = None if data is None else initial | {name: data[name] for name in initial if name in data}
        super().__init__(sent, initial=initial)

        own = {
            name: _parameter_field(parameter, initial[name]) for name, parameter in self.parameters.items()
        }
        words = {self.words_field: _words_field(self.words_field)} if self.is_script else {}
        self.fields = words | own | {name: _setting_field(name, backends) for name in self.names}

    @property
    def groups(self) -> list[Group]:
        grouped: dict[str, list[forms.BoundField]] = {title: [] for title in ALWAYS_OPEN}
        for field in self:
            grouped.setdefault(_group_of(field.name, self.words_group), []).append(field)
        grouped[DETAILS] = grouped.pop(DETAILS)
        return [
            Group(title, fields, title in ALWAYS_OPEN or any(map(self._needs_a_look, fields)))
            for title, fields in grouped.items()
            if fields
        ]

    @property
    def sweepable(self) -> list[str]:
        own = [parameter.name for parameter in self.parameters.values()]
        return own + [name for name in SWEEPABLE if name in self.names]

    def given(self) -> dict[str, Any]:
        """Only what differs from the job's defaults: one that the job computes must stay its own."""
        sweep = self.cleaned_data.get("sweep", {})
        # The job's own sweep of a name gives way only to a value for that name.
        fixed = {plain_name(name) for name in self.own_sweep} - {plain_name(name) for name in sweep}
        given: dict[str, Any] = {"params": {}, "sweep": sweep}
        for name, text in self.cleaned_data.items():
            parameter = self.parameters.get(name)
            text = text if name == "sweep" else text.replace("\r\n", "\n")
            unchanged = text == self.defaults[name] and plain_name(name.removeprefix("params.")) not in fixed
            if name == "sweep" or unchanged:
                continue
            if parameter:
                given["params"] |= {parameter.name: text} if text or parameter.type == "str" else {}
            elif name in ("data", "include"):
                given[name] = [line for line in map(str.strip, text.splitlines()) if line]
            elif name == "env":
                given[name] = _env_entries(text)
            elif name == "command":
                given[name] = text
            elif text or Settings.model_fields[name].default is None:
                given[name] = text or None
        return given

    def changes(self) -> dict[str, str]:
        """The fields' texts that differ from the job's defaults, whether they are valid or not."""
        texts = {field.name: field.value().replace("\r\n", "\n") for field in self}
        return {name: text for name, text in texts.items() if text != self.defaults[name]}

    def refuse(self, error: BadInput) -> None:
        self.add_error(error.field if error.field in self.fields else None, for_page(error))

    def clean_sweep(self) -> dict[str, Any]:
        unchanged = {_sweep_line(name, values): (name, values) for name, values in self.earlier_sweep.items()}
        lines = filter(None, map(str.strip, self.cleaned_data["sweep"].splitlines()))
        entries = [unchanged.get(line) or _read_sweep_line(line) for line in lines]
        if len(dict(entries)) < len(entries):
            raise forms.ValidationError("A name is swept on two lines. Put its values on one.")
        return dict(entries)

    def clean_include(self) -> str:
        """The files were chosen at the upload, so a new pattern would bring nothing."""
        text: str = self.cleaned_data["include"]
        for pattern in filter(None, map(str.strip, text.splitlines())):
            if pattern.replace("\\", "/") not in self.packed_with:
                raise forms.ValidationError(f"The job was uploaded without {pattern}. Replace the file now.")
        return text

    def clean_env(self) -> str:
        text: str = self.cleaned_data["env"]
        kept = {entry.partition("=")[0].strip() for entry in _env_entries(text)}
        if removed := next((name for name in self.own_variables if name not in kept), None):
            raise forms.ValidationError(f"The job's header sets {removed}. Keep its line, with any value.")
        return text

    def clean(self) -> None:
        """Finds the faults of all single fields at once; submitting finds those between them."""
        given = self.given()
        params = given.pop("params")
        if self.words_field == "command":
            given.pop("command", None)
            self._check(words_of, self.cleaned_data.get("command"))
        try:
            Settings.model_validate(given)
        except ValidationError as error:
            for name in {str(fault["loc"][0]) for fault in error.errors()}:
                self._check(Settings.parse, {name: given[name]})
        except BadInput:
            pass  # between fields, and perhaps mended by the job's own settings
        for name, text in params.items():
            self._check(self.parameters[f"params.{name}"].read, text)

    def _check(self, read: Any, value: Any) -> None:
        try:
            read(value)
        except BadInput as error:
            self.refuse(error)

    def _needs_a_look(self, field: forms.BoundField) -> bool:
        return bool(field.errors) or field.value() != self.defaults[field.name]

    def _texts(self, settings: Mapping[str, Any]) -> dict[str, str]:
        texts = {name: _text(settings[name]) for name in self.names}
        if self.is_script:
            texts[self.words_field] = shlex.join(_words(settings["args"]))
        texts["sweep"] = "\n".join(_sweep_line(name, values) for name, values in settings["sweep"].items())
        texts["data"] = "\n".join(as_data_entries(settings["data"]))
        texts["include"] = "\n".join(_patterns(settings["include"]))
        texts["env"] = "\n".join(settings["env"])
        for name, parameter in self.parameters.items():
            value = settings["params"].get(parameter.name, None if parameter.defaults else parameter.default)
            texts[name] = repr(value) if parameter.type == "literal" and value is not None else _text(value)
        return texts


def _patterns(include: Any) -> list[str]:
    return Settings.parse({"include": include}).include


def _words(args: Any) -> list[str]:
    try:
        return Settings.parse({"args": args}).args or []
    except BadInput:  # cleaning reports it, and the values that were typed must stay until then
        return [args] if isinstance(args, str) else []


def _group_of(name: str, words_group: str) -> str:
    if name in ("args", "command") or name.startswith("params."):
        return words_group
    if name in ("sweep", "concurrency"):
        return SWEEP
    return DETAILS if Settings.group_of(name) == "Job" else Settings.group_of(name)


def _words_field(name: str) -> forms.Field:
    widget = forms.Textarea({"rows": 2, "spellcheck": "false"})
    return forms.CharField(required=False, label=name, help_text=HELP[name], widget=widget)


def _setting_field(name: str, backends: Sequence[str]) -> forms.Field:
    described = Settings.model_fields[name]
    choices = get_args(described.annotation) if get_origin(described.annotation) is Literal else ()
    choices = ("false", "true") if described.annotation is bool else choices
    widget: forms.Widget = forms.TextInput({"spellcheck": "false"})
    if name == "sweep":
        widget = forms.Textarea({"rows": 3, "spellcheck": "false", "placeholder": "lr = 0.1, 0.03, 0.01"})
    elif name == "env":
        widget = forms.Textarea({"rows": 3, "spellcheck": "false", "placeholder": "NCCL_DEBUG=INFO"})
    elif name in ("data", "include"):
        widget = forms.Textarea({"rows": 2, "spellcheck": "false"})
    elif choices:
        widget = _select(backends if name == "backend" else choices)
    help_text = HELP.get(name, described.description or "")
    return forms.CharField(required=False, label=name.replace("_", "-"), help_text=help_text, widget=widget)


def _parameter_field(parameter: Parameter, text: str) -> forms.Field:
    starts_empty = parameter.default is None or bool(parameter.defaults)
    attributes = {"spellcheck": "false"}
    if starts_empty and not (parameter.required or parameter.defaults):
        attributes["placeholder"] = parameter.computed or "None"
    widget: forms.Widget = forms.TextInput(attributes)
    if parameter.type == "bool":
        widget = _select(["", "false", "true"] if starts_empty else ["false", "true"])
    elif "\n" in text:
        widget = forms.Textarea({"rows": 3})
    kinds = {"int": "A whole number", "float": "A number", "str": "Text", "literal": "Any Python literal"}
    help_text = kinds.get(parameter.type, "True or false") + ", required" * parameter.required
    if parameter.type == "argument":
        help_text = f"Takes the place of {{{parameter.name}}}. Leave it empty if it is swept"
    if parameter.defaults:
        defaults = (f"{default!r:.40} in {function}" for function, default in parameter.defaults.items())
        help_text += f". Left empty, it is {' and '.join(defaults)}"
    return forms.CharField(
        required=False,
        strip=parameter.type != "str",
        label=parameter.name,
        help_text=help_text,
        widget=widget,
    )


def _select(choices: Sequence[str]) -> forms.Select:
    return forms.Select(choices=[(choice, choice) for choice in choices])


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _env_entries(text: str) -> list[str]:
    """Names of secrets may share a line. A value may hold commas and spaces, so it has one to itself."""
    entries: list[str] = []
    for line in map(str.strip, text.splitlines()):
        entries += [line] if "=" in line else re.findall(r"[^\s,]+", line)
    return entries


def _sweep_line(name: str, values: Any) -> str:
    if isinstance(values, dict) and isinstance(span := values.get("range", values), dict):
        return f"{name} = {span.get('min')}..{span.get('max')} by {span.get('step')}"
    return f"{name} = {_text(values)}".strip()


def _read_sweep_line(line: str) -> tuple[str, str]:
    name, equals, values = (part.strip() for part in line.partition("="))
    if not (name and equals):
        raise forms.ValidationError(f"Cannot read “{line:.60}”. Write lr = 0.1, 0.01 or seed = 1..5 by 1.")
    return name, values
