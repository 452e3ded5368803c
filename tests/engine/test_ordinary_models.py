"""What trains in plain PyTorch trains here, with the same meaning."""

import pytest
import torch
from torch import nn

from scheduler_app import actions
from tests.training import (
    OWN_BATCHES,
    exported,
    fresh_model,
    functions_of,
    journal,
    resume,
    source,
    tools,
    warnings,
)

SHARES = (4 / 14, 10 / 14)  # of OWN_BATCHES


def by_hand(code, steps, *, every=2, lr=0.1):
    """Two plain loops, whose whole state is averaged."""
    jobs = [functions_of(code) for _ in SHARES]
    models, streams = (
        [fresh_model(job) for job in jobs],
        [job["make_data"](rank) for rank, job in enumerate(jobs)],
    )
    for step in range(steps):
        for job, model, stream in zip(jobs, models, streams, strict=True):
            inputs, targets = next(stream)
            model.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            torch.optim.SGD(model.parameters(), lr).step()
            job.get("disturb", lambda *_: None)(model, step + 1)
        if (step + 1) % every == 0:
            states = [model.state_dict() for model in models]
            mean = {
                name: tensor
                if tensor.dtype in (torch.int64, torch.uint8)
                else SHARES[0] * tensor + SHARES[1] * states[1][name]
                for name, tensor in states[0].items()
            }
            for model in models:
                model.load_state_dict(mean)
    return models[0].state_dict()


DISTURBED = """
    def after_step(model, rh_run):
        disturb(model, rh_run.step + 1)
"""
TEACHER = """
    def make_model():
        model = nn.Sequential(nn.Linear(4, 3), nn.Identity())
        model[1].teacher = nn.Linear(4, 3).requires_grad_(False)
        return model

    def disturb(model, step):
        model[1].teacher.weight.data.lerp_(model[0].weight.data, 0.1)
"""
THAWING = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 4096).requires_grad_(False), nn.Tanh(), nn.Linear(4096, 3))

    def disturb(model, step):
        model[0].requires_grad_(step >= 3)
        model[2].requires_grad_(step < 5)
"""
COMPLEX = """
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Parameter(torch.ones(1))
            self.modes = nn.Parameter(torch.randn(3, dtype=torch.cfloat))

        def forward(self, x):
            return self.first * torch.fft.irfft(torch.fft.rfft(x) * self.modes, n=4)

    make_model = lambda: Spectral()
    disturb = lambda *_: None
"""
SHAPED_LATE = """
    class Centred(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.register_buffer("mean", torch.zeros(0))
            self.register_buffer("last", None)

        def forward(self, x):
            self.mean = x.mean(0) if not self.mean.numel() else 0.9 * self.mean + 0.1 * x.mean(0)
            self.last = x[0].clone()
            return super().forward(x - self.mean)

    make_model = lambda: Centred()
    disturb = lambda *_: None
"""
BACKBONE_IN_EVAL = """
    def make_model():
        backbone = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).requires_grad_(False).eval()
        return nn.Sequential(backbone, nn.BatchNorm1d(5), nn.Linear(5, 3))

    disturb = lambda *_: None
