"""Links that drop, over real OpenSSH."""

import random
import re
import select
import socket
import stat
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from scheduler_app import actions
from scheduler_app.models import JobRun
from tests.sshd import add_node
from tests.support import is_alive, until
from tests.training import (
    errors,
    exported_bytes,
    in_background,
    journal,
    printed,
    resume,
    source,
    tools,
    warnings,
)


@contextmanager
def proxy(port, *, idle_limit, is_strict=lambda: True):
    """Forwards loopback connections to `port`. While it is strict, it cuts those that are idle too long."""
    listener, connections = socket.create_server(("127.0.0.1", 0)), []

    def forward(near):
        with near, socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
            while (readable := select.select([near, far], [], [], idle_limit)[0]) or not is_strict():
                for end in readable:
                    if not (data := end.recv(1 << 16)):
                        return
                    (far if end is near else near).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                threading.Thread(target=forward, args=[connections[-1]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield listener.getsockname()[1], connections
        listener.shutdown(socket.SHUT_RDWR)


ADAM = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 20_000), nn.Tanh(), nn.Linear(20_000, 3))

    def make_optimizer(model):
        global optimizer
        return (optimizer := torch.optim.Adam(model.parameters(), 1e-4))

    def after_step(rank, rh_run):
        print(f"<{rank}:{rh_run.step}>")
        note(pid=os.getpid(), moments=int(optimizer.state_dict()["state"][0]["step"]))
        disturb(rh_run.step)

    def disturb(step): pass
"""
EXACT = {"compress": "none", "cpus": 0.5, "local_steps": 2, "eval_every": 99}


def cut(connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def test_cuts_at_random_moments_change_no_byte_and_lose_no_line(train, sshd, write_job, tmp_path):
    held = "def disturb(step): step == 39 and wait_for('done cutting')"
    code, chance = source(tools(tmp_path), ADAM, held), random.Random(0)
    settings = EXACT | {"nodes": 2, "min_nodes": 2, "rounds": 20}
    with proxy(sshd.port, idle_limit=60) as (port, connections):
        add_node(sshd.line.replace(f"-p {sshd.port}", f"-p {port}"), slots=2)
        with in_background(write_job(code), backend="inventory", **settings) as run:
            for number in range(1, 7):
                until(lambda number=number: len(journal(tmp_path)) > 8 * number)
                time.sleep(chance.uniform(0, 0.03))  # anywhere within a round
                cut(connections)
                until(lambda number=number: len(warnings(run)) >= 2 * number)
            (tmp_path / "done cutting").touch()

    assert (run.state, run.workers.count(), errors(run)) == ("FINISHED", 2, [])
    assert sorted(re.findall(r"<\d:\d+>", printed(run))) == sorted(
        f"<{r}:{n}>" for r in (0, 1) for n in range(40)
    )
    assert exported_bytes(run) == exported_bytes(train(code, **settings))
    assert stat.S_IMODE((sshd.home / ".cache/roundhouse/sockets").stat().st_mode) == 0o700


@pytest.mark.parametrize("overlap", ["on", "off"])
def test_another_coordinator_takes_a_worker_over_and_a_stop_reaches_one_that_is_detached(
    spawn, sshd, write_job, tmp_path, overlap
):
    add_node(sshd.line)
    job = actions.snapshot(write_job(source(tools(tmp_path), ADAM, "def disturb(step): time.sleep(0.01)")))
    settings = EXACT | {
        "backend": "inventory",
        "nodes": 1,
        "rounds": 10**6,
        "local_steps": 8,
        "overlap": overlap,
    }
    run = actions.submit(job, settings).runs.get()

    def train_and_die():
        scheduler, saved = spawn("scheduler"), JobRun.find(run.label).rounds_saved
        until(lambda: JobRun.find(run.label).rounds_saved > saved)
        scheduler.kill()
        scheduler.wait()
        actions.release_abandoned()

    train_and_die()
    train_and_die()
    [pid] = {entry["pid"] for entry in journal(tmp_path)}
    assert is_alive(pid) and [merged.number for merged in run.rounds.all()] == list(range(run.rounds.count()))
    actions.stop(JobRun.named(run.label))
    until(lambda: not is_alive(pid))

    before = journal(tmp_path)
    assert [entry["moments"] for entry in before] == list(range(1, len(before) + 1))
    run = resume(run, rounds=JobRun.find(run.label).rounds_saved + 1)
    assert journal(tmp_path)[len(before)]["moments"] > len(before) - 1
    assert run.state == "FINISHED" and "has the state that it kept" in warnings(run)[-1]


def test_a_worker_that_nobody_claims_ends_with_its_children(spawn, sshd, write_job, tmp_path):
    add_node(sshd.line)
    code = "import subprocess\nnote(pid=subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    job = write_job(source(tools(tmp_path), code))
    train = spawn(
        "train",
        job,
        *["--backend", "inventory", "--nodes", "1", "--rounds", "999999", "--orphan-timeout", "5"],
    )
    [child] = until(lambda: journal(tmp_path))
    train.kill()

    until(lambda: not is_alive(child["pid"]))


def test_a_long_quiet_round_keeps_its_link(train, sshd, tmp_path):
    # A link is silent at login, for as long as Python takes to start.
    with proxy(sshd.port, idle_limit=2, is_strict=(tmp_path / "training").exists) as (port, _):
        add_node(sshd.line.replace(f"-p {sshd.port}", f"-p {port}"))
        code = source(tools(tmp_path), "def after_step(): once('training'), time.sleep(5)")
        run = train(code, backend="inventory", nodes=1, rounds=1, local_steps=1)

    assert (run.state, errors(run), warnings(run)) == ("FINISHED", [], [])


def test_a_rank_whose_node_has_vanished_moves_to_a_free_one(
    transactional_db, start_sshd, write_job, tmp_path, monkeypatch
):
    monkeypatch.setattr("scheduler_app.engine.sessions.deadlines.DETACHED_SHARE", 0.05)
    code = """
        def lr_scale(progress):
            if progress >= 0.5 and once():
                note(pid=os.getpid())
                wait_for("never")
            return 1
    """
    first, spare = start_sshd(), start_sshd()
    add_node(first.line, name="first")
    add_node(spare.line, name="spare")
    with in_background(
        write_job(source(tools(tmp_path), code)), backend="inventory", nodes=1, rounds=2
    ) as run:
        until(lambda: journal(tmp_path))
        first.stop()

    assert run.state == "FINISHED"
    assert [worker.node_name for worker in run.workers.exclude(pid=None)] == ["first", "spare"]
