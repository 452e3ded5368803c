"""Workers of several processes, against one process on all their batches."""

import pytest
import torch
from torch import nn

from scheduler_app.errors import BadInput
from scheduler_app.reports.exports.ray_train import train_runs
from scheduler_app.reports.tables import processes_table
from scheduler_app.spec.settings import Settings
from tests.support import is_alive
from tests.training import (
    OWN_BATCHES,
    assert_same_weights,
    errors,
    exported,
    exported_bytes,
    fresh_model,
    functions_of,
    journal,
    resume,
    source,
    tools,
)

MOMENTUM = """
    def make_optimizer(model, lr):
        return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
"""


@pytest.mark.parametrize("accumulate", [1, 3])
def test_two_processes_equal_one_on_both_their_unequal_batches(train, accumulate):
    settings = {"rounds": 3, "local_steps": 4, "lr": 0.2, "accumulate": accumulate}
    run = train(source(OWN_BATCHES, MOMENTUM), nodes=1, procs=2, **settings)

    job = functions_of(source(OWN_BATCHES, MOMENTUM))
    model, streams = fresh_model(job), [job["make_data"](rank) for rank in range(2)]
    optimizer, losses = job["make_optimizer"](model, 0.2), []
    for _ in range(3 * 4):
        batches = [next(stream) for stream in streams for _ in range(accumulate)]
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(inputs), targets))
        losses[-1].backward()
        optimizer.step()
    assert_same_weights(run, model)
    last = run.rounds.last()
    assert (last.workers, last.steps, last.samples) == (1, 4, 4 * accumulate * (4 + 10))
    assert last.loss == pytest.approx(sum(losses[-4:]).item() / 4, rel=1e-5)
    assert last.pulled_bytes == last.pushed_bytes == 4 * sum(weight.numel() for weight in model.parameters())


def test_a_process_may_skip_its_batch_with_a_constant_loss(train):
    skipping = """
        def compute_loss(model, batch, rank):
            if rank:
                return {"loss": torch.tensor(0.0, requires_grad=True), "samples": 0}
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
    """
    job, settings = source(OWN_BATCHES, skipping), {"nodes": 1, "rounds": 2, "local_steps": 2, "lr": 0.2}
    torch.testing.assert_close(exported(train(job, procs=2, **settings)), exported(train(job, **settings)))


def test_a_dataset_trains_as_it_would_with_twice_the_batch(train):
    grouped = train(nodes=2, procs=2, rounds=3, local_steps=5, batch_size=4, lr=0.2)
    plain = train(nodes=2, rounds=3, local_steps=5, batch_size=8, lr=0.2)

    torch.testing.assert_close(exported(grouped), exported(plain), rtol=1e-5, atol=2e-6)
    rows = [[cell.value for cell in row.cells] for row in processes_table(grouped).rows]
    assert [(row[0], *row[3:6]) for row in rows] == [
        (f"{grouped}.{rank // 2}", rank, rank, 0) for rank in range(4)
    ]
    assert len({row[6] for row in rows}) == 4
    described = train_runs()["train_runs"][1]["workers"]
    assert [(entry["world_rank"], entry["pid"]) for entry in described] == [(row[3], row[6]) for row in rows]
    assert not processes_table(plain).rows


def test_by_the_clock_every_process_takes_as_many_steps_on_samples_of_its_own(train, tmp_path):
    job = """
        def make_data():
            return torch.utils.data.TensorDataset(torch.arange(100_000))

        def compute_loss(model, batch, rank, world_size):
            note(rank=rank, world_size=world_size, samples=batch[0].tolist())
            time.sleep(0.01 * rank)
            return model[0](torch.ones(4)).square().sum()  # the other layers get no gradient

        def evaluate(model, rank):
            return {"rank": rank}
    """
    settings = {"rounds": 3, "round_seconds": 0.1, "batch_size": 2, "loader_workers": 1}
    run = train(source(tools(tmp_path), job), nodes=1, procs=2, **settings)

    entries = journal(tmp_path)
    seen = [sample for entry in entries for sample in entry["samples"]]
    assert len(seen) == len(set(seen)) == sum(merged.samples for merged in run.rounds.all())
    steps = sum(merged.steps for merged in run.rounds.all())
    assert (
        sorted((entry["rank"], entry["world_size"]) for entry in entries)
        == [(0, 2)] * steps + [(1, 2)] * steps
    )
    assert run.result == {"rank": 0}


@pytest.mark.parametrize("victim", [0, 1])
def test_one_dead_process_loses_the_worker_and_its_restart_carries_on_exactly(train, tmp_path, victim):
    fault = f"""
        steps = 0

        def before_step(model, rank):
            global steps
            steps += 1
            if rank == {victim} and steps == 5 and once():
                os.kill(os.getpid(), signal.SIGKILL)
    """
    job = source(tools(tmp_path), OWN_BATCHES, fault)
    run = train(job, nodes=1, procs=2, rounds=4, local_steps=3)
    unharmed = resume(train(job, nodes=1, procs=2, rounds=2, local_steps=3), rounds=4)

    lost, restarted = run.workers.all()
    assert (run.state, lost.reason, lost.exit_code, restarted.state) == ("FINISHED", "died", -9, "FINISHED")
    assert not any(map(is_alive, [lost.pid, *lost.follower_pids]))
    assert [error for _, rank, error in errors(run) if rank == 0] == [lost.message]
    assert exported_bytes(run) == exported_bytes(unharmed)


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ("def after_step(model, rank):\n    assert rank == 0, 'only the second'", "only the second"),
        ("def make_data(rank):\n    return [(torch.ones(1, 4), torch.tensor([0]))][rank:]", "rank 1"),
        (
            "def make_data(rank):\n    return torch.utils.data.TensorDataset(torch.ones(rank))",
            "length differs",
        ),
    ],
)
def test_a_fault_in_a_follower_is_the_runs_message(train, job, said):
    run = train(job, nodes=1, procs=2)

    assert (run.state, run.reason) == ("FAILED", "job_error")
    assert said in run.message


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"gpus": 4, "procs": 2}, "leave procs out"),
        ({"backend": "vast", "budget": 1, "procs": 2}, "set gpus to 2"),
        ({"backend": "vast", "budget": 1, "gpus": 2, "gpu_count": 3}, "multiple of gpus"),
    ],
)
def test_processes_that_do_not_match_the_gpus_are_refused(given, said):
    with pytest.raises(BadInput, match=said):
        Settings.parse(given)
