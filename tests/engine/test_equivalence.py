"""Real runs against the same training written out in plain PyTorch."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.training import (
    OWN_BATCHES,
    assert_same_weights,
    exported,
    exported_bytes,
    fresh_model,
    functions_of,
    journal,
    resume,
    source,
    tools,
)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def plain_rounds(job, ranks, *, rounds, steps, lr, outer=None, skip=lambda round, rank: False):
    """Yields the merged model, its change and the mean loss after each round."""
    model = fresh_model(job)
    streams = {rank: job["make_data"](rank) for rank in ranks}
    outer = outer and outer(model)
    for number in range(rounds):
        results = []
        for rank in ranks:
            if skip(number, rank):
                continue
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), lr=lr)
            samples, loss_sum = 0, 0.0
            for _ in range(steps):
                inputs, targets = next(streams[rank])
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(local(inputs), targets)
                loss.backward()
                optimizer.step()
                samples, loss_sum = samples + len(inputs), loss_sum + loss.item() * len(inputs)
            results.append((flat(local), samples, loss_sum))
        total = sum(samples for _, samples, _ in results)
        before, mean = flat(model), sum(weights * samples for weights, samples, _ in results) / total
        if not (outer and outer(number, before - mean)):
            nn.utils.vector_to_parameters(mean, model.parameters())
        yield model, flat(model) - before, sum(loss for *_, loss in results) / total


def test_workers_equal_the_sample_weighted_mean_round_after_round(train):
    run = train(OWN_BATCHES, nodes=3, rounds=5, local_steps=3, lr=0.3)

    expected = plain_rounds(functions_of(OWN_BATCHES), range(3), rounds=5, steps=3, lr=0.3)
    for record, (model, change, loss) in zip(run.rounds.all(), expected, strict=True):
        assert (record.workers, record.survivors, record.samples) == (3, 3, 3 * (4 + 10 + 16))
        assert record.pushed_bytes == record.pulled_bytes == 3 * 4 * len(change)
        assert record.weight_norm == pytest.approx(flat(model).norm().item(), rel=1e-5)
        assert record.delta_norm == pytest.approx(change.norm().item(), rel=1e-4)
        assert record.loss == pytest.approx(loss, rel=1e-5)
    assert_same_weights(run, model)


def test_diloco_equals_torchs_nesterov_sgd_after_its_warm_up(train):
    def outer(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.8, momentum=0.6, nesterov=True)

        def step(number, gradient):
            if number < 2:
                return False
            sizes = [parameter.numel() for parameter in model.parameters()]
            for parameter, part in zip(model.parameters(), gradient.split(sizes), strict=True):
                parameter.grad = part.view_as(parameter)
            optimizer.step()
            return True

        return step

    run = train(OWN_BATCHES, rounds=6, lr=0.2, strategy="diloco", outer_warmup=2)

    *_, (model, _, _) = plain_rounds(
        functions_of(OWN_BATCHES), range(2), rounds=6, steps=2, lr=0.2, outer=outer
    )
    assert_same_weights(run, model)


ADAM_WITH_SCHEDULE = """
    import math

    def make_optimizer(model, lr):
        global optimizer
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": lr / 2}]
        optimizer = torch.optim.Adam(groups, lr=lr)
        return optimizer

    def lr_scale(progress):
        return 0.1 + 4.5 * progress if progress < 0.2 else math.cos(progress - 0.2)

    def before_step(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    def after_step(model):
        note(lr=optimizer.param_groups[0]["lr"], step=int(optimizer.state[model[0].weight]["step"]))
"""


def test_one_worker_equals_ordinary_training_with_adam_and_a_schedule(train, tmp_path):
    code = source(tools(tmp_path), OWN_BATCHES, ADAM_WITH_SCHEDULE)
    run = train(code, nodes=1, rounds=5, local_steps=4, lr=0.02)

    job = functions_of(code)
    model, batches = fresh_model(job), job["make_data"](0)
    optimizer = job["make_optimizer"](model, 0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: job["lr_scale"](step / 20))
    rates = []
    for _ in range(20):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        schedule.step()

    assert_same_weights(run, model)
    assert [entry["lr"] for entry in journal(tmp_path)] == pytest.approx(rates)
    assert [entry["step"] for entry in journal(tmp_path)] == list(range(1, 21))
    logged = run.metrics.filter(name="train/lr").order_by("round").values_list("value", flat=True)
    assert list(logged) == pytest.approx(rates[3::4])


def test_accumulate_equals_the_larger_batch(train):
    small = train(batch_size=8, accumulate=4, lr=0.3)
    large = train(batch_size=32, lr=0.3)

    torch.testing.assert_close(exported(small), exported(large), rtol=1e-5, atol=1e-6)
    assert small.rounds.first().samples == large.rounds.first().samples == 2 * 2 * 32


def test_accumulate_weighs_unequal_batches_by_their_samples(train):
    code = """
        def make_data(sizes=(2, 7, 3)):
            inputs = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))
            return [(part, part[:, :3].argmax(1)) for part in inputs.split(list(sizes))]

        def evaluate(model):
            return {}
    """
    parts = train(code, nodes=1, accumulate=3, lr=0.3)
    whole = train(code, nodes=1, params={"sizes": "12,"}, lr=0.3)

    torch.testing.assert_close(exported(parts), exported(whole), rtol=1e-5, atol=1e-6)


DROPOUT = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.3), nn.BatchNorm1d(64), nn.Linear(64, 3))
"""
SHUFFLING_LOADER = """
    dataset = make_data()

    def make_data(rank, world_size):
        own = torch.utils.data.Subset(dataset, range(rank, 40, world_size))
        return torch.utils.data.DataLoader(own, batch_size=4, shuffle=True)

    def evaluate(model):
        return {"noise": torch.rand(())}
"""


