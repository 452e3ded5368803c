"""Gives every text, JSON and integer field the wide column that scheduler_app.models.fields describes.

SQLite's columns take all that already. So do those that the first release made on PostgreSQL, through a
backend of its own, and they are not rewritten. Only those that Django's backend has made are changed.
"""

from django.db import migrations, models
from django.db.migrations.operations.base import Operation

from scheduler_app.models import fields

WIDER = {
    models.CharField: fields.CharField,
    models.JSONField: fields.JSONField,
    models.IntegerField: models.BigIntegerField,
    models.PositiveIntegerField: models.PositiveBigIntegerField,
    models.PositiveSmallIntegerField: models.PositiveBigIntegerField,
}
NARROW_COLUMNS = """
    SELECT table_name, column_name, udt_name FROM information_schema.columns
    WHERE table_schema = current_schema() AND starts_with(table_name, 'scheduler_app_')
        AND udt_name IN ('varchar', 'jsonb', 'int2', 'int4')
"""
CHANGES = {
    "varchar": 'ALTER "{0}" TYPE text COLLATE "C"',
    "jsonb": 'ALTER "{0}" TYPE text, ADD CHECK ("{0}" IS NULL OR "{0}"::json IS NOT NULL)',
    "int2": 'ALTER "{0}" TYPE bigint',
    "int4": 'ALTER "{0}" TYPE bigint',
}


class WidenColumns(Operation):
    """An AlterField for each would copy SQLite's tables a hundred times, to no effect."""

    reversible = False

    def state_forwards(self, app_label, state):
        ours = {key: model for key, model in state.models.items() if key[0] == app_label}
        for model in ours.values():
            for name, field in model.fields.items():
                if wider := WIDER.get(type(field)):
                    _, _, args, kwargs = field.deconstruct()
                    model.fields[name] = wider(*args, **kwargs)
        state.reload_models(ours)

    def database_forwards(self, app_label, schema_editor, from_state, to_state):
        if schema_editor.connection.vendor == "postgresql":
            with schema_editor.connection.cursor() as cursor:
                cursor.execute(NARROW_COLUMNS)
                for table, column, kind in cursor.fetchall():
                    schema_editor.execute(f'ALTER TABLE "{table}" {CHANGES[kind].format(column)}')


class Migration(migrations.Migration):
    dependencies = [("scheduler_app", "0004_account_and_steps")]
    operations = [WidenColumns()]
