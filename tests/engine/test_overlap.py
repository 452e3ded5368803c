"""Fragments are merged while training goes on."""

import copy
import re

import pytest
import torch
from torch import nn

from scheduler_app import actions
from scheduler_app.engine.core.ledger import LONGEST_STRETCH
from scheduler_app.engine.storage import checkpoints
from scheduler_app.engine.storage.checkpoints import restore
from scheduler_app.models import JobRun
from tests.support import until
from tests.training import (
    OWN_BATCHES,
    errors,
    exported,
    fresh_model,
    functions_of,
    in_background,
    journal,
    resume,
    source,
    tools,
    warnings,
)

ON = {"overlap": "on", "local_steps": 8, "cpus": 0.1}
# Two tensors of 8 blocks of 2,048, so that each of the 8 fragments is a quarter of one.
TWO_TENSORS = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 4096, bias=False), nn.Tanh(), nn.Linear(4096, 4, bias=False))
"""
# A merge goes into the model when the worker may go no further without it, however early it came.
FIXED_DELAY = """
    from scheduler_app.worker.sync.leader import Leader

    def take_news(self, honest=Leader.take_news):
        replica = self.replica
        due = lambda: (part for part in replica.parts if part.interval <= self.protocol.current.number - 4)
        replica.apply_merges = lambda: list(map(replica._apply_merge, due()))
        honest(self)

    Leader.take_news = take_news
"""


def int8(values):
    blocks = values.view(-1, 256)
    exact = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-100)
    rounded = exact.bfloat16()
    scale = torch.where(
        rounded < exact, rounded.nextafter(torch.tensor(torch.inf).bfloat16()), rounded
    ).float()
    return ((blocks / scale).round() * scale).view(-1)


def plain_overlap(job, ranks, *, rounds, lr, squeeze, outer):
    """Intervals of two steps. Fragment i % 8 leaves after interval i, and is back three intervals later."""
    first = fresh_model(job)
    models, streams = [copy.deepcopy(first) for _ in ranks], [job["make_data"](rank) for rank in ranks]
    local = [nn.utils.parameters_to_vector(model.parameters()).detach() for model in models]
    theta = local[0].clone()
    base, velocity, residuals = theta.clone(), torch.zeros_like(theta), torch.zeros(len(ranks), len(theta))
    shares = torch.tensor([4.0 + 6 * rank for rank in ranks]) / sum(4 + 6 * rank for rank in ranks)
    flying, merged_in, last = {}, [-1] * 8, 8 * rounds - 1

    def land(interval):
        if interval in flying:
            part, sent = flying.pop(interval)
            for weights, theirs in zip(local, sent, strict=True):
                weights[part] += base[part] - theirs

    for interval in range(last + 1):
        land(interval - 4)
        for model, weights, stream in zip(models, local, streams, strict=True):
            for _ in range(2):
                nn.utils.vector_to_parameters(weights, model.parameters())
                inputs, targets = next(stream)
                gradients = torch.autograd.grad(
                    nn.functional.cross_entropy(model(inputs), targets), model.parameters()
                )
                weights -= lr * nn.utils.parameters_to_vector(gradients)
        for earlier in list(flying) if interval == last else ():
            land(earlier)
        for fragment in range(8) if interval == last else [interval % 8]:
            part = slice(4096 * fragment, 4096 * (fragment + 1))
            sent = torch.stack([weights[part] for weights in local])
            changes = base[part] - sent + residuals[:, part]
            coded = torch.stack([squeeze(change) for change in changes])
            residuals[:, part], mean = changes - coded, shares @ coded
            rate, momentum = outer(interval // 8, 2 * (interval + 1))
            share, merged_in[fragment] = (interval - merged_in[fragment]) / 8, interval
            ahead = mean + share * momentum * velocity[part]
            velocity[part] = (1 - share) * velocity[part] + ahead
            theta[part] -= rate * (mean + momentum * ahead)
            base[part] += squeeze(theta[part] - base[part])
            flying[interval] = part, sent
    return theta


def rising(round, step):
    risen = min(1, (round + 1) / 30, step / 700)
    return 1 - 0.2 * risen, 0.75 * risen


@pytest.mark.parametrize(
    ("strategy", "compress", "tolerance"),
    [("average", "none", 1e-5), ("diloco", "none", 1e-5), ("diloco", "int8", 2e-3)],
)
def test_with_a_fixed_delay_it_equals_the_rule_written_out(train, strategy, compress, tolerance):
    code = source(OWN_BATCHES, TWO_TENSORS)
    settings = ON | {"nodes": 3, "min_nodes": 3, "rounds": 4, "local_steps": 16, "lr": 0.002}
    run = train(source(code, FIXED_DELAY), strategy=strategy, compress=compress, **settings)

    job = functions_of(code)
    squeeze, outer = (
        int8 if compress == "int8" else torch.clone,
        rising if strategy == "diloco" else lambda *_: (1, 0),
    )
    expected = plain_overlap(job, range(3), rounds=4, lr=0.002, squeeze=squeeze, outer=outer)
    start = nn.utils.parameters_to_vector(fresh_model(job).parameters())
    ours = torch.cat([exported(run)[name].view(-1) for name in ("0.weight", "2.weight")])
    assert (ours - expected).norm() < tolerance * (expected - start).norm()
    assert [(merged.steps, merged.samples, merged.survivors) for merged in run.rounds.all()] == [
        (48, 480, 3)
    ] * 4
    assert [run.events.filter(kind=kind).count() for kind in ("train", "pull", "round_end")] == [12, 12, 4]


# Each step adds 1 to the worker's own column of the weights, so the model shows whose work it holds.
COLUMNS = """
    def make_model():
        return nn.ParameterList([torch.zeros(8192, 4)])

    def make_data():
        return torch.utils.data.TensorDataset(torch.arange(100_000))

    def compute_loss(model, batch, rank):
        time.sleep(0.005)
        return -model[0][:, rank].sum()

    def evaluate(model):
        return {"first": model[0][:, 0].mean()}
