"""Which samples each worker gets."""

from collections import Counter

import pytest
import torch

from scheduler_app.engine.storage.checkpoints import restore
from tests.training import (
    errors,
    exported,
    fresh_model,
    functions_of,
    journal,
    resume,
    source,
    tools,
    warnings,
)

# The model counts, for every id, the share of merged samples that had that id.
COUNTING = """
    def make_model(size=1000):
        return nn.ParameterList([torch.zeros(size)])

    def make_data(size):
        return torch.utils.data.TensorDataset(torch.arange(size))

    def compute_loss(model, batch, rank, epoch):
        note(rank=rank, epoch=epoch, ids=batch[0].tolist())
        return -model[0][batch[0]].sum()

    def evaluate():
        return {}
"""


def ids(entries):
    return [row for entry in entries for row in entry["ids"]]


def test_workers_get_disjoint_samples_that_cover_the_dataset(train, tmp_path):
    train(source(tools(tmp_path), COUNTING), nodes=3, rounds=4, local_steps=3, batch_size=25)
    assert len(set(ids(journal(tmp_path)))) == len(ids(journal(tmp_path))) == 900
    assert {entry["rank"] for entry in journal(tmp_path)} == {0, 1, 2}


def test_each_epoch_has_an_order_of_its_own_that_the_seed_repeats(train, tmp_path):
    for seed in (1, 1, 2):
        code = source(tools(tmp_path), COUNTING)
        train(code, nodes=1, rounds=4, local_steps=4, batch_size=8, seed=seed, params={"size": 64})

    entries = journal(tmp_path)
    epochs = [ids(entries[start : start + 8]) for start in range(0, 48, 8)]
    assert all(sorted(epoch) == list(range(64)) != epoch for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert epochs[0:2] == epochs[2:4] != epochs[4:6]
    assert [entry["epoch"] for entry in entries[:16]] == [0] * 8 + [1] * 8


def test_a_lost_workers_range_is_dealt_again_and_each_id_is_merged_once(train, tmp_path):
    fault = """
        def lr_scale(progress, rank):
            if rank == 1 and progress >= 0.25 and once():
                os.kill(os.getpid(), signal.SIGKILL)
            return 1
    """
    code = source(tools(tmp_path), COUNTING, fault)
    run = train(code, rounds=10, local_steps=2, batch_size=10, lr=1, min_nodes=2, params={"size": 400})

    assert (2, 1, "killed by signal 9 (often for lack of memory)") in errors(run)
    assert len(ids(journal(tmp_path))) > 400
    assert torch.equal(exported(run)["0"], torch.full((400,), 0.5))


def test_by_the_clock_a_fast_worker_does_more_and_no_sample_is_skipped_or_repeated(train, tmp_path):
    code = """
        from scheduler_app.worker.jobs import hook as job_hook
        from scheduler_app.worker.sync import hook
        from types import SimpleNamespace

        now = 0.0
        # Each step takes 1 s, or 4 s on the slow worker.
        hook.time = job_hook.time = SimpleNamespace(monotonic=lambda: now)

        def lr_scale(progress, rank):
            global now
            now += 4 if rank else 1
            note(rank=rank, progress=progress, ids=[])
            return 1
    """
    run = train(source(tools(tmp_path), COUNTING, code), rounds=4, round_seconds=8, batch_size=2)

    assert [merged.steps for merged in run.rounds.all()] == [8 + 2] * 4
    assert [merged.samples for merged in run.rounds.all()] == [20] * 4
    for rank, steps in ((0, 32), (1, 8)):
        seen = [
            entry["progress"] for entry in journal(tmp_path) if entry["rank"] == rank and not entry["ids"]
        ]
        assert seen == [step / steps for step in range(steps)]
    progress = restore(run.folder, run.checkpoints).snapshot.progress
    assert progress.dealt - sum(stop - start for start, stop in progress.returned) == 80


ITERABLE = """
    def make_model():
        return nn.Linear(1, 1)

    def compute_loss(model, batch):
        note(at=batch["at"].tolist()[0])
        return model(torch.ones(1)).sum()

    def evaluate():
        return {}
"""


@pytest.mark.parametrize("arguments", ["epoch, start_step", "epoch"])
def test_an_iterable_goes_on_across_rounds_epochs_and_restarts(train, tmp_path, arguments):
    data = f"""
        start_step = 0

        def make_data({arguments}):
            return ({{"at": torch.tensor([[epoch, step]])}} for step in range(start_step, 5))
    """
    resume(train(source(tools(tmp_path), ITERABLE, data), nodes=1, rounds=4), rounds=6)

    assert [entry["at"] for entry in journal(tmp_path)] == [list(divmod(step, 5)) for step in range(12)]


def test_a_generator_can_split_one_shuffle_by_rank_and_keeps_it_across_a_restart(train, tmp_path):
    data = """
        def make_data(rank, world_size, start_step):
            for index in torch.randperm(12)[rank::world_size][start_step:]:
                yield {"at": index[None]}
    """
    resume(train(source(tools(tmp_path), ITERABLE, data), rounds=1), rounds=3)

    assert sorted(entry["at"] for entry in journal(tmp_path)) == list(range(12))


def test_an_iterable_that_cannot_be_split_gets_one_warning(train):
    run = train(
        "def make_data(): return [(torch.zeros(2, 4), torch.tensor([0, 1]))]\ndef evaluate(): return {}"
    )

    assert Counter("takes no rank" in text for text in warnings(run))[True] == 1


@pytest.mark.parametrize("data", ["[]", "torch.utils.data.TensorDataset(torch.zeros(0, 4), torch.zeros(0))"])
def test_no_data_at_all_stops_the_run_plainly_and_leaves_the_weights(train, data):
    run = train(f"def make_data(rank): return {data}", strategy="diloco", outer_warmup=0)

    assert (run.state, run.reason, run.rounds.count()) == ("FAILED", "job_error", 0)
    assert "samples from make_data" in run.message
    torch.testing.assert_close(exported(run), dict(fresh_model(functions_of()).state_dict()), rtol=0, atol=0)


def test_collate_and_a_loss_dict_with_its_own_count_and_figures(train):
    code = """
        def collate(samples, scale=2):
            return {"pair": (torch.stack([x for x, _ in samples]) * scale, "text"), "n": len(samples)}

        def compute_loss(model, batch, rank):
            loss = model(batch["pair"][0]).mean()
            return {"loss": loss, "samples": torch.tensor(batch["n"] * (1 + 2 * rank)), "rank": rank}
    """
    run = train(code, batch_size=5)

    assert run.rounds.first().samples == 2 * 5 * (1 + 3)
    assert run.metrics.filter(name="train/rank").first().value == 0.75


def test_loader_processes_know_the_epoch_and_start_where_fork_is_not_the_default(train, tmp_path):
    code = """
        torch.multiprocessing.set_start_method("spawn", force=True)  # as on macOS

        def collate(samples, epoch):
            return torch.tensor([epoch]).expand(len(samples))

        def compute_loss(model, batch, epoch):
            note(epochs=[epoch, int(batch[0])])
            return model(torch.ones(4)).sum()
    """
    train(source(tools(tmp_path), code), nodes=1, batch_size=128, loader_workers=1)

    assert [entry["epochs"] for entry in journal(tmp_path)] == [[step // 2] * 2 for step in range(6)]


def test_a_job_may_change_torchs_default_device(train):
    code = """
        model, data = make_model(hidden=2048), make_data()
        torch.set_default_device("meta")  # stands for a GPU

        def make_model(): return model
        def make_data(): return data
        def evaluate(): return {}
    """
    settings = {"nodes": 1, "compress": "int8", "loader_workers": 1}
    moved, plain = train(code, **settings), train(code.replace("meta", "cpu"), **settings)

    torch.testing.assert_close(exported(moved), exported(plain), rtol=0, atol=0)


ONE_BAD_SAMPLE = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))

    def make_data(bad=(77,)):
        inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(1))
        targets = inputs[:, :3].argmax(1)
        inputs[list(bad), 2] = torch.nan
        return torch.utils.data.TensorDataset(inputs, targets)
