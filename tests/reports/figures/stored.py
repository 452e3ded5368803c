import math

from django.db import connection, transaction

from scheduler_app.models import Metric
from scheduler_app.reports.figures.sketches import add_sketches
from tests.reports.stored import START


@transaction.atomic
def add_series(run, name, values):
    """A value for each round, a second and 100 samples apart. Plain SQL stores a million in seconds."""
    rows = (
        (run.pk, name, number, 100 * (number + 1), START + number, None if math.isnan(value) else value)
        for number, value in enumerate(values)
    )
    columns = "run_id, name, round, samples, time, value"
    with connection.cursor() as cursor:
        cursor.executemany(
            f"INSERT INTO {Metric._meta.db_table} ({columns}) VALUES (%s, %s, %s, %s, %s, %s)", rows
        )
    finite = [value for value in values if math.isfinite(value)]
    last = values[-1] if math.isfinite(values[-1]) else None
    summary = run.summaries.create(
        name=name, last=last, lowest=min(finite, default=None), highest=max(finite, default=None)
    )
    add_sketches(summary, len(values) - 1)
    summary.save()
