"""Fields that take on PostgreSQL what they take on SQLite, and give it back alike.

Its usual columns do not: varchar refuses long text and sorts by the locale, and jsonb sorts a job's
parameters, respells their numbers and refuses a NUL. So both are kept as text. Integers need no field of
ours, only Django's 64-bit ones.
"""

import json
from collections.abc import Callable
from typing import Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models.fields import json as json_fields

from scheduler_app.spec.stored import from_stored, to_stored


class CharField(models.CharField):
    """Only forms check its `max_length`. It sorts as Python does."""

    def db_type(self, connection: Connection) -> str | None:
        return "text" if connection.vendor == "postgresql" else super().db_type(connection)

    def db_parameters(self, connection: Connection) -> Any:
        collation = "C" if connection.vendor == "postgresql" else None
        return {**super().db_parameters(connection), "collation": collation}


class JSONField(models.JSONField):
    """Comes back as it was written. Its lookups are by key, as in `settings__backend`, and `has_key`."""

    def db_type(self, connection: Connection) -> str:
        return "text"

    def db_check(self, connection: Connection) -> str | None:
        if connection.vendor == "postgresql":
            return f'"{self.column}" IS NULL OR "{self.column}"::json IS NOT NULL'
        return super().db_check(connection)

    def get_db_prep_value(self, value: Any, connection: Connection, prepared: bool = False) -> str:
        return json.dumps(value)

    def get_transform(self, name: str) -> Any:
        key: Callable[[Parsed], models.Transform] = super().get_transform(name)
        return lambda column: key(Parsed(column))


class Parsed(models.Transform):
    """A JSONField's column as the database's own JSON, in which `KeyTransform` can look up a key."""

    template = "%(expressions)s"
    output_field = models.JSONField()

    def as_postgresql(self, compiler: Any, connection: Connection) -> Any:
        # One row with a NUL or a lone surrogate must not fail the whole query.
        template = r"regexp_replace(%(expressions)s, '\\u(0000|d[89a-f]..)', '\\ufffd', 'g')::jsonb"
        return self.as_sql(compiler, connection, template=template)


@JSONField.register_lookup
class HasKey(json_fields.HasKey):
    def __init__(self, column: Any, key: str) -> None:
        super().__init__(Parsed(column), key)


class SettingsField(JSONField):
    """Adds the version on saving and upgrades on loading, so all other code sees today's plain settings.

    A query such as `settings__backend` runs in the database, where an old row lacks the newer settings.
    """

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return super().get_db_prep_save(to_stored(value) if isinstance(value, dict) else value, connection)

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        loaded = super().from_db_value(value, expression, connection)
        return None if loaded is None else from_stored(loaded)

    def deconstruct(self) -> Any:
        # The column is a plain JSON one, so migrations need not know of this class.
        name, _, args, options = super().deconstruct()
        return name, "scheduler_app.models.fields.JSONField", args, options
