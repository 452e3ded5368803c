"""The coordinator is killed, stopped, frozen or starved of disk, and the run survives."""

import os
import resource
import signal
import sqlite3
import subprocess
import sys

import psutil
import pytest
from django.db import connection

from scheduler_app import actions
from scheduler_app.engine import clock
from scheduler_app.engine.storage import checkpoint_files, checkpoints
from scheduler_app.errors import BadInput
from scheduler_app.models import Coordinator, JobRun
from tests.support import PATIENCE, is_alive, run_python, until
from tests.training import errors, exported_bytes, in_background, journal, resume, source, tools, warnings

# Dropout, buffers, outer momentum and the data cursor must all be restored for the bytes to agree.
MODEL = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.BatchNorm1d(16), nn.Linear(16, 3))
"""
SETTINGS = {"rounds": 40, "local_steps": 2, "strategy": "diloco", "outer_warmup": 1, "outer_lr": 0.3}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
SLOW_UNTIL_GO = """
    def lr_scale(progress):
        if not (SCRATCH / "go").exists():
            time.sleep(0.1) if progress < 0.9 else wait_for("go")
        return 1
"""
HELD_HALFWAY = """
    def lr_scale(progress):
        if progress >= 0.5:
            wait_for("go")
        return 1
"""


def latest_run():
    return JobRun.objects.last()


def until_halfway():
    return until(lambda: (run := latest_run()) and run.rounds_done == 20 and run)


def assert_as_if_undisturbed(run, train):
    run.refresh_from_db()
    calm = train(MODEL, **SETTINGS)
    assert run.state == "FINISHED"
    assert exported_bytes(run) == exported_bytes(calm)
    for rows, fields in (
        ("rounds", ("number", "samples", "weight_norm")),
        ("metrics", ("name", "round", "samples", "value")),
        ("summaries", ("name", "last", "lowest", "highest")),
    ):
        assert sorted(getattr(run, rows).values_list(*fields)) == sorted(
            getattr(calm, rows).values_list(*fields)
        )
    assert list(run.events.values_list("seq", flat=True)) == list(range(1, run.last_seq + 1))
    ends = run.events.filter(kind="round_end", superseded=False, error="")
    assert [event.round for event in ends] == list(range(40))
    assert run.events.filter(kind="rewind").count() == run.attempt - 1
    kept = {run.folder / pointer["file"] for pointer in run.checkpoints}
    assert {path for path in run.folder.rglob("*") if path.is_file()} == kept


@pytest.mark.parametrize("moment", ["writing", "committing", "committed"])
def test_killed_around_a_checkpoint_it_resumes_to_the_same_bytes(train, write_job, tmp_path, moment):
    job = write_job(source(tools(tmp_path), MODEL, SLOW_UNTIL_GO), name="crashing.py")
    crashed = run_python("-m", "tests.runner.crashing", moment, "train", job, *FLAGS)
    assert crashed.returncode == -signal.SIGKILL, crashed.stderr

    actions.release_abandoned()
    run = latest_run()
    assert (run.state, run.reason) == ("FAILED", "interrupted")
    assert 0 < run.checkpoints[0]["rounds"] < 40
    assert not run.workers.filter(state="RUNNING").exists()
    (tmp_path / "go").touch()
    assert_as_if_undisturbed(resume(run), train)


@pytest.mark.parametrize(
    ("number", "status", "state", "reason"),
    [(signal.SIGINT, 130, "KILLED", ""), (signal.SIGTERM, 1, "FAILED", "interrupted")],
)
def test_a_signal_checkpoints_every_finished_round(
    spawn, train, write_job, tmp_path, number, status, state, reason
):
    command = spawn("train", write_job(source(tools(tmp_path), MODEL, HELD_HALFWAY)), *FLAGS)
    run = until_halfway()
    with pytest.raises(BadInput, match="Stop it first"):
        resume(run)

    command.send_signal(number)
    _, stderr = command.communicate(timeout=PATIENCE)

    run.refresh_from_db()
    assert (command.returncode, run.state, run.reason) == (status, state, reason)
    assert "Traceback" not in stderr
    assert run.checkpoints[0]["rounds"] == 20
    assert not any(is_alive(worker.pid) for worker in run.workers.all())
    (tmp_path / "go").touch()
    assert_as_if_undisturbed(resume(run), train)


def test_a_restarted_scheduler_picks_its_queued_run_up(spawn, train, write_job, tmp_path):
    job = write_job(source(tools(tmp_path), MODEL, HELD_HALFWAY))
    actions.submit(actions.snapshot(job), SETTINGS)
    assert "Waiting for a scheduler" in latest_run().message
    first = spawn("scheduler")
    run = until_halfway()

    first.kill()
    first.wait()
    actions.release_abandoned()
    assert latest_run().state == "PENDING"
    until(lambda: not any(is_alive(worker.pid) for worker in run.workers.all()))

    second = spawn("scheduler")
    until(lambda: latest_run().attempt == 2 and latest_run().state == "RUNNING")
    (tmp_path / "go").touch()
    until(lambda: latest_run().ended)
    second.terminate()
    assert second.wait(PATIENCE) == 0
    assert not Coordinator.objects.exists()
    assert_as_if_undisturbed(run, train)


def freeze_outside_a_transaction(process):
    """A process stopped inside one would hold SQLite's only write lock."""
    with sqlite3.connect(connection.settings_dict["NAME"], timeout=60) as lock:
        lock.execute("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def test_an_owner_that_wakes_after_being_replaced_writes_nothing(spawn, train, write_job, tmp_path):
    job = write_job(source(tools(tmp_path), MODEL, HELD_HALFWAY))
    old = spawn("train", job, *FLAGS, env={"ROUNDHOUSE_LEASE_SECONDS": "2"})
    run = until_halfway()
    old_workers = [worker.pid for worker in run.workers.all()]
    freeze_outside_a_transaction(old)
    until(lambda: latest_run().owner.lease_expired)
    actions.release_abandoned()
    assert latest_run().state == "RUNNING", "a suspended `train` is waited for"

    (tmp_path / "go").touch()
    run = resume(run)
    assert not any(map(is_alive, old_workers))
    before = (run.last_seq, run.checkpoints, run.state)
    old.send_signal(signal.SIGCONT)
    old.communicate(timeout=PATIENCE)

    run.refresh_from_db()
    assert (run.last_seq, run.checkpoints, run.state) == before
    assert_as_if_undisturbed(run, train)


def test_nodes_notice_a_silent_coordinator_and_it_carries_on_when_it_wakes(spawn, train, write_job, tmp_path):
    job = write_job(source(tools(tmp_path), MODEL, HELD_HALFWAY))
    limits = {"ROUNDHOUSE_LINK_TIMEOUT": str(clock.NAP_SECONDS + 2), "ROUNDHOUSE_LEASE_SECONDS": "2"}
    laptop = spawn("train", job, *FLAGS, "--max-restarts=0", "--min-nodes=2", env=limits)
    run = until_halfway()

    freeze_outside_a_transaction(laptop)
    until(lambda: not any(is_alive(worker.pid) for worker in run.workers.all()))
    actions.release_abandoned()
    (tmp_path / "go").touch()
    laptop.send_signal(signal.SIGCONT)
    laptop.communicate(timeout=PATIENCE)

    assert laptop.returncode == 0
    assert run.workers.count() == 4
    assert_as_if_undisturbed(run, train)


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, write_job, tmp_path, damage):
    with in_background(write_job(source(tools(tmp_path), MODEL, HELD_HALFWAY)), **SETTINGS) as run:
        until_halfway()
        actions.stop(JobRun.named(run.label))
    assert (run.state, len(run.checkpoints)) == ("KILLED", 2)
    newest = run.folder / run.checkpoints[0]["file"]
    content = newest.read_bytes()
    newest.unlink()
    if damage != "missing":
        newest.write_bytes(
            content[:-9] + (bytes([content[-9] ^ 1]) + content[-8:] if damage == "flipped" else b"")
        )

    assert "damaged" in actions.export_model(run, tmp_path / "model")[0]
    (tmp_path / "go").touch()
    run = resume(run)

    assert "is damaged" in warnings(run)[0]
    assert_as_if_undisturbed(run, train)


