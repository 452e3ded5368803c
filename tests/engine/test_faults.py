"""Workers that die, hang or lie. Each scripted fault leaves a file, to show that it fired."""

import os
import re
import signal

import psutil
import pytest
import torch

from scheduler_app.backends import inventory
from scheduler_app.engine.core import restarts
from scheduler_app.engine.files.delivery import Delivery
from scheduler_app.engine.storage.checkpoints import restore
from scheduler_app.errors import MachineUnfit, NodeError
from scheduler_app.merging import merger
from scheduler_app.merging.spool import Spool
from scheduler_app.protocol.frames import ProtocolError
from scheduler_app.protocol.messages import FilePart, FilesSent
from scheduler_app.runner.recording import DatabaseRecorder
from scheduler_app.worker import resources
from tests.conftest import TINY_JOB
from tests.engine.test_equivalence import plain_rounds
from tests.support import is_alive, until
from tests.training import (
    OWN_BATCHES,
    assert_same_weights,
    errors,
    exported,
    exported_bytes,
    functions_of,
    in_background,
    journal,
    printed,
    resume,
    source,
    tools,
    warnings,
)


def at_step(action, *, rank=2, progress=0.5):
    return f"""
def lr_scale(progress, rank):
    if rank == {rank} and progress >= {progress} and once():
        {action}
    return 1
"""


def lying(lie, *, rank=2, kind="Update", number=2):
    """Lets one worker change a message of its own: `lie` sees `send`, `data` and `message`."""
    return f"""
from dataclasses import replace
from scheduler_app.worker.channel import Channel
from scheduler_app.protocol import frames, messages

plain_model, honest, sent = make_model, Channel.send, []

def make_model(rank):
    def dishonest(channel, message, data=()):
        def send(data, message=message, **changes):
            honest(channel, replace(message, **changes), data)
        if type(message).__name__ != {kind!r}:
            return send(data)
        data = [bytes(part) for part in data]
        sent.append((data, message))
        if len(sent) <= {number} or not once():
            return send(data)
        {lie}
    if rank == {rank}:
        Channel.send = dishonest
    return plain_model()
"""


def merge_without(lost_in):
    """The model after 4 rounds on 3 workers, with rank 2 missing from the rounds `lost_in`."""
    *_, (model, _, _) = plain_rounds(
        functions_of(OWN_BATCHES),
        range(3),
        rounds=4,
        steps=2,
        lr=0.3,
        skip=lambda number, rank: rank == 2 and number in lost_in,
    )
    return model


@pytest.fixture
def train_three(train, tmp_path):
    def run(fault, **settings):
        code = source(tools(tmp_path), OWN_BATCHES, fault)
        trained = train(code, **{"nodes": 3, "rounds": 4, "lr": 0.3, "max_restarts": 0} | settings)
        assert (tmp_path / "fault").exists()
        return trained

    return run