"""


@pytest.mark.parametrize(
    "model",
    [TEACHER, THAWING, COMPLEX, SHAPED_LATE, BACKBONE_IN_EVAL],
    ids=[
        "momentum teacher",
        "unfrozen and frozen",
        "complex",
        "buffers shaped late",
        "backbone in eval mode",
    ],
)
def test_it_equals_plain_loops_also_across_a_resume(train, model):
    code = source(OWN_BATCHES, model, DISTURBED)
    run = resume(train(code, rounds=4, lr=0.1, eval_every=1), rounds=5)

    assert run.state == "FINISHED", run.message
    torch.testing.assert_close(exported(run), dict(by_hand(code, 10)), rtol=1e-4, atol=1e-5)


def test_a_layer_travels_only_while_it_trains(train):
    run = train(source(OWN_BATCHES, THAWING, DISTURBED), rounds=5, nodes=1)

    first, second = 4 * 5 * 4096, 4 * (3 * 4096 + 3)
    assert [merged.pulled_bytes for merged in run.rounds.all()] == [
        second,
        second,
        first + second,
        first + second,
        first,
    ]


def test_a_layer_is_unfrozen_under_overlap_and_with_several_processes(train, tmp_path):
    counting = """
        def make_model():
            return nn.ParameterList([torch.zeros(32768), nn.Parameter(torch.zeros(32768), False)])

        def compute_loss(model, batch, rank, rh_run):
            return -(model[0].sum() + model[1].sum() * rank)

        def before_step(model, rank, rh_run):
            note(rank=rank, step=rh_run.step, value=model[1][0].item())

        def evaluate(): return {}
    """
    thaw = "def after_step(model, rh_run): model[1].requires_grad_(rh_run.step >= 9)"
    settings = {
        "overlap": "on",
        "local_steps": 8,
        "rounds": 6,
        "procs": 2,
        "min_nodes": 2,
        "lr": 1,
        "cpus": 0.1,
    }
    run = train(source(tools(tmp_path), counting, thaw), **settings)

    assert run.state == "FINISHED", run.message
    values = [[entry["value"] for entry in journal(tmp_path) if entry["rank"] == rank] for rank in range(4)]
    assert values[0] == values[1] and values[2] == values[3]
    assert exported(run)["0"].unique().tolist() == [48]
    assert exported(run)["1"].unique().tolist() == [38 * 1.5]


def test_parameters_that_only_the_optimizer_knows_are_merged_and_exported_apart(train, tmp_path):
    code = """
        criterion = nn.ParameterDict({"centre": torch.zeros(2)})

        def make_optimizer(model):
            return torch.optim.SGD([*model.parameters(), *criterion.parameters()], 1)

        def compute_loss(model, batch, rank):
            return -criterion["centre"].sum() * (1 + rank)
    """
    run = resume(train(code), rounds=4)

    assert exported(run, extras=True)["criterion.centre"].tolist() == [12, 12]
    fresh_model(functions_of()).load_state_dict(exported(run))
    assert actions.export_model(run, tmp_path / "model") == [
        "Not in this file, but in `export --extras`: criterion.centre."
    ]


def test_several_optimizers_step_and_their_schedulers_go_on_after_a_resume(train, tmp_path):
    code = """
        def make_model():
            table = nn.Embedding(2, 1, sparse=True, _weight=torch.zeros(2, 1))
            return nn.ModuleList([table, nn.Linear(1, 1)])

        def make_optimizer(model):
            global dense
            sparse = torch.optim.SparseAdam(model[0].parameters(), 0.5)
            dense = torch.optim.SGD(model[1].parameters(), 1)
            return [sparse, dense], [torch.optim.lr_scheduler.LambdaLR(dense, lambda step: step)]

        def compute_loss(model, batch, rh_run):
            note(step=rh_run.step, lr=dense.param_groups[0]["lr"])
            rh_run.log(twice=2 * rh_run.step)
            return -model[0](torch.tensor([0])).sum() - model[1].bias.sum()

        def evaluate(rh_run):
            rh_run.log(eval=True, logged=1)
            return {"returned": 2}
    """
    run = resume(train(source(tools(tmp_path), code), nodes=1, rounds=2), rounds=3)

    assert journal(tmp_path) == [{"step": step, "lr": step} for step in range(6)]
    assert exported(run)["0.weight"].flatten().tolist() == pytest.approx([3, 0], abs=1e-4)
    assert list(run.metrics.filter(name="train/twice").order_by("round").values_list("value", flat=True)) == [
        1,
        5,
        9,
    ]
    assert run.result == {"logged": 1, "returned": 2}
    assert warnings(run) == ["Worker 0 goes on at step 4, and its optimizer starts afresh."]


def test_lazy_modules_extra_state_a_model_in_eval_mode_and_a_schedule_free_optimizer(train):
    code = """
        class Counting(nn.Identity):
            calls = 0

            def forward(self, x):
                self.calls += self.training
                return x

            get_extra_state = lambda self: {"calls": self.calls}
            set_extra_state = lambda self, state: setattr(self, "calls", state["calls"])

        class Free(torch.optim.SGD):
            def train(self): self.trains = True
            def step(self): return self.trains and super().step()

        def make_model():
            return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), Counting(), nn.Linear(5, 3)).eval()

        def make_optimizer(model):
            return Free(model.parameters(), 0.1)

        def evaluate(model):
            return {"calls": model[2].calls}
    """
    run = resume(train(code), rounds=4)

    assert (exported(run)["0.weight"].shape, exported(run)["1.num_batches_tracked"]) == ((5, 4), 8)
    assert run.result == {"calls": 8}


STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([{"x": torch.zeros(4), "y": torch.tensor(1)}] * 99)

    def make_data(rank): return Stream()
    def compute_loss(model, batch): return {"loss": model(batch["x"]).sum(), "rows": batch["y"].numel()}
"""
COLUMNS = "def compute_loss(model, batch): return {'loss': model[0].bias.sum(), 'rows': len(batch[1])}\n"
SCENES = "[(torch.zeros(3, 8 + i % 5, 9), {'boxes': torch.zeros(i % 3, 4)}) for i in range(64)]"


