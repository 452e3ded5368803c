"""What earlier versions stored only as words becomes codes."""

from importlib import import_module

from django.apps import apps

from scheduler_app.backends.cloud.budget import advised_total
from scheduler_app.models import JobRun, Rental
from tests.reports.stored import store_run


def test_the_migration_reads_what_the_messages_said(db):
    store_run(state="FAILED", reason="budget", message="Resume it with a total budget of $1.20 or more.")
    waiting = store_run(state="PENDING", message="Waiting for room for 2 workers; there is room for 1.")
    for reason in ("its worker trains on the CPU", "it is far slower than its like: its steps", "outbid"):
        Rental.objects.create(phase="GONE", reason=reason)

    import_module("scheduler_app.migrations.0014_reason_codes").read_stored_messages(apps, None)

    assert advised_total(JobRun.objects.all()) == "1.20"
    assert JobRun.objects.get(waits_for_room=True) == waiting
    assert [rental.reason_code for rental in Rental.objects.all()] == ["on_cpu", "slow", ""]
