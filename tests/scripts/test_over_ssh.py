"""Joined scripts on two nodes, whose links, machines or coordinator fail.

Every step must still count once.
"""

import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from scheduler_app.models import JobRun
from tests.sshd import add_node
from tests.support import until
from tests.training import errors, exported, journal, resume, source, tools, warnings

# Each step adds 1 to every weight, and to the weight of its row.
COUNTING = """
    import torch, roundhouse

    model = torch.nn.ParameterDict({"rows": torch.zeros(2, 80), "w": torch.zeros(8, 4096)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    run = roundhouse.join(model, optimizer)
    note(rank=run.rank, pid=os.getpid())
    loader = run.shard(torch.utils.data.DataLoader(range(80)))
    for epoch in run.epochs(2):
        for rows in loader:
            if run.step == 53 + 2 * run.rank and once(f"held-{run.rank}"):
                wait_for("go")
            optimizer.zero_grad()
            (-model["w"].sum() - model["rows"][epoch, rows].sum()).backward()
            optimizer.step()
        if run.rank == 0:
            torch.save(model.state_dict(), f"epoch-{epoch}.pt")
"""
SETTINGS = {"backend": "inventory", "nodes": 2, "compress": "none", "overlap": "on", "local_steps": 16}


def are_held(scratch):
    return (scratch / "held-0").exists() and (scratch / "held-1").exists()


def assert_every_step_counts_once(run):
    model = exported(run)
    assert run.state == "FINISHED", run.message
    assert (model["w"].min().item(), model["w"].max().item()) == pytest.approx((80, 80))
    assert sorted(path.name for path in run.files_folder.iterdir()) == ["epoch-0.pt", "epoch-1.pt"]


@contextmanager
def gate(port):
    """Forwards loopback connections while its event is set. Clearing it and calling `cut` is an outage."""
    listener, is_open, connections = socket.create_server(("127.0.0.1", 0)), threading.Event(), []

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while near := listener.accept()[0]:
                if not is_open.is_set():
                    near.close()
                    continue
                connections.extend((near, far := socket.create_connection(("127.0.0.1", port))))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    def close():
        is_open.clear()
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    is_open.set()
    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield listener.getsockname()[1], close, is_open.set
        listener.shutdown(socket.SHUT_RDWR)
    close()


def test_after_a_long_outage_the_first_link_to_be_back_does_not_end_the_wait_for_the_second(
    script, start_sshd, tmp_path, monkeypatch
):
    from scheduler_app.engine.sessions import session

    sessions, watch = {}, session.WorkerSession._watch_link

    def watch_link(self, *arguments):
        sessions[self.rank] = self
        if self._detached_for:  # as if it had been away for a minute
            self._detached_for = max(self._detached_for, 60)
        watch(self, *arguments)

    monkeypatch.setattr(session.WorkerSession, "_watch_link", watch_link)
    first, second = start_sshd(), start_sshd()
    with gate(first.port) as (port_0, cut_0, mend_0), gate(second.port) as (port_1, cut_1, mend_1):
        add_node(first.line.replace(f"-p {first.port}", f"-p {port_0}"), name="first")
        add_node(second.line.replace(f"-p {second.port}", f"-p {port_1}"), name="second")
        with script.started(COUNTING, **SETTINGS) as run:
            until(lambda: are_held(tmp_path))
            cut_0(), cut_1()
            until(lambda: all(session._detached_for for session in sessions.values()))
            mend_0()
            until(lambda: any(session._missed_for for session in sessions.values()))
            mend_1()
            (tmp_path / "go").touch()

    assert_every_step_counts_once(run)
    assert (errors(run), len(journal(tmp_path)), run.message) == ([], 2, "")


def test_worker_0_takes_the_other_machine_when_its_own_is_gone_for_good(
    script, start_sshd, tmp_path, monkeypatch
):
    monkeypatch.setattr("scheduler_app.engine.sessions.session.DETACHED_SHARE", 0.05)
    servers = {name: start_sshd() for name in ("first", "second")}
    for name, server in servers.items():
        add_node(server.line, name=name)
    with script.started(COUNTING, **SETTINGS) as run:
        until(lambda: are_held(tmp_path))
        servers[gone := run.workers.get(rank=0).node_name].stop()
        (tmp_path / "go").touch()

    assert_every_step_counts_once(run)
    assert run.workers.filter(rank=0).latest("pk").node_name != gone
    missed = exported(run)["rows"] == 0
    assert run.message.startswith(f"{int(missed.sum())} rows were missed") and not missed.all(0).any()


def test_a_new_coordinator_takes_over_scripts_that_are_training(spawn, sshd, tmp_path):
    add_node(sshd.line, slots=2)
    (path := tmp_path / "train.py").write_text(source(tools(tmp_path), COUNTING))
    flags = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
    coordinator = spawn("run", path, *flags)
    until(lambda: are_held(tmp_path) and JobRun.objects.get().rounds_saved)
    coordinator.kill()
    coordinator.wait()
    (tmp_path / "go").touch()
    run = resume(JobRun.objects.get())

    assert_every_step_counts_once(run)
    assert (len(journal(tmp_path)), run.message, warnings(run)) == (2, "", [])
    assert exported(run)["rows"].sub(0.5).abs().max() < 1e-4