def test_the_same_seed_gives_the_same_bytes_and_another_seed_others(train):
    first, again, other = (train(DROPOUT, seed=seed) for seed in (5, 5, 6))

    assert exported_bytes(first) == exported_bytes(again) != exported_bytes(other)


@pytest.mark.parametrize(
    ("data", "settings"),
    [("", {"strategy": "diloco", "outer_warmup": 1}), ("", {"loader_workers": 1}), (SHUFFLING_LOADER, {})],
    ids=["diloco", "loader-workers", "iterable"],
)
def test_extending_a_run_gives_the_bytes_of_one_that_never_paused(train, data, settings):
    code = source(DROPOUT, data)
    paused = resume(resume(train(code, rounds=2, **settings), rounds=5), rounds=7)

    assert (paused.state, paused.attempt) == ("FINISHED", 3)
    assert exported_bytes(paused) == exported_bytes(train(code, rounds=7, **settings))


@pytest.mark.parametrize(("compress", "share"), [("int8", 0.26), ("int4", 0.135)])
def test_compression_sends_less_and_learns_as_much(train, compress, share):
    code = "def make_model(): return nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 2048), nn.Linear(2048, 3))"
    plain, small = (
        train(code, rounds=10, lr=0.05, compress=compression) for compression in ("none", compress)
    )

    exact = (4 * 32 + 32 + 2048 + 3) * 4 * 2  # small tensors stay fp32
    full, last = plain.rounds.last(), small.rounds.last()
    assert last.pushed_bytes == last.pulled_bytes <= exact + share * (full.pulled_bytes - exact)
    assert small.rounds.first().pushed_bytes == full.pushed_bytes
    moved = math.hypot(*(record.delta_norm for record in plain.rounds.all()))
    gap = torch.cat([(exported(plain)[name] - tensor).flatten() for name, tensor in exported(small).items()])
    assert 0 < gap.norm() < (0.01 if compress == "int8" else 0.15) * moved


def test_error_feedback_delivers_a_change_too_small_for_any_one_round(train):
    code = """
        def make_model():
            return nn.ParameterList([torch.zeros(4096)])

        def compute_loss(model, batch):
            return model[0][0] + 0.03 * model[0][1:].sum()  # int4 rounds 0.03 of the largest to nothing

        def evaluate():
            return {}
    """
    weights = exported(train(code, rounds=20, local_steps=1, lr=1, compress="int4"))["0"]

    assert weights[1:].sub(-0.6).abs().max() < 1 / 14 + 0.01


def test_bf16_precision_trains_under_autocast_and_keeps_fp32_weights(train, tmp_path):
    code = """
        def compute_loss(model, batch):
            note(dtype=str((scores := model(batch[0])).dtype))
            return nn.functional.cross_entropy(scores, batch[1])
    """
    run = train(source(tools(tmp_path), code), precision="bf16")

    assert {entry["dtype"] for entry in journal(tmp_path)} == {"torch.bfloat16"}
    assert {tensor.dtype for tensor in exported(run).values()} == {torch.float32}


def test_a_compiled_model_trains_the_same_and_exports_plain_names(train, tmp_path):
    # Dynamo traces for real; only the code generator, which takes half a minute, is left out.
    code = """
        import functools

        def backend(graph, inputs):
            note(traced=True)
            return graph

        torch.compile = functools.partial(torch.compile, backend=backend)
    """
    compiled = train(source(tools(tmp_path), code), nodes=1, compile=True)

    assert journal(tmp_path) == [{"traced": True}]
    assert exported_bytes(compiled) == exported_bytes(train(nodes=1))