"""


@pytest.mark.parametrize("workers", [{"nodes": 4}, {"nodes": 1}, {"nodes": 1, "procs": 2}])
def test_a_sample_that_is_nan_is_named_and_costs_one_update_however_often_it_comes(train, workers):
    run = train(ONE_BAD_SAMPLE, rounds=24, local_steps=4, batch_size=8, lr=0.1, max_restarts=0, **workers)

    assert (run.state, run.workers.count()) == ("FINISHED", workers["nodes"])
    assert [error for *_, error in errors(run)] == ["update rejected: not finite"]
    assert warnings(run) == [
        "The loss or gradient is not finite on sample 77 of the Dataset. "
        "That batch is skipped: check the data."
    ]
    assert run.result["accuracy"] > 0.85
    assert all(tensor.isfinite().all() for tensor in exported(run).values())


def test_data_that_is_all_nan_still_fails_the_run(train):
    run = train(ONE_BAD_SAMPLE, params={"bad": list(range(256))})

    assert (run.reason, run.rounds.count()) == ("diverged", 0)


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_resume_with_other_workers_reads_on_in_an_iterable_and_says_so(train, tmp_path, nodes):
    data = """
        def make_data(rank, world_size):
            return [{"at": torch.tensor([index])} for index in range(rank, 100, world_size)]
    """
    run = resume(train(source(tools(tmp_path), ITERABLE, data), rounds=2), rounds=4, nodes=nodes)

    assert sorted(entry["at"] for entry in journal(tmp_path)) == list(range(8 + 4 * nodes))
    assert "number of workers has changed" in warnings(run)[0]
