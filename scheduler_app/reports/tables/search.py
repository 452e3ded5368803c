"""Which runs the words of a search find."""

import json
import math
import re
from contextlib import suppress

from django.db.models import Q, QuerySet
from django.db.models.fields.json import KeyTransform

from scheduler_app.models import JobRun
from scheduler_app.models.fields import Parsed
from scheduler_app.models.runs import ID
from scheduler_app.spec.scripts import INAPPLICABLE
from scheduler_app.spec.settings import plain_name

MOST_WORDS = 20
ASSIGNMENT = re.compile(r"(?:--)?([^\W\d][\w-]*)=(.+?),?")  # also as copied from a command or a list


def search(runs: QuerySet[JobRun], text: str) -> QuerySet[JobRun]:
    """Those that have every word, themselves or through their experiment."""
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
