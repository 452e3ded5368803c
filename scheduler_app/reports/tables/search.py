"""Which runs the words of a search find."""

import json
import math
import re
from contextlib import suppress

from django.db.models import Q, QuerySet, TextField
from django.db.models.fields.json import KeyTransform
from django.db.models.functions import Cast

from scheduler_app.models import JobRun
from scheduler_app.models.fields import Parsed
from scheduler_app.models.runs import ID
from scheduler_app.spec.scripts import INAPPLICABLE
from scheduler_app.spec.settings import plain_name

MOST_WORDS = 20
ASSIGNMENT = re.compile(r"(?:--)?([^\W\d][\w-]*)=(.+?),?")  # also as copied from a command or a list
# In the stored JSON, from the start of a script's arguments to any place within one of them.
INTO_ARGUMENTS = r'"args": \[("([^"\\]|\\.)*", )*"([^"\\]|\\.)*'


def search(runs: QuerySet[JobRun], text: str) -> QuerySet[JobRun]:
    """Those that have every word, themselves or through their experiment."""
    runs = runs.alias(settings_text=Cast("settings", TextField()))
    for word in text.split()[:MOST_WORDS]:
        found = _mentions(word)
        if match := ASSIGNMENT.fullmatch(word):
            name, value = match.groups()
            runs = runs.alias(
                param=KeyTransform(name, Parsed("params")),
                setting=KeyTransform(plain_name(name), Parsed("settings")),
                script_args=KeyTransform("args", Parsed("settings")),
            )
            # A job's own parameter hides a setting of the same name.
            applies = Q(param__isnull=True)
            if plain_name(name) in INAPPLICABLE:  # a script holds their defaults, and never uses them
                applies &= Q(script_args=None) | Q(script_args__isnull=True)
            found |= _equals("param", value) | (_equals("setting", value) & applies)
            # As --name=value, --name value, or Hydra's name=value and group.name=value.
            found |= _in_arguments(f'(?<=[-+."]){_as_stored(name)}(=|", "){_as_stored(value)}"')
        else:
            found |= _in_arguments(_as_stored(word.strip("'") or word))
        runs = runs.filter(found)
    return runs


def _mentions(word: str) -> Q:
    found = (
        Q(experiment__name__icontains=word)
        | Q(experiment__project__name__icontains=word)
        | Q(experiment__job__name__icontains=word)
        | Q(params__icontains=json.dumps(word)[1:-1])
        | Q(message__icontains=word)
    )
    if match := ID.fullmatch(word):
        found |= Q(experiment=match[1], **({"number": match[2]} if match[2] else {}))
    return found


def _in_arguments(pattern: str) -> Q:
    return Q(settings_text__contains='"args": ["') & Q(settings_text__iregex=INTO_ARGUMENTS + pattern)


def _as_stored(text: str) -> str:
    return re.escape(json.dumps(text)[1:-1])


def _equals(field: str, written: str) -> Q:
    """Numbers are compared as numbers, and anything else as text in either case."""
    as_text = Q(**{f"{field}__iexact": written})
    if written.lower() in ("none", "null"):
        return as_text | Q(**{field: None})
    for read in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := read(written)):
                return as_text | Q(**{field: number})
    return as_text
