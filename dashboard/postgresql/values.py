"""Takes every value that SQLite takes, and gives it back alike.

JSON is kept as text: jsonb would sort a job's parameters, respell their numbers and refuse a NUL.
"""

import json
from typing import Any

from django.db.backends.postgresql.operations import DatabaseOperations
from django.db.models.fields.json import KeyTransform
from psycopg.abc import Buffer
from psycopg.types.string import StrDumperUnknown

INTEGERS = [f"{sign}{size}IntegerField" for sign in ("", "Positive") for size in ("Small", "", "Big")]
COLUMN_TYPES = {"JSONField": "text", "CharField": "text"} | dict.fromkeys(INTEGERS, "bigint")
COLLATIONS = {"CharField": 'COLLATE "C"'}  # sorts as Python does, whatever the database's locale
CHECKS = {"JSONField": '"%(column)s" IS NULL OR "%(column)s"::json IS NOT NULL'}


class Operations(DatabaseOperations):
    def integer_field_range(self, internal_type: str) -> tuple[int, int]:
        return 0 if internal_type.startswith("Positive") else -(2**63), 2**63 - 1

    def adapt_integerfield_value(self, value: Any, internal_type: str) -> Any:
        return value

    def adapt_json_value(self, value: Any, encoder: type[json.JSONEncoder] | None) -> str:
        return json.dumps(value, cls=encoder)


class TextDumper(StrDumperUnknown):
    """PostgreSQL's text cannot hold a NUL."""

    def dump(self, text: str) -> Buffer | None:
        return super().dump(text.replace("\0", "\ufffd"))


def _parsed(key: Any, compiler: Any, connection: Any, plain: Any = KeyTransform.preprocess_lhs) -> Any:
    """For a lookup such as `settings__backend`. One row with a NUL or a lone surrogate must not fail it."""
    column, *rest = plain(key, compiler, connection)
    if connection.vendor == "postgresql":
        column = rf"regexp_replace({column}, '\\u(0000|d[89a-f]..)', '\\ufffd', 'g')::jsonb"
    return column, *rest


KeyTransform.preprocess_lhs = _parsed  # type: ignore[method-assign, assignment]