def test_a_disk_that_takes_no_more_fails_the_run_clearly_and_harms_no_checkpoint(spawn, write_job, tmp_path):
    large = """
        def make_model():
            model = nn.Linear(4, 3)
            model.ballast = nn.Parameter(torch.zeros(20_000_000))
            return model
    """
    job = write_job(source(tools(tmp_path), large, HELD_HALFWAY))
    command = spawn("train", job, "--nodes=1", "--rounds=2", "--local-steps=1", "--compress=int4")
    run = until(
        lambda: (run := latest_run()) and run.checkpoints and run.checkpoints[0]["rounds"] == 1 and run
    )
    before = exported_bytes(run)

    resource.prlimit(command.pid, resource.RLIMIT_FSIZE, (70 << 20, 70 << 20))  # a checkpoint is 76 MiB
    (tmp_path / "go").touch()
    command.communicate(timeout=PATIENCE)

    run.refresh_from_db()
    assert (command.returncode, run.reason) == (1, "system_error")
    assert "Make room on that disk" in run.message
    assert exported_bytes(run) == before
    assert len([path for path in run.folder.rglob("*") if path.is_file()]) == len(run.checkpoints)
    assert resume(run).state == "FINISHED"


def test_rounds_go_on_during_a_checkpoint_until_too_many_are_at_risk(
    transactional_db, write_job, tmp_path, monkeypatch
):
    held = []

    def slow_disk(path, flush=checkpoint_files.flush):
        until((tmp_path / "go").exists)
        flush(path)

    async def committed(self, honest=checkpoints.Checkpoints._committed):
        held.append(self._weights.locked())
        await honest(self)
        held.pop()

    monkeypatch.setattr(checkpoint_files, "flush", slow_disk)
    monkeypatch.setattr(checkpoints.Checkpoints, "_committed", committed)
    monkeypatch.setattr(checkpoints, "AT_RISK_SECONDS", 1000)
    with in_background(write_job(), rounds=10**6, local_steps=1) as run:
        try:
            until(lambda: latest_run().rounds_done > 3)
            monkeypatch.setattr(checkpoints, "AT_RISK_SECONDS", 0)
            until(lambda: any(held))
            assert latest_run().checkpoints == []
        finally:
            (tmp_path / "go").touch()
        actions.stop(JobRun.named(run.label))

    assert run.checkpoints[0]["rounds"] == run.rounds.count()