@pytest.mark.parametrize(
    ("code", "rows"),
    [
        (source(STREAM, "collate = torch.utils.data.default_collate"), 16),
        (f"{COLUMNS}def make_data(): return {SCENES}\ndef collate(samples): return tuple(zip(*samples))", 16),
        (f"{COLUMNS}def make_data(rank): return [tuple(zip(*{SCENES}[:6]))]", 6),
        (
            f"{COLUMNS}def make_data(rank):\n"
            " return torch.utils.data.DataLoader(range(70), 7, collate_fn=collate)\n"
            "def collate(samples): return torch.zeros(50, len(samples)), samples",
            7,
        ),
        (
            f"{COLUMNS}def make_data(rank): yield collate([0] * 5)\n"
            "def collate(rows): return torch.tensor(rows), rows",
            5,
        ),
    ],
    ids=["stream of samples", "detection", "own detection batches", "time first", "collates by itself"],
)
def test_samples_are_batched_and_counted_whatever_their_shape(train, code, rows):
    run = train(source(code, "def evaluate(): return {}"), rounds=1, nodes=1, batch_size=16)

    assert (run.rounds.get().samples, run.metrics.get(name="train/rows").value) == (2 * rows, rows)


def test_a_stream_that_nothing_batches_and_a_replay_of_the_same_samples_are_warned_of(train):
    first = train(source(STREAM, "def evaluate(): return {}"), rounds=1, nodes=1)

    assert warnings(first)[0].startswith("batch-size has no effect")
    assert (
        "the same samples in the same order" in warnings(train(rounds=1, nodes=1, init_from=first.label))[0]
    )
    assert warnings(train(rounds=1, nodes=1, init_from=first.label, seed=1)) == []


def test_any_file_name_its_own_pickles_and_pythonpath_work_in_a_spawned_loader(
    train, write_job, tmp_path, monkeypatch
):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "lab_config.py").write_text("ROWS = 6")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    code = """
        import pickle, lab_config

        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: lab_config.ROWS
            __getitem__ = lambda self, index: (torch.zeros(4), 1)

        def make_data(rank):
            rows = pickle.loads(b"c__main__\\nRows\\n)R.")
            return torch.utils.data.DataLoader(rows, 3, num_workers=1, multiprocessing_context="spawn")

        def evaluate(): return {}
    """
    job = actions.snapshot(write_job(code, name="train-net.v2.py"))
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setattr(actions, "snapshot", lambda _: job)

    assert train(rounds=1, nodes=1).rounds.get().samples == 6
