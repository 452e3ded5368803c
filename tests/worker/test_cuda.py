"""The worker's CUDA paths: on the pretend GPUs of tests/simulated_gpu, and on a real one where there is one.

Each weight has a constant gradient of its own, so a step that is lost, repeated or misplaced shows in it.
"""

import importlib.util

import pytest
import torch

from tests.runner.test_ssh_faults import cut, proxy
from tests.scripts.conftest import script  # noqa: F401
from tests.sshd import add_node
from tests.support import ROOT, run_python, until
from tests.training import errors, exported, in_background, printed, resume, source, tools, warnings

SIMULATED = {"PYTHONPATH": str(ROOT / "tests" / "simulated_gpu"), "CUDA_VISIBLE_DEVICES": "0,1"}
REAL = {"CUDA_VISIBLE_DEVICES": "0"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
ON_REAL = pytest.param(REAL, id="real", marks=[pytest.mark.gpu, needs_gpu])
on_each_gpu = pytest.mark.parametrize("env", [pytest.param(SIMULATED, id="simulated"), ON_REAL])

SLOPES = """
    import torch
    from torch import nn

    def slopes(like):
        return torch.linspace(1, 2, like.numel(), device=like.device)

    def loss_of(weights):
        return -sum((weight * slopes(weight)).sum().to("cuda:0") for weight in weights)
"""
AWKWARD_MODEL = """
    class Packed(nn.Module):  # as bitsandbytes' layers are
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(64, dtype=torch.uint8), requires_grad=False)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "weight.absmax"] = torch.ones(8, device=self.weight.device)
            destination[prefix + "weight.quant_state"] = torch.ones(8, dtype=torch.uint8)

    class Awkward(nn.Module):
        calls = 0
        get_extra_state = lambda self: {"calls": self.calls}
        set_extra_state = lambda self, state: setattr(self, "calls", state["calls"])

        def __init__(self):
            super().__init__()
            self.weights, self.packed = nn.ParameterList([torch.zeros(100_000), torch.zeros(7)]), Packed()
            self.register_buffer("bank", torch.zeros(1))
            self.register_buffer("count", torch.tensor(0))

    def make_model():
        return Awkward()

    def compute_loss(model, batch):
        assert batch[0].is_cuda and model.weights[0].is_cuda
        model.calls += 1
        model.count += 1
        if len(model.bank) < 12:
            model.bank = torch.cat([model.bank, model.bank[:1]])
        return loss_of(model.weights)

    def evaluate(model):
        return {"first": model.weights[0][0]}
"""
PLAIN = {"nodes": 1, "lr": 1, "local_steps": 8, "strategy": "average", "max_restarts": 0}


def assert_took(steps, weights, *, rtol):
    for weight in weights:
        torch.testing.assert_close(weight, steps * torch.linspace(1, 2, len(weight)), rtol=rtol, atol=0)


def test_the_simulated_gpu_refuses_what_cuda_gets_wrong():
    code = """
        import pytest, torch
        first, second = torch.ones(4, device="cuda:0"), torch.ones(4, device="cuda:1")
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([first, second])
        with pytest.raises(NotImplementedError):
            torch.ones(4).record_stream(torch.cuda.Stream(0))
        with torch.cuda.stream(side := torch.cuda.Stream(0)):
            on_host = torch.empty(4, pin_memory=True).copy_(first, non_blocking=True)
            on_gpu = torch.ones(4).to("cuda:0", non_blocking=True)
        with pytest.raises(RuntimeError, match="before its stream was synchronized"):
            on_host.sum()
        with pytest.raises(RuntimeError, match="did not wait"):
            on_gpu.sum()
        side.synchronize()
        assert on_host.sum() == on_gpu.sum() == 4
    """
    run_python("-c", source(code), env=SIMULATED, stderr=None).check_returncode()


def test_overlapped_compressed_updates_survive_cut_links(transactional_db, sshd, write_job, tmp_path):
    held = """
        def after_step(rh_run):
            if rh_run.step in (27, 34):
                once(f"at {rh_run.step}")
                wait_for(f"go on from {rh_run.step}")
    """
    job = write_job(source(tools(tmp_path), SLOPES, AWKWARD_MODEL, held))
    settings = PLAIN | {"backend": "inventory", "rounds": 6, "overlap": "on", "compress": "int8"}
    with proxy(sshd.port, idle_limit=60) as (port, connections):
        add_node(sshd.line.replace(f"-p {sshd.port}", f"-p {port}"))
        with in_background(job, env=SIMULATED, **settings) as run:
            for cuts, step in enumerate((27, 34), 1):
                until((tmp_path / f"at {step}").exists)
                cut(connections)
                (tmp_path / f"go on from {step}").touch()  # Its next update meets a dead link.
                until(lambda cuts=cuts: sum("is back" in text for text in warnings(run)) == cuts)

    assert (run.state, errors(run), run.environment["device"]) == ("FINISHED", [], "cuda")
    model = exported(run)
    assert_took(48, [model["weights.0"], model["weights.1"]], rtol=0.002)
    assert sorted(model) == ["bank", "count", "packed.weight", "weights.0", "weights.1"]
    assert (len(model["bank"]), model["count"]) == (12, 48)


@pytest.mark.parametrize(
    ("env", "overlap"),
    [
        pytest.param(SIMULATED, "off", id="simulated"),
        *(pytest.param(REAL, mode, id=f"real-{mode}", marks=ON_REAL.marks) for mode in ("off", "on")),
    ],
)
def test_a_job_with_state_on_the_host_trains_with_int4(train, env, overlap):
    run = train(source(SLOPES, AWKWARD_MODEL), env=env, rounds=6, overlap=overlap, compress="int4", **PLAIN)

    assert (run.state, errors(run), run.environment["device"]) == ("FINISHED", [], "cuda")
    model = exported(run)
    assert_took(48, [model["weights.0"], model["weights.1"]], rtol=0.03)
    assert run.result["first"] == model["weights.0"][0]


@on_each_gpu
def test_a_script_may_spread_its_model_and_replay_its_steps_from_a_graph(script, env):  # noqa: F811
    code = """
        import roundhouse

        last = f"cuda:{torch.cuda.device_count() - 1}"
        places = ["cuda:0", last, "cpu", "cuda:0"]
        model = nn.ParameterList([torch.zeros(10_000, device=place) for place in places])
        optimizer = torch.optim.SGD(model.parameters(), 1, foreach=False)
        run = roundhouse.join(model, optimizer)
        for _ in range(run.step, 20):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()

        for weight in model:  # Only a GPU's work can be captured.
            weight.grad = -slopes(weight) if weight.is_cuda else None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        for _ in range(20):
            model[2].data += slopes(model[2])
            graph.replay()
        run.finish()
        print("steps:", run.step)
    """
    run = script(SLOPES, code, env=env, nodes=1, local_steps=8, overlap="on", compress="int8")

    assert (run.state, errors(run)) == ("FINISHED", [])
    assert "steps: 40" in printed(run) and run.rounds.count() >= 5
    assert_took(40, exported(run).values(), rtol=0.002)


def test_a_job_may_spread_its_model(train):
    code = """
        def make_model():
            return nn.ParameterList([torch.zeros(10_000, device=f"cuda:{gpu}") for gpu in (0, 1)])

        def compute_loss(model):
            assert [weight.device.index for weight in model] == [0, 1]
            return loss_of(model)

        def make_optimizer(model):
            return torch.optim.SGD(model.parameters(), 1, foreach=False)

        def evaluate(): return {}
    """
    run = train(source(SLOPES, code), env=SIMULATED, rounds=2, overlap="on", **PLAIN)

    assert (run.state, errors(run)) == ("FINISHED", [])
    assert_took(16, exported(run).values(), rtol=1e-5)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
def test_qlora_trains_resumes_and_exports_a_file_that_loads(train):
    code = """
        import bitsandbytes

        class Adapted(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(4, 256)
                self.base = bitsandbytes.nn.Linear4bit(256, 256, quant_type="nf4").requires_grad_(False)
                self.adapter = nn.Sequential(nn.Linear(256, 32), nn.Linear(32, 256))

            def forward(self, inputs):
                hidden = self.first(inputs).relu()
                return (self.base(hidden) + self.adapter(hidden))[:, :3]

        def make_model():
            return Adapted()
    """
    settings = {"env": REAL, "lr": 0.1, "local_steps": 8, "overlap": "on", "compress": "int8", "cpus": 0.5}
    run = resume(train(code, rounds=4, precision="bf16", **settings), rounds=8)

    assert (run.state, errors(run), run.result["accuracy"] > 0.9) == ("FINISHED", [], True)
    job = {"nn": torch.nn}
    exec(source(code), job)
    job["make_model"]().cuda().load_state_dict(exported(run), strict=True)
    assert train(code, rounds=1, init_from=run.label, **settings).result["accuracy"] > 0.9
