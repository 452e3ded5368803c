"""Buffers, counters, and tied, half-precision and frozen tensors."""

import pytest
import torch

from scheduler_app import actions
from tests.training import exported, fresh_model, functions_of, journal, resume, source, tools, warnings

NO_EVALUATION = "def evaluate(): return {}"


def load_strictly(run, code):
    model = fresh_model(functions_of(code), seed=99)
    model.load_state_dict(exported(run), strict=True)
    return model


def test_a_batch_counter_stays_a_scalar_and_takes_the_furthest_count(train):
    code = """
        def make_model():
            return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 4), nn.BatchNorm1d(3), nn.Flatten())

        def compute_loss(model, batch, rank):
            return sum(model(batch[0]).square().mean() for _ in range(3 + 2 * rank))
    """
    run = train(code, rounds=1, local_steps=1)

    counter = exported(run)["2.num_batches_tracked"]
    assert (counter.shape, counter.dtype, counter.item()) == ((), torch.int64, 5)
    load_strictly(run, code)


def test_running_statistics_are_merged_so_eval_mode_matches_a_single_process(train):
    code = """
        inputs, targets = make_data().tensors

        def make_model():
            return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))

        def make_data():
            return torch.utils.data.TensorDataset(inputs + 5, targets)
    """
    run = train(code, rounds=8, local_steps=10, lr=0.3)

    job = functions_of(code)
    model = fresh_model(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(20):
        for inputs, targets in torch.utils.data.DataLoader(job["make_data"](), 64, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    assert exported(run)["0.running_mean"].tolist() == pytest.approx([5] * 4, abs=0.2)
    assert run.result["accuracy"] == pytest.approx(
        job["evaluate"](model.eval(), "cpu")["accuracy"].item(), abs=0.03
    )


BUFFERS = """
    def make_model():
        model = nn.Linear(4, 3)
        model.register_buffer("variance", torch.ones(2))
        model.register_buffer("mask", torch.full((500, 500), -torch.inf).triu())
        model.register_buffer("scratch", torch.zeros(1000), persistent=False)
        model.register_buffer("codes", torch.zeros(3, dtype=torch.int32))
        model.register_buffer("empty", torch.zeros(0, 2))
        return model
"""


def test_outer_momentum_leaves_buffers_alone_and_unchanged_ones_do_not_travel(train):
    code = source(BUFFERS, "def after_step(model): model.variance = torch.full((2,), 0.1)")
    run = train(code, rounds=2, strategy="diloco", outer_warmup=0)

    model = load_strictly(run, code)
    assert model.variance.tolist() == pytest.approx([0.1, 0.1])
    assert model.mask[0, 1] == -torch.inf
    assert run.rounds.first().pulled_bytes == run.rounds.last().pushed_bytes == 2 * 4 * (15 + 2)


def test_other_integer_buffers_come_from_the_heaviest_worker_with_a_warning(train):
    code = """
        def compute_loss(model, batch, rank):
            model.codes.fill_(rank + 1)
            model.variance.fill_(rank * 9 if rank else 1)
            return {"loss": model(batch[0]).mean(), "samples": [1, 2, 1][rank]}
    """
    run = train(source(BUFFERS, code), nodes=3, rounds=1)

    assert exported(run)["codes"].tolist() == [2, 2, 2]
    assert exported(run)["variance"].tolist() == [(1 + 2 * 9 + 18) / 4] * 2
    assert any("disagree on the buffer codes" in text for text in warnings(run))


def test_tied_weights_travel_once_step_once_and_stay_tied(train):
    code = """
        def make_model():
            model = nn.Sequential(nn.Embedding(10, 6), nn.Linear(6, 10, bias=False))
            model[1].weight = model[0].weight
            return model

        def compute_loss(model, batch):
            assert model[1].weight is model[0].weight
            return model[0].weight.sum()
    """
    run = resume(train(source(code, NO_EVALUATION), rounds=2, local_steps=1, lr=0.5), rounds=3)

    assert run.rounds.last().pulled_bytes == 2 * 4 * 60
    start = fresh_model(functions_of(code))[0].weight
    for name in ("0.weight", "1.weight"):
        torch.testing.assert_close(exported(run)[name], start.detach() - 1.5)
    load_strictly(run, code)


def test_half_precision_keeps_its_types_and_no_learning_is_exactly_no_change(train):
    code = """
        def make_model():
            types = (torch.bfloat16, torch.float16, torch.float32)
            model = nn.ParameterList(torch.randn(5, 3).to(dtype) for dtype in types)
            return model.append(torch.randn(3, 5).t())

        def compute_loss(model, batch, rank):
            return sum((weights.float() - rank).square().sum() for weights in model)

        def lr_scale(progress):
            return progress < 0.5
    """
    run = train(source(code, NO_EVALUATION), rounds=2, lr=0.037)

    assert [tensor.dtype for tensor in map(exported(run).get, "012")] == [
        torch.bfloat16,
        torch.float16,
        torch.float32,
    ]
    assert run.rounds.first().delta_norm > 0
    assert run.rounds.last().delta_norm == 0


FROZEN = """
    def make_model():
        model = nn.Sequential(nn.Linear(4, 3), nn.Identity())
        model[1].backbone = nn.Parameter(torch.randn(SIZE), requires_grad=False)
        model[1].adapter = nn.Parameter(torch.zeros(10_000 - 15))
        return model
"""


def test_traffic_follows_the_trainable_weights_and_the_export_is_still_whole(train):
    code = FROZEN.replace("SIZE", "10_000_000")
    run = resume(train(code), rounds=4)

    assert {(merged.pushed_bytes, merged.pulled_bytes) for merged in run.rounds.all()} == {(80_000, 80_000)}
    assert torch.equal(load_strictly(run, code)[1].backbone, fresh_model(functions_of(code))[1].backbone)


def test_frozen_weights_past_the_limit_are_left_out_and_the_export_says_so(train, monkeypatch, tmp_path):
    monkeypatch.setattr("scheduler_app.engine.sessions.weights.MAX_EXPORTED_FROZEN_BYTES", 39)
    run = train(FROZEN.replace("SIZE", "10"))

    assert "left out" in actions.export_model(run, tmp_path / "model")[0]
    assert set(exported(run)) == {"0.weight", "0.bias", "1.adapter"}


def test_a_frozen_parameter_that_differs_is_named(train):
    fault = "plain = make_model\ndef make_model(rank): torch.manual_seed(rank); return plain()"
    run = train(source(FROZEN.replace("SIZE", "10"), fault))

    assert (run.state, run.reason) == ("FAILED", "job_error")
    assert "frozen parameter 1.backbone differs" in run.message


def test_every_worker_starts_from_the_same_bytes_although_make_model_ignores_the_seed(train, tmp_path):
    code = """
        def make_model():
            torch.seed()
            return nn.Linear(4, 3)

        def before_step(model, rank):
            note(rank=rank, weights=model.weight.tolist())
    """
    train(source(tools(tmp_path), code), nodes=3, rounds=1, local_steps=1)

    first, *others = journal(tmp_path)
    assert [entry["weights"] for entry in others] == [first["weights"]] * 2


def test_a_tensor_of_many_chunks_arrives_intact(train):
    code = """
        def make_model():
            return nn.ParameterList([torch.arange(1_300_003.0), torch.arange(5.0)])

        def compute_loss(model, rank):
            return sum((weights * weights.detach()).sum() for weights in model) * rank
    """
    run = train(source(code, NO_EVALUATION), rounds=2, local_steps=1, lr=1)

    assert torch.equal(exported(run)["0"], torch.arange(1_300_003.0) / 4)
    assert torch.equal(exported(run)["1"], torch.arange(5.0) / 4)