STUBBORN_CHILDREN = """
    import subprocess

    DAEMON = "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.setsid(); os.fork() and os._exit(0); print(os.getpid(), flush=True); time.sleep(600)"

    def lr_scale(progress):
        if once():
            daemon = subprocess.Popen([sys.executable, "-c", DAEMON], stdout=subprocess.PIPE)
            if not (fork := os.fork()):
                time.sleep(600)
            note(pids=[os.getppid(), os.getpid(), fork, int(daemon.stdout.readline())])
            wait_for("go")
            raise ValueError
        return 1
"""  # noqa: E501


@pytest.mark.parametrize(
    "ending", ["stop", "failure", "trainer killed", "supervisor killed", "coordinator killed"]
)
@pytest.mark.cold
def test_no_process_of_a_job_is_left_behind(spawn, write_job, tmp_path, ending):
    job = write_job(source(tools(tmp_path), STUBBORN_CHILDREN))
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        if ending == "coordinator killed":
            command = spawn("train", job, "--nodes=1")
            pids = until(lambda: journal(tmp_path))[0]["pids"]
            command.kill()
        else:
            with in_background(job, nodes=1, max_restarts=0) as run:
                pids = until(lambda: journal(tmp_path))[0]["pids"]
                assert all(map(is_alive, pids))
                if ending == "stop":
                    actions.stop(JobRun.named(run.label))
                elif ending == "failure":
                    (tmp_path / "go").touch()
                else:
                    os.kill(pids[ending == "trainer killed"], signal.SIGKILL)
            assert bool(errors(run)) == (ending != "stop")

        until(lambda: not any(map(is_alive, pids)), timeout=30)
        assert bystander.poll() is None
        bystander.communicate(b"\n")
