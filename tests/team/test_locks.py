"""Transactions run side by side on PostgreSQL, and only their locks keep them right."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from django.db import Error, connection, transaction
from django.utils import timezone

from dashboard.accounts import throttle
from dashboard.accounts.links import first_staff_user
from scheduler_app import actions, notify
from scheduler_app.actions import inventory, jobs, store
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.listing import Entry
from scheduler_app.history.runs import record_finished
from scheduler_app.models import Board, Coordinator, Experiment, JobRun, Message, Node, Result, Seat, Worker
from scheduler_app.models.connections import was_cut_off
from scheduler_app.models.locks import lock, lock_key
from scheduler_app.notify.endings import announce_endings
from scheduler_app.runner.batch import Batch
from scheduler_app.runner.claims import claim_next
from scheduler_app.runner.worker_records import StoredWorker
from tests.dashboard.people import queue
from tests.history.logs import stored_run
from tests.runner.test_queue import add_node
from tests.support import PATIENCE, until

pytestmark = pytest.mark.usefixtures("transactional_db")
RIVALS = 6


def apart(pool, work):
    """Starts `work` on a connection of its own."""

    def run():
        try:
            return work()
        finally:
            connection.close()

    return pool.submit(run)


def someone_waits():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
        return cursor.fetchone()


def overlap(first, second, then=lambda: None):
    """`first` is left uncommitted while `second` goes as far as it can. `then` continues `first`."""
    with ThreadPoolExecutor(1) as pool, transaction.atomic():
        first()
        other = apart(pool, second)
        until(lambda: other.done() or someone_waits())
        then()
    return other.result()


def twice(work):
    return overlap(work, work)


def remote(**fields):
    return Coordinator.objects.create(host="far", pid=1, process_start="1", takes_queue=True, **fields)


@pytest.fixture
def pair(write_job):
    """The two waiting runs of a set, each as a query."""
    add_node("a", slots=2)
    given = {"backend": "inventory", "nodes": 1, "concurrency": 1}
    experiment = queue(write_job(), **given, sweep={"seed": [1, 2]})
    return [experiment.runs.filter(number=number) for number in (1, 2)]


def dawdle(execute, *arguments):
    """Leaves room for a rival between any read and the write that follows from it."""
    time.sleep(0.002)
    return execute(*arguments)


def race(work):
    start = threading.Barrier(RIVALS)

    def rival():
        connection.ensure_connection()
        start.wait(PATIENCE)
        with connection.execute_wrapper(dawdle):
            return work()

    with ThreadPoolExecutor(RIVALS) as pool:
        return [future.result() for future in [apart(pool, rival) for _ in range(RIVALS)]]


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


def test_a_set_ends_when_its_last_two_runs_end_at_once(pair):
    overlap(lambda: actions.stop(pair[0]), lambda: actions.stop(pair[1]))
    assert Experiment.objects.get().state == "KILLED"


def test_two_resumes_keep_each_others_changes(pair):
    actions.stop(JobRun.objects.all())
    overlap(lambda: actions.resume(pair[0], {"rounds": 77}), lambda: actions.resume(pair[1], {"nodes": 2}))
    spec = Experiment.objects.get().spec
    assert (spec.rounds, spec.nodes) == (77, 2)


def test_a_claim_does_not_deadlock_with_the_stop_of_another_run_of_its_set(pair):
    Node.objects.update(enabled=False)
    coordinator = remote()
    overlap(lambda: lock(pair[1]), lambda: claim_next(coordinator), then=lambda: actions.stop(pair[1]))
    assert pair[0].get().message.startswith("Waiting for room") and pair[1].get().state == "KILLED"


def test_a_scheduler_that_wakes_as_it_is_given_up_keeps_its_runs(pair):
    claim_next(sleeper := remote())
    Coordinator.objects.update(lease_until=timezone.now() - timedelta(days=1))
    overlap(lambda: lock(pair[0]), actions.release_abandoned, then=sleeper.renew)
    assert pair[0].get().owner == sleeper


def test_a_worker_is_recorded_although_its_node_is_being_removed(pair):
    lease, node = claim_next(remote()), add_node("b", slots=1)
    (worker := StoredWorker(0)).placed(SimpleNamespace(node="b", gpus=[]))

    def write():
        with lease.writing() as run:
            Batch(workers=[(worker, worker.take())]).write(run)

    overlap(lambda: inventory.remove(node), write)
    assert Worker.objects.values_list("node", "node_name").get() == (None, "b")


def test_there_is_one_first_user_one_node_for_a_login_and_one_board(pair):
    twice(first_staff_user)
    twice(lambda: inventory.add([Entry(SshLine.parse("ssh box"))]))
    twice(lambda: Board.for_this_process(Experiment.objects.get(), "url"))
    assert (User.objects.count(), Node.objects.exclude(ssh="").count(), Board.objects.count()) == (1, 1, 1)


def test_an_edit_in_the_admin_keeps_a_host_key_that_is_pinned_meanwhile(admin_client):
    node = Node.objects.create(name="a", ssh=str(SshLine.parse("ssh box")))
    edit = {"ssh": node.ssh, "name": "b", "slots": 1}
    overlap(
        lambda: Node.objects.update(host_keys={"box": "key"}),
        lambda: admin_client.post(f"/admin/scheduler_app/node/{node.pk}/change/", edit),
    )
    assert Node.objects.values_list("name", "enabled", "host_keys").get() == ("b", False, {"box": "key"})


def test_the_last_free_sign_in_is_given_once(rf):
    def admit():
        return throttle.admit(rf.post("/"), "someone")

    assert [admit() for _ in range(4)] == [0] * 4
    assert twice(admit) > 0


def test_a_job_that_is_being_submitted_is_not_discarded(write_job, monkeypatch):
    job = actions.snapshot(write_job())
    monkeypatch.setattr(store, "UNUSED_SECONDS", 0)
    overlap(lambda: actions.submit(job, {"nodes": 1}), jobs.discard_unused)
    assert Experiment.objects.get().job.bundle.exists()


def test_a_file_that_is_being_stored_again_is_not_removed(write_job):
    (job := actions.snapshot(write_job())).delete()
    overlap(lambda: actions.snapshot(write_job()), lambda: store.drop_if_unused(job.digest))
    assert job.bundle.exists()


def test_the_first_failure_of_a_set_is_told_once(pair, hook):
    pair[0].get().let_go("FAILED", "It broke.")
    twice(announce_endings)
    assert Message.objects.count() == 1


def test_an_ending_is_told_once(write_job, hook):
    actions.stop(queue(write_job()).runs.all())
    race(notify.send_messages)
    assert [call["event"] for call in hook.calls] == ["experiment.ended"]


def test_a_result_is_checked_against_one_that_is_recorded_at_the_same_time(write_job):
    def record(run):
        record_finished(JobRun.objects.filter(pk=run.pk))

    oldest, fast, slow = (stored_run(write_job(), speed) for speed in (100, 200, 100))
    record(oldest)  # which makes the series
    overlap(lambda: record(fast), lambda: record(slow))
    compared = Result.objects.get(case__run=slow, series__metric="speed").comparisons
    assert compared["best"]["base"] == pytest.approx(200)


def test_a_frozen_transaction_loses_its_locks_with_its_lease(settings):
    woken, holding = threading.Event(), threading.Event()

    @transaction.atomic
    def frozen():
        lock_key("test")
        holding.set()
        woken.wait(PATIENCE)
        Node.objects.create(name="late")

    connection.ensure_connection()
    settings.ROUNDHOUSE_LEASE_SECONDS = 0.5  # for new connections
    with ThreadPoolExecutor(1) as pool:
        sleeper = apart(pool, frozen)
        holding.wait(PATIENCE)
        try:
            transaction.atomic(lock_key)("test")
        finally:
            woken.set()
    assert was_cut_off(sleeper.exception()) and not Node.objects.exists()


def test_a_deadlock_is_not_the_fault_of_the_work():
    @transaction.atomic
    def backwards():
        lock_key("b")
        lock_key("a")

    with pytest.raises(Error, match="deadlock") as raised:
        overlap(lambda: lock_key("a"), backwards, then=lambda: lock_key("b"))
    assert was_cut_off(raised.value)


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_wrong_clock_neither_ends_nor_lengthens_a_lease(monkeypatch, hours):
    true = timezone.now
    punctual, late = remote(), remote(lease_until=true() - timedelta(days=1))
    monkeypatch.setattr(timezone, "now", lambda: true() + timedelta(hours=hours))
    punctual.renew()

    assert (punctual.is_gone(), late.is_gone()) == (False, True)
    assert timedelta(0) < punctual.lease_until - true() <= timedelta(seconds=20)