@pytest.mark.parametrize(
    ("fault", "reason", "words"),
    [
        (at_step("print('last words'); os.kill(os.getpid(), 9)"), "died", "killed by signal 9"),
        (at_step("import ctypes; ctypes.string_at(0)"), "died", "segmentation fault"),
        (at_step("os._exit(3)"), "died", "exited with status 3"),
        (at_step("os.kill(os.getppid(), 9); time.sleep(600)"), "disconnected", "ended"),
        (at_step("raise OSError('disk on fire')"), "job_error", "OSError: disk on fire"),
        (lying("send([b''.join(data)[:-4]], size=message.size - 4)"), "protocol", "misshapen"),
        (lying("send([data[0][::-1], *data[1:]])"), "protocol", "does not match its checksum"),
        (lying("send(data, size=2**50)"), "protocol", "misshapen"),
        (lying("send(data, buffers=[7])"), "protocol", "misshapen"),
        (lying("send(data, samples=-1)"), "protocol", "samples"),
        (lying("send(data, batches=10**6, cursors=[])"), "protocol", "wrong number of processes"),
        (lying("[send(data, train_id=99) for _ in range(5)]"), "protocol", "stale"),
        (lying("send(data[:1]); channel.send(messages.Evaluation({}, 0))"), "protocol", "less data"),
        (lying("send(data[:1]); os._exit(1)"), "died", "exited with status 1"),
        (lying("channel.forward(frames.MESSAGE, b'[' * 100_000)"), "protocol", "not JSON"),
        (lying("channel.forward(frames.DATA, b'unasked')"), "protocol", "more data"),
    ],
    ids=lambda value: None if len(value) < 30 else "fault",
)
def test_a_lost_or_lying_worker_is_named_and_the_result_is_the_merge_of_the_others(
    train_three, fault, reason, words
):
    run = train_three(fault)

    assert run.state == "FINISHED"
    assert [(merged.survivors, merged.workers) for merged in run.rounds.all()] == [
        (3, 3),
        (3, 3),
        (2, 3),
        (2, 2),
    ]
    *rejected, (number, rank, error) = errors(run)
    assert rejected == [(2, 2, "update rejected: stale")] * 4 * (words == "stale")
    assert (number, rank) == (2, 2)
    assert words in error
    assert [(worker.state, worker.reason) for worker in run.workers.all()] == [("FINISHED", "")] * 2 + [
        ("FAILED", reason)
    ]
    assert_same_weights(run, merge_without({2, 3}))
    if "last words" in fault:
        assert run.events.exclude(error="").get().data["output"] == "last words"


@pytest.mark.parametrize(
    ("lie", "named"),
    [("send(data); send(data)", "duplicate"), ("send(*sent[0]); send(data)", "stale")],
)
def test_a_duplicate_or_stale_update_is_rejected_and_changes_nothing(train_three, lie, named):
    run = train_three(lying(lie))

    assert [error[1:] for error in errors(run)] == [(2, f"update rejected: {named}")]
    assert_same_weights(run, merge_without(set()))


NAN_ONCE = """
    def lr_scale(progress, rank):
        return float("nan") if rank == 2 and progress >= 0.5 and once() else 1
"""


def test_an_update_that_is_not_finite_is_rejected_and_its_worker_carries_on(train_three):
    run = train_three(NAN_ONCE, max_restarts=1)

    assert errors(run) == [(2, 2, "update rejected: not finite")]
    assert run.workers.count() == 3
    assert_same_weights(run, merge_without({2}))


def test_integer_codes_do_not_hide_a_nan(train_three, train, tmp_path):
    wide = """
        def make_model():
            return nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 3))
    """
    spoil = """
        steps = 0

        def after_step(model, rank):
            global steps
            steps += 1
            if rank == 2 and steps == 2 and once():
                model[1].weight.data[1, 77] = torch.nan
    """
    run = train_three(source(wide, spoil), rounds=1, compress="int8", max_restarts=1)

    assert errors(run) == [(0, 2, "update rejected: not finite")]
    others = train(source(OWN_BATCHES, wide), nodes=2, rounds=1, lr=0.3, compress="int8")
    torch.testing.assert_close(exported(run), exported(others), rtol=0, atol=0)


