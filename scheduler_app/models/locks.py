"""How transactions keep out of each other's way.

On SQLite they take turns, and nothing here has any effect. On PostgreSQL they run side by side, each
statement sees what others have committed by then, and only a lock keeps what was read true. So a
transaction locks what it decides on, reads it after that, and then writes.

Locks are taken in this order, so that two transactions never each wait for the other:

    1. the key "store"    jobs, and the files that jobs and experiments name
    2. runs               with their events, metrics, workers, output and seats
    3. experiments        with their state, settings, concurrency, budget and endings
    4. schedules
    5. rentals
    6. the key "inventory"
    7. nodes              with the room on them
    8. the key "history"  batches, cases, series and results
    9. coordinators       last, so that renewing a lease never waits for long

- An UPDATE or DELETE takes locks too. Several rows of one kind are taken at once, by `lock` or `update_all`.
- To delete a row is to change the rows that point to it, so those that come earlier are locked first.
  Whoever points a row at one that may be deleted meanwhile locks that one.
- A key stands in where the rows to lock may not exist yet. One that is not listed is held alone.
- Ids may commit out of order. They serve as a cursor only where one lock covers all the writers, as a
  run's does for its output and "history" does for results.
- Should a deadlock come all the same, PostgreSQL ends one side. The runner treats it as a lost connection.
"""

from typing import Any, TypeVar

from django.db import connection, transaction
from django.db.models import Model, QuerySet

Row = TypeVar("Row", bound=Model)


def lock(rows: QuerySet[Row]) -> list[Row]:
    """Waits for the rows, holds them until the commit, and returns them as they are now.

    After a wait PostgreSQL checks the conditions on a row's own columns again, but not those on other
    tables. Others may go on pointing new rows at these, so checking a foreign key never waits for this.
    """
    return list(_locking(rows))


def update_all(rows: QuerySet[Any], **values: Any) -> int:
    """`rows.update`, which by itself would lock them in any order."""
    with transaction.atomic(savepoint=False):
        return rows.filter(pk__in=list(_locking(rows).values_list("pk", flat=True))).update(**values)


def lock_key(key: str) -> None:
    """Transactions with the same key take turns."""
    assert connection.in_atomic_block
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"roundhouse {key}"])


def _locking(rows: QuerySet[Row]) -> QuerySet[Row]:
    # Runs go by their experiment, so that whoever ends several comes to their experiments in order too.
    order = ("experiment_id", "number") if rows.model._meta.model_name == "jobrun" else ("pk",)
    return rows.order_by(*order).select_for_update(of=["self"], no_key=True)
