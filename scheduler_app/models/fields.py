from typing import Any

from django.db import models
from django.db.models.fields.json import KeyTransform

from scheduler_app.spec.stored import from_stored, to_stored


class SettingsField(models.JSONField):
    """Adds the version on saving and upgrades on loading, so all other code sees today's plain settings.

    A query such as `settings__backend` runs in the database, where an old row lacks the newer settings.
    """

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return super().get_db_prep_save(to_stored(value) if isinstance(value, dict) else value, connection)

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        loaded = super().from_db_value(value, expression, connection)
        is_one_setting = isinstance(expression, KeyTransform)
        return loaded if is_one_setting or loaded is None else from_stored(loaded)

    def deconstruct(self) -> Any:
        # The column is a plain JSON one, so migrations need not know of this class.
        name, _, args, options = super().deconstruct()
        return name, "django.db.models.JSONField", args, options