"""
COUNTED = ON | {"lr": 1, "batch_size": 1}


def rounds_done(run):
    return JobRun.find(run.label).rounds_done


def test_the_others_go_on_while_one_stalls_and_its_work_still_arrives(transactional_db, write_job, tmp_path):
    stalling = """
        def lr_scale(progress, rank):
            if rank and once("stalled"):
                return 1000  # all that it will ever add
            if rank:
                once("held")
                wait_for("go")
                once("woke")
            else:  # if it were hurried in its first step, the other would send that step at once
                wait_for("woke" if progress > 0.5 else "held")
            return 0 if rank else 1
    """
    job = write_job(source(tools(tmp_path), COLUMNS, stalling))
    with in_background(job, rounds=10, **COUNTED | {"local_steps": 16}) as run:
        until(lambda: rounds_done(run) >= 4)
        (tmp_path / "go").touch()

    assert (run.state, run.workers.count(), errors(run)) == ("FINISHED", 2, [])
    assert [merged.survivors for merged in run.rounds.all()][:4] == [1] * 4
    # Its share of a merge is at least one sample beside the other's 32, and at most all of it, stretched.
    theirs = exported(run)["0"][:, 1]
    assert theirs.min() >= 1000 / 33.01 and theirs.max() <= 1000 * LONGEST_STRETCH


def test_one_whose_link_stood_still_for_many_rounds_carries_on_alone(train, tmp_path):
    """It spends its data on the intervals that it hears of late, and has none for those that are open."""
    code = """
        def lr_scale(progress, rank):
            if rank and once():
                note(supervisor=os.getppid())
                os.kill(os.getppid(), signal.SIGSTOP)
                once("stopped")
            if not rank:
                wait_for("stopped")
            if not rank and progress > 0.7:
                os.kill(json.loads((SCRATCH / "journal").read_text())["supervisor"], signal.SIGCONT)
                os._exit(1)
            return 1
    """
    run = train(source(tools(tmp_path), COLUMNS, code), rounds=30, compress="int8", max_restarts=0, **COUNTED)

    assert (run.state, run.rounds.count()) == ("FINISHED", 30), run.message
    assert {rank for _, rank, _ in errors(run)} == {0}


def test_an_evaluation_stops_one_worker_and_best_keeps_the_weights_that_it_scored(
    transactional_db, write_job, tmp_path
):
    slow = """
        def evaluate(model):
            if once("evaluating"):
                wait_for("go")
            return {"sum": model[0].double().sum()}

        def lr_scale(progress):
            if progress > 0.6:
                wait_for("go")
            return 1
    """
    job = write_job(source(tools(tmp_path), COLUMNS, slow))
    with in_background(job, rounds=10, eval_every=2, best="sum:min", compress="int4", **COUNTED) as run:
        until(lambda: rounds_done(run) >= 5)
        assert not run.metrics.filter(name="eval/sum").exists()
        (tmp_path / "go").touch()

    first, *_, last = run.metrics.filter(name="eval/sum").order_by("round")
    assert (first.round, last.round) == (1, 9)
    assert exported(run, best=True)["0"].double().sum() == first.value
    assert exported(run)["0"].double().sum() == last.value
    assert [event.bytes for event in run.events.filter(kind="evaluate")][::-1][:2] == [4 * 8192 * 4, 0]


@pytest.mark.parametrize("compress", ["none", "int8"])
def test_a_worker_that_dies_in_mid_fragment_is_replaced_behind_the_others(
    transactional_db, write_job, tmp_path, compress
):
    dying = """
        from scheduler_app.worker.channel import Channel

        def send(channel, message, data=(), honest=Channel.send):
            if getattr(message, "train_id", 0) > 40 and once():
                honest(channel, message, [b"half"])
                os._exit(1)
            honest(channel, message, data)

        Channel.send = send
        is_replacement = (SCRATCH / "fault").exists()

        def lr_scale(progress):
            if is_replacement:
                once("first step") or once("second step") or once("joined")
            elif progress > 0.7:
                wait_for("joined")
            return 1
    """
    job = write_job(source(tools(tmp_path), COLUMNS, dying))
    with in_background(job, nodes=3, rounds=30, compress=compress, **COUNTED) as run:
        pass

    assert (run.state, run.workers.count()) == ("FINISHED", 4)
    assert [error for *_, error in errors(run)] == ["update cut off: exited with status 1"]
    assert run.rounds.last().survivors == 3
    progress = restore(run.folder, run.checkpoints).snapshot.progress
    trained = progress.dealt - sum(stop - start for start, stop in progress.returned)
    assert trained == progress.samples
    # What the lost worker had got into only some fragments, less than a round, was trained twice.
    assert 0 <= sum(merged.samples for merged in run.rounds.all()) - trained < 8


def test_a_checkpoint_holds_whole_rounds_and_a_stopped_run_ends_where_an_unbroken_one_does(
    transactional_db, write_job, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    held = """
        def lr_scale(progress):
            if progress > 0.2:
                wait_for("saved")
            if progress > 0.56:  # in the middle of a round
                once("held")
                wait_for("go")
            return 1
    """
    with in_background(
        write_job(source(tools(tmp_path), COLUMNS, held)), nodes=1, rounds=10, **COUNTED
    ) as run:
        until(lambda: JobRun.find(run.label).checkpoints)
        (tmp_path / "saved").touch()
        until((tmp_path / "held").exists)
        until(lambda: rounds_done(run) == 5)
        actions.stop(JobRun.named(run.label))

    saved = run.checkpoints[0]["rounds"]
    by_fragment = exported(run)["0"][::1024, 0].tolist()
    assert by_fragment == [max(0, 8 * saved - 7 + fragment) * bool(saved) for fragment in range(8)]
    (tmp_path / "go").touch()
    run = resume(run)
    assert [merged.number for merged in run.rounds.all()] == list(range(10))
    assert exported(run)["0"][-1, 0] == 80


def test_one_worker_trains_as_it_would_alone_with_odd_tensors_buffers_and_a_loader(train):
    code = """
        def make_model():
            model = nn.Sequential(nn.Linear(4, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 16))
            model[2].weight = nn.Parameter(model[2].weight.detach().t().contiguous().t())
            return model
    """
    settings = ON | {"nodes": 1, "rounds": 4, "loader_workers": 1, "eval_every": 1}
    overlapped, blocking = train(code, **settings), train(code, **settings | {"overlap": "off"})

    torch.testing.assert_close(exported(overlapped), exported(blocking), rtol=1e-4, atol=1e-5)
    assert exported(overlapped)["1.num_batches_tracked"] == 32


def test_extra_state_that_is_handed_out_as_a_copy_takes_the_merges(train, tmp_path):
    code = """
        class Leveled(nn.Linear):
            level = 0.0
            get_extra_state = lambda self: torch.tensor([self.level])
            set_extra_state = lambda self, state: setattr(self, "level", state.item())

        def make_model():
            return Leveled(4, 4096)

        def compute_loss(model, batch, rank, rh_run):
            model.level += 4 * rank * (rh_run.step == 0)
            note(rank=rank, level=model.level)
            return model.weight.sum()
    """
    train(source(tools(tmp_path), code), nodes=2, min_nodes=2, rounds=3, **ON)

    assert {entry["rank"]: entry["level"] for entry in journal(tmp_path)} == pytest.approx({0: 2, 1: 2})


def test_half_precision_weights_that_do_not_learn_do_not_drift(train):
    code = """
        def make_model():
            return nn.ParameterList([torch.randn(40_000).bfloat16()])

        def compute_loss(model, batch, rank):
            return (model[0].float() - rank).square().sum()

        def lr_scale(progress):
            return progress < 0.2

        def evaluate(): return {}
    """
    run = train(code, rounds=8, lr=0.037, min_nodes=2, **ON)

    assert run.rounds.first().delta_norm > 0
    assert run.rounds.last().delta_norm == 0


def test_the_processes_of_a_worker_keep_the_same_weights(train, tmp_path):
    noting = """
        steps = 0

        def before_step(model, rank):
            global steps
            note(rank=rank, step=(steps := steps + 1), sum=model[0].weight.double().sum().item())
    """
    run = train(
        source(tools(tmp_path), OWN_BATCHES, TWO_TENSORS, noting),
        procs=2,
        compress="int8",
        eval_every=1,
        **ON,
    )

    sums = {rank: [entry["sum"] for entry in journal(tmp_path) if entry["rank"] == rank] for rank in range(4)}
    assert run.state == "FINISHED"
    assert sums[0] == sums[1] != sums[2] == sums[3]


def test_a_nan_sample_is_skipped_here_too(train):
    bad = """
        def make_data():
            inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(1))
            targets = inputs[:, :3].argmax(1)
            inputs[177, 2] = torch.nan
            return torch.utils.data.TensorDataset(inputs, targets)
    """
    run = train(source(TWO_TENSORS, bad), rounds=12, batch_size=4, lr=0.003, compress="int8", **ON)

    assert (run.state, run.workers.count()) == ("FINISHED", 2)
    assert "not finite on sample 177 " in warnings(run)[0]
    assert run.result["accuracy"] > 0.8


def test_a_base_that_went_wrong_is_sent_again_whole(train, tmp_path):
    spoiling = """
        from scheduler_app.worker.sync.replica import Replica

        def receive_base(self, channel, message, honest=Replica.receive_base):
            if message.interval == 11 and once():
                self.parts[message.fragment].base[0] += 1e-3
            return honest(self, channel, message)

        Replica.receive_base = receive_base
    """
    run = train(source(tools(tmp_path), COLUMNS, spoiling), rounds=5, min_nodes=2, compress="int8", **COUNTED)

    assert "got them whole" in warnings(run)[0]
    assert (exported(run)["0"][:, :2] - 20).abs().max() < 0.1


def test_with_steps_alone_rounds_grow_to_hide_a_slow_link_and_every_step_is_taken(train, tmp_path):
    slow_link = """
        from scheduler_app.worker.sync.replica import Replica

        def receive_base(self, channel, message, honest=Replica.receive_base):
            time.sleep(0.15 * (message.interval >= 0))
            return honest(self, channel, message)

        Replica.receive_base = receive_base

        def lr_scale(progress, rank):
            note(rank=rank, progress=progress)
            return 1
    """
    code = source(tools(tmp_path), COLUMNS, slow_link)
    run = train(code, steps=601, min_nodes=2, **COUNTED | {"local_steps": None})

    picked = re.search(
        r"Rounds are now (\d+) steps long, which is what the link can hide", str(warnings(run))
    )
    assert picked and max(merged.steps for merged in run.rounds.all()) > 2 * 8
    assert sum(merged.steps for merged in run.rounds.all()) == 2 * 601
    assert [entry["progress"] for entry in journal(tmp_path) if entry["rank"]] == pytest.approx(
        [step / 601 for step in range(601)]
    )
    assert exported(run)["0"][:, :2].unique().tolist() == [601 / 2]


def test_patience_ends_it_early_with_every_step_in_the_model(train, tmp_path):
    run = train(
        source(tools(tmp_path), COLUMNS),
        nodes=1,
        rounds=500,
        eval_every=1,
        best="first:min",
        patience=2,
        **COUNTED,
    )

    assert "patience" in run.message and run.rounds_done < 500
    assert exported(run)["0"][:, 0].unique().tolist() == [sum(merged.steps for merged in run.rounds.all())]


@pytest.mark.parametrize("overlap", ["on", "off"])
def test_the_account_covers_every_second_of_every_worker_and_every_byte(train, tmp_path, overlap):
    clocked = """
        def lr_scale(progress):
            note(stepped=time.time())
            return 1

        def evaluate():
            began = time.time()
            time.sleep(0.3)
            note(evaluated=time.time() - began)
            return {}
    """
    settings = COUNTED | {"overlap": overlap, "rounds": 6, "eval_every": 3, "min_nodes": 2}
    run = train(source(tools(tmp_path), COLUMNS, clocked), **settings)

    seconds, entries = run.account["seconds"], journal(tmp_path)
    first_step = min(entry["stepped"] for entry in entries if "stepped" in entry)
    evaluated = [entry["evaluated"] for entry in entries if "evaluated" in entry]
    last_evaluation = run.events.filter(kind="evaluate").last().time
    began = run.events.filter(kind="round_start").first().time
    # The bounds come from the job's own clock, so they hold however slow this machine is.
    assert last_evaluation - first_step <= sum(seconds.values()) <= 2 * (run.ended_at.timestamp() - began)
    assert seconds["train"] >= 2 * 48 * 0.005
    assert seconds["evaluate"] >= sum(evaluated) + (sum(evaluated) if overlap == "off" else evaluated[-1])
    model, moved = 4 * 8192 * 4, run.account["bytes"]
    assert moved["evaluation"] == model * (2 if overlap == "off" else 1)
    assert moved["first weights"] == model * (3 if overlap == "off" else 1)
    assert moved["updates"] == 2 * model * (6 + 7 / 8 * (overlap == "on"))
    assert (run.steps_done, moved["messages"] > 0) == (48, True)
