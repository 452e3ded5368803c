"""What one writer at a time makes safe on SQLite is as safe here."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from dashboard.accounts.links import first_staff_user
from scheduler_app import actions, notify
from scheduler_app.models import Coordinator, JobRun, Node, Seat
from scheduler_app.runner.claims import claim_next
from tests.dashboard.people import queue
from tests.reports.stored import store_run
from tests.runner.test_queue import add_node
from tests.support import PATIENCE, until

pytestmark = pytest.mark.usefixtures("transactional_db")
RIVALS = 6


def dawdle(execute, *arguments):
    """Leaves room for a rival between any read and the write that follows from it."""
    time.sleep(0.002)
    return execute(*arguments)


def race(work):
    start = threading.Barrier(RIVALS)

    def rival(_):
        try:
            connection.ensure_connection()
            start.wait(PATIENCE)
            with connection.execute_wrapper(dawdle):
                return work()
        finally:
            connection.close()

    with ThreadPoolExecutor(RIVALS) as pool:
        return list(pool.map(rival, range(RIVALS)))


def claim_all():
    coordinator = Coordinator.for_this_process(takes_queue=True)
    return [lease.run_id for lease in iter(lambda: claim_next(coordinator), None)]


def test_rival_schedulers_share_out_runs_and_gpus_and_keep_to_concurrency(write_job):
    add_node("a", slots=8, gpus=5)
    given = {"backend": "inventory", "nodes": 1, "gpus": 1}
    sweep = queue(write_job(), **given, sweep={"seed": [1, 2, 3, 4]}, concurrency=2)
    for _ in range(5):
        queue(write_job(), **given)

    claimed = [run for own in race(claim_all) for run in own]

    assert len(claimed) == len(set(claimed)) == 5
    assert sweep.runs.filter(pk__in=claimed).count() == 2
    assert sorted(gpu for seat in Seat.objects.all() for gpu in seat.gpus) == [f"a-{n}" for n in range(5)]
    assert sorted(Seat.objects.values_list("slot", flat=True)) == list(range(5))


def test_a_read_stays_true_until_the_commit_without_a_lock_on_its_row():
    label = store_run().label

    @transaction.atomic
    def note():
        JobRun.find(label).append_event("note", text="")

    race(lambda: (note(), first_staff_user(), note()))

    assert [event.seq for event in JobRun.find(label).events.all()] == list(range(1, 2 * RIVALS + 1))
    assert User.objects.count() == 1


def test_a_lone_write_waits_its_turn_and_a_read_does_not(postgres):
    node = add_node("a", slots=1)

    def apart(work):
        return pool.submit(lambda: (work(), connection.close())[0])

    with ThreadPoolExecutor(2) as pool, transaction.atomic():
        write = apart(lambda: Node.objects.update(slots=F("slots") + 1))
        until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert apart(Node.objects.count).result(PATIENCE) == 1
        node.slots = 10
        node.save()
    assert (write.result(), Node.objects.get().slots) == (1, 11)


def test_an_ending_is_told_once(write_job, hook):
    actions.stop(queue(write_job()).runs.all())
    race(notify.send_messages)
    assert [call["event"] for call in hook.calls] == ["experiment.ended"]


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_wrong_clock_neither_ends_nor_lengthens_a_lease(monkeypatch, hours):
    def remote(**lease):
        return Coordinator.objects.create(host="far", pid=1, process_start="1", takes_queue=True, **lease)

    true = timezone.now
    punctual, late = remote(), remote(lease_until=true() - timedelta(days=1))
    monkeypatch.setattr(timezone, "now", lambda: true() + timedelta(hours=hours))
    punctual.renew()

    assert (punctual.is_gone(), late.is_gone()) == (False, True)
    assert timedelta(0) < punctual.lease_until - true() <= timedelta(seconds=20)
