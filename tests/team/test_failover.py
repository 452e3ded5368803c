"""Real schedulers are killed, frozen and woken, and real servers are taken away from them."""

import json
import signal
from datetime import timedelta

import httpx
import psutil
import psycopg
import pytest
from django.utils import timezone
from websockets.sync.client import connect

from dashboard.accounts.models import Token
from scheduler_app import actions
from scheduler_app.models import Coordinator, Experiment, JobRun, Rental, Schedule
from scheduler_app.models.connections import wait_for_database
from tests.dashboard.people import person, queue
from tests.dashboard.test_event_stream import read
from tests.runner.test_recovery import MODEL, SETTINGS, assert_as_if_undisturbed
from tests.support import PATIENCE, is_alive, until
from tests.training import source, tools
from tests.vast import RENTING, sent

SHORT_LEASE = 4
HEALTHY = {"status": "ok", "scheduler": True, "redis": True}
HELD_AT_EACH_QUARTER = """
    def lr_scale(progress):
        if progress >= 0.25:
            wait_for(f"quarter-{min(3, int(progress * 4))}")
        return 1
"""


@pytest.fixture
def job(write_job, tmp_path):
    return write_job(source(tools(tmp_path), MODEL, HELD_AT_EACH_QUARTER), name="held.py")


def current(run):
    return JobRun.objects.select_related("owner").get(pk=run.pk)


def until_held(run, rounds):
    """Returns the process id of its owner."""
    held = JobRun.objects.filter(pk=run.pk, rounds_done=rounds, state="RUNNING")
    return until(held.values_list("owner__pid", flat=True).first)


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def freeze_inside_a_transaction(process, postgres):
    """Its next renewal begins a transaction, and then waits for the row that is held here."""
    with psycopg.connect(postgres.url) as holder:
        row = "SELECT 1 FROM scheduler_app_coordinator WHERE pid = %s FOR NO KEY UPDATE"
        holder.execute(row, [process.pid])
        backend = until(
            lambda: postgres.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'transactionid'")
        )
        freeze(process)
    return int(backend)


@pytest.fixture
def client(serve):
    """Of a web process without a scheduler."""
    headers = {"Authorization": f"Bearer {Token.issue(person('staff', 'staff'), 'test')}"}
    url = serve("--no-scheduler").url
    with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False) as client:
        yield client


def test_a_run_and_its_event_stream_outlive_redis_a_frozen_scheduler_a_killed_one_and_the_database(
    capfd, client, start_schedulers, postgres, redis, job, train, tmp_path
):
    assert client.get("/healthz").json()["scheduler"] is False
    schedulers = start_schedulers(2, lease=10 * PATIENCE)  # so that none runs out unasked

    with redis.down(signal.SIGKILL):
        assert client.get("/healthz").json() == HEALTHY | {"redis": False}
        form = {"files": {"job": (job.name, job.read_bytes())}, "data": {"settings": json.dumps(SETTINGS)}}
        client.post("/api/experiments", **form).raise_for_status()
        sleeper = schedulers.pop(until_held(run := JobRun.objects.get(), 10))
    until(lambda: client.get("/healthz").json() == HEALTHY)

    address = f"ws://127.0.0.1:{client.base_url.port}/ws/runs/{run}/"
    token = {"Authorization": client.headers["Authorization"]}
    with connect(address, additional_headers=token, proxy=None, max_queue=None) as stream:
        its_workers = [worker.pid for worker in run.workers.all()]
        backend = freeze_inside_a_transaction(sleeper, postgres)
        Coordinator.objects.filter(pid=sleeper.pid).update(lease_until=timezone.now() - timedelta(days=1))
        (tmp_path / "quarter-1").touch()
        heir = schedulers.pop(until_held(run, 20))
        assert not any(map(is_alive, [backend, *its_workers]))

        sleeper.send_signal(signal.SIGCONT)
        heir.kill()
        (tmp_path / "quarter-2").touch()
        assert until_held(run, 30) == sleeper.pid

        with postgres.down(signal.SIGINT):
            reply = client.get("/healthz")
            assert (reply.status_code, reply.json()) == (503, {"status": "database unavailable"})
        with postgres.down(signal.SIGQUIT):  # a crash, while it trains
            (tmp_path / "quarter-3").touch()
        wait_for_database()
        until(lambda: current(run).ended)
        assert read(stream, last := current(run).last_seq) == list(range(1, last + 1))

    until(lambda: client.get("/healthz").json() == HEALTHY)
    sleeper.terminate()
    assert sleeper.wait(PATIENCE) == 0
    said = capfd.readouterr().err
    assert "Traceback" not in said and "violates" not in said
    assert current(run).attempt == 3, "the database's restarts cost no attempt"
    assert_as_if_undisturbed(run, train)


def test_nothing_is_scheduled_rented_or_told_twice_around_a_frozen_scheduler(
    vast, start_schedulers, job, tmp_path, hook, monkeypatch
):
    owner = person("owner", "member", rent=True)
    model = queue(job, owner, **RENTING, nodes=1, rounds=4, local_steps=1)
    actions.stop(model.runs.all())
    monkeypatch.setenv("ROUNDHOUSE_NOTIFY_WEBHOOK", hook.url)
    monkeypatch.setenv("ROUNDHOUSE_NOTIFY_ON", "FINISHED")
    schedulers = start_schedulers(2, SHORT_LEASE)
    Schedule.objects.create(experiment=model, owner=owner, cron="0 0 29 2 *", next_at=timezone.now())
    run = until(JobRun.objects.exclude(experiment=model).first)

    freeze(sleeper := schedulers[until_held(run, 1)])
    (tmp_path / "quarter-1").touch()
    assert until_held(run, 2) != sleeper.pid
    sleeper.send_signal(signal.SIGCONT)
    until(Coordinator.objects.filter(pid=sleeper.pid).exists)
    (tmp_path / "quarter-2").touch()
    (tmp_path / "quarter-3").touch()
    until(lambda: current(run).ended and not Rental.objects.open().exists())
    for scheduler in schedulers.values():
        scheduler.terminate()
        assert scheduler.wait(PATIENCE) == 0

    assert (current(run).state, Experiment.objects.count()) == ("FINISHED", 2)
    assert [merged.number for merged in run.rounds.all()] == [0, 1, 2, 3]
    assert (len(sent(vast, "create")), vast.instances) == (1, [])
    assert vast.spent() <= current(run).cost_usd <= 1.5 * vast.spent()
    assert [call["event"] for call in hook.calls] == ["experiment.ended"]


def test_a_lease_that_ran_out_while_the_database_was_down_gets_a_new_term(
    transactional_db, postgres, settings
):
    remote = Coordinator.objects.create(host="far", pid=1, process_start="1", takes_queue=True)
    with postgres.down(signal.SIGINT):
        remote.lease_until = timezone.now()
    wait_for_database()
    settings.ROUNDHOUSE_LEASE_SECONDS = PATIENCE
    assert not remote.is_gone()
    settings.ROUNDHOUSE_LEASE_SECONDS = 0
    assert remote.is_gone()


def test_a_log_that_is_followed_outlasts_a_restart_of_the_database(spawn, postgres, write_job):
    experiment = queue(write_job())
    logs = spawn("logs", experiment, "-f", env={"PYTHONUNBUFFERED": "1"})
    assert "Waiting for a scheduler" in logs.stdout.readline()
    with postgres.down(signal.SIGINT):
        pass
    wait_for_database()
    actions.stop(experiment.runs.all())
    printed, errors = logs.communicate(timeout=PATIENCE)
    assert (logs.returncode, errors) == (0, "") and "Stopped on request" in printed