def test_when_all_updates_are_not_finite_the_run_diverges_and_keeps_the_last_good_model(train):
    run = train("def lr_scale(progress): return 1 if progress < 0.5 else float('inf')", rounds=4)

    assert (run.state, run.reason, run.rounds.count()) == ("FAILED", "diverged", 2)
    torch.testing.assert_close(exported(run), exported(train(rounds=2)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hang", "setting", "reason"),
    [
        ("time.sleep(600)", "stall_timeout", "stalled"),
        ("import re; re.match('(a+)+b', 'a' * 80)", "stall_timeout", "stalled"),  # holds the GIL
        ("time.sleep(600)", "round_timeout", "late"),
    ],
)
def test_a_hung_worker_is_dropped_although_its_heartbeat_goes_on(train_three, hang, setting, reason):
    run = train_three(at_step(hang), **{setting: 4})

    hung = run.workers.get(rank=2)
    assert (run.state, hung.reason) == ("FINISHED", reason)
    assert setting.replace("_", "-") in hung.message
    until(lambda: not is_alive(hung.pid))
    assert_same_weights(run, merge_without({2, 3}))


def test_a_step_may_be_quiet_for_longer_than_the_link_timeout(train_three, settings):
    settings.ROUNDHOUSE_LINK_TIMEOUT = 4
    run = train_three(at_step("time.sleep(6)"))

    assert errors(run) == []
    assert_same_weights(run, merge_without(set()))


def test_a_paused_worker_is_replaced_and_its_successor_gets_the_current_weights_and_rate(
    transactional_db, write_job, tmp_path, settings
):
    settings.ROUNDHOUSE_LINK_TIMEOUT = 4
    code = """
        def make_model():
            return nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 3))

        def make_optimizer(model, lr):
            global optimizer
            optimizer = torch.optim.SGD(model.parameters(), lr=lr)
            return optimizer

        def lr_scale(progress, rank):
            global now
            now = progress
            if rank == 1 and progress >= 0.1 and once():
                note(supervisor=os.getppid())
                os.kill(os.getppid(), signal.SIGSTOP)
            if rank == 0 and progress >= 0.5:
                wait_for("replaced")
            return 1 - progress

        def before_step(model, rank):
            rate = optimizer.param_groups[0]["lr"]
            note(rank=rank, progress=now, lr=rate, sum=model[1].weight.sum().item())
    """
    job = write_job(source(tools(tmp_path), code))
    with in_background(job, rounds=10, local_steps=1, compress="int4") as run:
        until(lambda: run.workers.filter(rank=1, state="RUNNING").exists() and run.workers.count() == 3)
        (tmp_path / "replaced").touch()

    paused = next(entry["supervisor"] for entry in journal(tmp_path) if "supervisor" in entry)
    try:
        assert not is_alive(paused), "its successor ends it before it takes its seat"
    finally:
        if is_alive(paused):
            os.kill(paused, signal.SIGKILL)
    assert errors(run) == [(1, 1, "not a byte from it for 4 s")]
    assert run.workers.filter(rank=0).count() == 1
    last = [entry for entry in journal(tmp_path) if entry.get("progress") == 0.9]
    assert sorted(entry["rank"] for entry in last) == [0, 1]
    assert last[0]["sum"] == last[1]["sum"]
    assert [entry["lr"] for entry in last] == pytest.approx([0.001, 0.001])


def test_a_worker_whose_base_went_wrong_gets_it_whole(train_three):
    fault = """
        from scheduler_app.worker.sync.replica import Replica

        def receive_base(self, channel, message, honest=Replica.receive_base):
            if message.merged_yours and once():
                self.parts[0].base[0] += 1
            return honest(self, channel, message)

        Replica.receive_base = receive_base
    """
    run = train_three(fault, compress="int8")

    assert any("got them whole" in text for text in warnings(run))
    assert_same_weights(run, merge_without(set()))


def test_max_restarts_counts_failures_in_a_row(train, tmp_path):
    code = """
        def lr_scale(progress):
            if progress in (0.25, 0.5, 0.75) and once(str(progress)):
                os._exit(1)
            return 1
    """
    run = train(source(tools(tmp_path), code), nodes=1, rounds=4, max_restarts=1)

    assert (run.state, run.workers.count(), run.rounds.count()) == ("FINISHED", 4, 4)
    assert run.rounds.last().recover_seconds > 0


def test_below_min_nodes_the_run_waits_visibly_then_fails_and_can_be_resumed(train, tmp_path):
    code = """
        def lr_scale(progress, rank):
            return os._exit(1) if rank and progress >= 0.5 and not (SCRATCH / "mended").exists() else 1
    """
    run = train(source(tools(tmp_path), code), rounds=4, min_nodes=2, max_restarts=1)

    assert (run.state, run.reason, run.rounds.count()) == ("FAILED", "nodes_lost", 2)
    assert "worker 1: exited with status 1" in run.message
    assert run.events.filter(kind="state", data__message__startswith="Waiting for workers: 1 of 2").exists()
    (tmp_path / "mended").touch()
    assert resume(run).rounds.count() == 4


def test_a_run_that_has_trained_waits_for_its_machine_however_long(train, tmp_path, monkeypatch, settings):
    refusals = [NodeError("no route to host")] * 5

    async def start_worker(machine, start=inventory.start_worker):
        if (tmp_path / "fault").exists() and refusals:
            raise refusals.pop()
        return await start(machine)

    monkeypatch.setattr(inventory, "start_worker", start_worker)
    monkeypatch.setattr(restarts, "RETRY_SECONDS", 0.1)
    settings.ROUNDHOUSE_NODE_WAIT = 0.1
    run = train(source(tools(tmp_path), at_step("os._exit(1)", rank=0)), nodes=1, rounds=4, max_restarts=1)

    assert (run.state, run.rounds.count()) == ("FINISHED", 4)
    assert [worker.reason for worker in run.workers.all()] == ["died", *["unreachable"] * 5, ""]


def test_one_passing_exception_in_the_only_worker_is_tried_again(train, tmp_path):
    run = train(source(tools(tmp_path), at_step("raise ConnectionResetError", rank=0)), nodes=1, rounds=4)

    assert (run.state, [worker.reason for worker in run.workers.all()]) == ("FINISHED", ["job_error", ""])
    assert exported_bytes(run) == exported_bytes(train(nodes=1, rounds=4))


def test_a_replacement_with_other_frozen_weights_is_dropped_and_the_run_goes_on(
    transactional_db, write_job, tmp_path
):
    code = """
        def make_model():
            model, fill = nn.Linear(4, 3), float((SCRATCH / "fault").exists())
            model.register_parameter("backbone", nn.Parameter(torch.full((3,), fill), requires_grad=False))
            return model

        def lr_scale(progress, rank):
            if rank and progress >= 0.25 and once():
                os._exit(1)
            if progress >= 0.5:
                wait_for("go")
            return 1
    """
    job = write_job(source(tools(tmp_path), code))
    with in_background(job, rounds=4, local_steps=1, max_restarts=1) as run:
        until(run.workers.filter(reason="wrong_model").exists)
        (tmp_path / "go").touch()

    assert (run.state, run.rounds.count()) == ("FINISHED", 4)
    assert "frozen parameter backbone differs" in run.workers.get(reason="wrong_model").message


def test_machines_that_are_rented_in_vain_use_up_restarts_even_below_min_nodes(train, tmp_path, monkeypatch):
    async def place(self, rank, status, honest=inventory.SeatedFleet.place):
        if not (tmp_path / "fault").exists():
            return await honest(self, rank, status)
        status("Renting a machine")
        raise MachineUnfit("it never booted")

    monkeypatch.setattr(inventory.SeatedFleet, "place", place)
    run = train(source(tools(tmp_path), at_step("os._exit(1)", rank=0)), nodes=1, rounds=4, max_restarts=1)

    assert (run.reason, [worker.reason for worker in run.workers.all()]) == ("nodes_lost", ["died", "unfit"])


@pytest.mark.parametrize("function", ["make_model", "make_data", "before_step", "evaluate", "prepare"])
def test_the_same_exception_everywhere_fails_the_run_with_the_users_traceback(train, function):
    run = train(f"def {function}(rank):\n    raise KeyError(f'on {{rank}}')", max_restarts=50)

    assert (run.state, run.reason) == ("FAILED", "job_error")
    line = len(TINY_JOB.splitlines()) + 2
    assert re.match(rf"tiny.py, line {line}: KeyError: 'on \d'\n\nTraceback", run.message)
    assert "raise KeyError(f'on {rank}')" in run.message
    assert "scheduler_app" not in run.message


@pytest.mark.parametrize("name", ["../../escape", "/tmp/escape", "a/../../escape", ""])
def test_a_node_cannot_write_or_remove_outside_the_runs_folder(tmp_path, name):
    with pytest.raises(ProtocolError, match="a file outside output_dir"):
        Delivery(tmp_path, [], 9).take(FilePart(name, 1, 0), b"x")
    with pytest.raises(ProtocolError, match="a file outside output_dir"):
        Delivery(tmp_path, [], 9).end(FilesSent(0, [name], [], 0, ""))
    assert not list(tmp_path.iterdir())


def test_a_node_cannot_send_files_that_nobody_asked_for(train_three, settings):
    run = train_three(lying("send([], messages.FilePart('unasked', 0, 0))"))

    assert run.state == "FINISHED"
    assert [error for *_, error in errors(run)] == ["sent FilePart when it was asked for something else"]
    assert not list(settings.ROUNDHOUSE_HOME.rglob("unasked"))


def test_a_node_cannot_make_the_coordinator_allocate_without_bound(train_three):
    huge = "[replace(message.tensors[0], shape=[2**20, 2**20])]"
    run = train_three(lying(f"send([], tensors={huge})", rank=0, kind="Ready", number=0))

    assert run.state == "FINISHED"
    assert "GiB" in run.workers.get(rank=0).message


def test_a_model_that_the_coordinator_cannot_hold_is_its_own_fault(train, monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("5000000")
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    code = "def make_model(): return nn.Sequential(nn.Linear(4, 50_000), nn.Linear(50_000, 3))"  # 1.6 MB

    assert train(code, rounds=1, compress="int8").state == "FINISHED"
    run = train(code, rounds=1, compress="int8", strategy="diloco")
    assert (run.state, run.reason) == ("FAILED", "system_error")
    assert run.message.startswith("The coordinator needs")


def test_fifty_megabytes_of_binary_output_on_both_streams_are_capped_at_both_ends(train):
    code = r"""
        def before_step():
            os.write(1, b"the start\n")
            for _ in range(800):
                for stream in (1, 2):
                    os.write(stream, b"\xff\x00\r" + b"x" * 65533)
            ctypes.CDLL(None).puts(b"the end, from C")
            ctypes.CDLL(None).fflush(None)
    """
    run = train(source("import ctypes, os", code), nodes=1, rounds=1, local_steps=1)

    text = printed(run)
    assert run.state == "FINISHED"
    assert text.startswith("the start\n\ufffd\ufffd\rxxx")
    assert text.endswith("the end, from C\n")
    assert text.count("left out here") == 1
    assert 49 << 20 < len(text.encode()) < 51 << 20


def test_many_rounds_of_a_large_model_leave_memory_and_disk_flat(train, monkeypatch):
    me, seen, spools_made = psutil.Process(), {}, []
    monkeypatch.setattr(merger, "Spool", lambda *given: spools_made.append(Spool(*given)) or spools_made[-1])

    def watch(self, record, honest=DatabaseRecorder.round):
        if record.number in (50, 299):
            spools = (spool.file for spool in spools_made)
            seen[record.number] = (me.memory_info().rss, sum(os.fstat(f.fileno()).st_size for f in spools))
        honest(self, record)

    monkeypatch.setattr(DatabaseRecorder, "round", watch)
    code = """
        def make_model():
            model = nn.Linear(4, 3)
            model.ballast = nn.Parameter(torch.zeros(1_250_000))
            return model
    """
    run = train(code, nodes=1, rounds=300, local_steps=1, eval_every=300)

    assert seen[299][0] - seen[50][0] < 10 * 5e6  # a leak of one model a round would be 250
    assert seen[299][1] == seen[50][1] == 4 * 1_250_015
    assert len(list(run.folder.rglob("*.safetensors"))) == 2
    assert restore(run.folder, run.checkpoints).snapshot.progress.rounds == 300
