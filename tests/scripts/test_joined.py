"""Scripts that call roundhouse.join."""

import copy
import subprocess
import sys
import textwrap

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from scheduler_app import actions
from scheduler_app.engine.storage import checkpoints
from scheduler_app.models import JobRun
from tests.support import ROOT, until
from tests.training import errors, exported, journal, resume, warnings

MODEL = """
    import torch, roundhouse
    from torch import nn
    from safetensors.torch import save_file

    def network():
        return nn.Sequential(nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 4))

    def batch(rank, step):
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(1000 * rank + step))
        return inputs, inputs.flip(1)
"""


def test_two_workers_equal_averaging_by_hand_and_the_code_after_finish_has_the_merged_model(script):
    loop = """
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.001)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        run = roundhouse.join(torch.compile(model, backend="eager"), optimizer, scheduler, steps=10)
        for step in range(run.step, 10):
            inputs, targets = batch(run.rank, step)
            for half in (slice(4), slice(4, 8)):
                (loss := (model(inputs[half]) - targets[half]).square().mean()).backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            run.log(loss=loss, picture=torch.tensor([[[0, 1.0]], [[0.2, 0]], [[0, 2]]]), story="<b>")
        run.finish()
        run.log(eval=True, score=torch.tensor(0.25), rank=run.rank)
        save_file(model.state_dict(), "model.safetensors")
        save_file(model.state_dict(), f"rank-{run.rank}.safetensors")
        import atexit; atexit.register(Path(f"flushed-{run.rank}").touch)
    """
    run = script(MODEL, loop, nodes=2, local_steps=4, seed=3)

    exec(textwrap.dedent(MODEL), own := {})
    torch.manual_seed(3)
    models = [first := own["network"](), copy.deepcopy(first)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for step in range(10):
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            inputs, targets = own["batch"](rank, step)
            optimizer.param_groups[0]["lr"] = 0.001 * 0.5 ** (step // 3)
            optimizer.zero_grad()
            (2 * (model(inputs) - targets).square().mean()).backward()
            optimizer.step()
        if step in (3, 7, 9):
            mean = {
                name: (tensor + models[1].state_dict()[name]) / 2
                for name, tensor in first.state_dict().items()
            }
            for model in models:
                model.load_state_dict(mean)
    assert (run.state, run.message, warnings(run)) == ("FINISHED", "", [])
    torch.testing.assert_close(exported(run), mean, rtol=1e-4, atol=2e-5)
    for name in ("model", "rank-0", "rank-1"):
        torch.testing.assert_close(
            load_file(run.files_folder / f"{name}.safetensors"), exported(run), rtol=0, atol=0
        )
    assert ([merged.steps for merged in run.rounds.all()], str(run.extent)) == ([8, 8, 4], "10/10 steps")
    assert run.result == {"score": 0.25, "rank": 0} and all(merged.loss > 0 for merged in run.rounds.all())
    assert {"flushed-0", "flushed-1"} < {path.name for path in run.files_folder.iterdir()}
    assert (run.files_folder / "samples/story/10.txt").read_text() == "<b>"
    picture = Image.open(run.files_folder / "samples/picture/10.png")
    assert [picture.getpixel((x, 0)) for x in (0, 1)] == [(0, 51, 0), (255, 0, 255)]


@pytest.mark.cold
def test_one_worker_with_two_models_equals_the_script_run_alone(script, tmp_path):
    gan = """
        torch.manual_seed(7)
        generator, critic = network(), nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        g_opt, c_opt = (torch.optim.SGD(model.parameters(), 0.01, 0.9) for model in (generator, critic))
        run = roundhouse.join(c_opt, g_opt, generator=generator, critic=critic)
        while run.step < 32:
            c_opt.zero_grad()
            fake = generator(torch.randn(8, 4)).detach()
            (critic(fake) - critic(batch(0, run.step)[0])).tanh().mean().backward()
            c_opt.step()
            g_opt.zero_grad()
            (-critic(generator(torch.randn(8, 4)))).tanh().mean().backward()
            g_opt.step()
        save_file(nn.ModuleDict({"generator": generator, "critic": critic}).state_dict(), "both.safetensors")
    """
    run = script(MODEL, gan, overlap="on", local_steps=16)
    subprocess.run([sys.executable, script.path], cwd=tmp_path, env={"PYTHONPATH": ROOT}, check=True)

    torch.testing.assert_close(exported(run), load_file(tmp_path / "both.safetensors"), rtol=1e-4, atol=1e-5)
    assert (str(run.extent), run.rounds.first().loss) == ("32/32 steps", None)


EPOCHS = """
    model = nn.ParameterList([torch.zeros(32768)])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step / 2)
    run = roundhouse.join(model, optimizer, scheduler)
    loader = run.shard(torch.utils.data.DataLoader(range(40), 2, shuffle=True))
    for epoch in run.epochs(6):
        for rows in loader:
            disturb()
            note(rank=run.rank, step=run.step, epoch=epoch, rows=rows.tolist(), lr=scheduler.get_last_lr()[0])
            optimizer.zero_grad()
            (-model[0].sum() * (1 + run.rank)).backward()
            optimizer.step(), scheduler.step()
"""


def assert_one_history(scratch):
    """Whoever took a step, and however often, had the same data and rate. Returns the entries."""
    entries = journal(scratch)
    steps = {(entry["rank"], entry["step"]): entry for entry in entries}
    assert all(steps[entry["rank"], entry["step"]] == entry for entry in entries)
    assert all((entry["lr"], entry["epoch"]) == (1 + entry["step"], entry["step"] // 10) for entry in entries)
    orders = [
        [row for (_, at), entries in sorted(steps.items()) if at // 10 == n for row in entries["rows"]]
        for n in range(6)
    ]
    assert all(len(set(order)) == len(order) for order in orders)
    assert sorted(orders[0]) == sorted(orders[5]) == list(range(40)) and orders[0] != orders[5]
    return entries


@pytest.mark.parametrize("overlap", ["on", "off"])
def test_a_killed_worker_goes_on_at_the_runs_step_with_its_rate_and_data(script, tmp_path, overlap):
    dying = """
        def disturb():
            if run.rank and run.step == 13 and once():
                os.kill(os.getpid(), signal.SIGKILL)
    """
    run = script(MODEL, dying, EPOCHS, nodes=2, min_nodes=2, local_steps=8, overlap=overlap)

    assert (run.state, run.message, len(errors(run)), run.steps_done) == ("FINISHED", "", 1, 60)
    theirs = [entry["step"] for entry in assert_one_history(tmp_path) if entry["rank"]]
    assert theirs == [*range(13), *range(8, 60)]
    assert exported(run)["0"].unique().tolist() == [1.5 * sum(range(1, 61))]
    assert sum(merged.samples for merged in run.rounds.all()) == 240


def test_a_resume_continues_the_schedule_and_the_data(script, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    held = """
        def disturb():
            if run.step == 26:
                once(f"held-{run.rank}")
                wait_for("go")
    """
    with script.started(MODEL, held, EPOCHS, nodes=2, local_steps=8) as run:
        until((tmp_path / "held-1").exists)
        until(lambda: JobRun.find(run.label).rounds_done == 3)
        actions.stop(JobRun.named(run.label))
    (tmp_path / "go").touch()
    run = resume(run)

    assert [entry["step"] for entry in assert_one_history(tmp_path) if entry["rank"]] == [
        *range(26),
        *range(24, 60),
    ]
    assert exported(run)["0"].unique().tolist() == [1.5 * sum(range(1, 61))]
    assert [merged.samples for merged in run.rounds.all()] == [32] * 7 + [16]


def test_the_processes_of_a_worker_get_torchruns_variables_and_train_with_ddp(script, tmp_path):
    ddp = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        nn.init.zeros_(model.module.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        run = roundhouse.join(model, optimizer)
        data = torch.arange(16.0)[:, None]
        loader = torch.utils.data.DataLoader(data, sampler=torch.utils.data.DistributedSampler(data))
        for rows in run.shard(loader):
            note(rank=run.rank, local=os.environ["LOCAL_RANK"], size=run.world_size, row=rows.item())
            optimizer.zero_grad()
            model(-rows).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    run = script(MODEL, ddp, nodes=2, procs=2, local_steps=3)

    entries = journal(tmp_path)
    assert run.state == "FINISHED", run.message
    assert {(entry["rank"], entry["local"], entry["size"]) for entry in entries} == {
        (n, str(n % 2), 4) for n in range(4)
    }
    assert sorted(entry["row"] for entry in entries) == list(range(16))
    assert exported(run) == {"weight": sum(range(16)) / 4}


def test_a_script_for_torchrun_runs_with_one_process_and_may_look_at_a_batch(script):
    loop = """
        from torch.distributed import init_process_group

        class Wrapped:  # as Fabric's and Accelerate's loaders are
            def __iter__(self):
                return iter(torch.utils.data.DataLoader(torch.arange(1.0, 9).view(8, 1)))

        init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1 + int(os.environ["LOCAL_RANK"])))
        optimizer = torch.optim.SGD(model.parameters())
        loader = roundhouse.join(model, optimizer).shard(Wrapped())
        next(iter(loader))
        for row in loader:
            model(row).sum().backward()
            optimizer.step()
    """
    run = script(MODEL, loop, nodes=2)

    assert (run.state, run.steps_done, warnings(run)) == ("FINISHED", 4, [])


def test_a_loop_with_every_harmless_mistake_is_warned_of_each_and_finishes(script):
    careless = """
        model, other = network(), nn.Linear(1, 1)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.001), torch.amp.GradScaler("cpu")
        run = roundhouse.join(model, optimizer)
        for step in range(6 + 3 * run.rank):
            optimizer.zero_grad()
            loss = model(batch(0, step)[0]).sum() * (torch.inf if step == 2 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
            if step == 3:
                torch.optim.Adam(other.parameters()).step()
                model.load_state_dict(model.state_dict())
                began = time.time()
                while time.time() < began + 4:  # its own validation, longer than stall-timeout
                    model(torch.zeros(64, 4))
    """
    run = script(MODEL, careless, nodes=2, local_steps=4, stall_timeout=3)

    assert (run.state, errors(run), run.steps_done) == ("FINISHED", [], 9)
    expected = [
        "would begin at 0",
        "the same batches",
        "(Adam) takes steps",
        "were loaded while",
        "took 9 steps",
    ]
    assert sorted(words for words in expected for text in warnings(run) if words in text) == sorted(expected)


@pytest.mark.parametrize(
    ("lines", "settings", "words"),
    [
        ("optimizer.step()", {"nodes": 2}, "run = roundhouse.join(model, optimizer)"),
        (
            "roundhouse.join(model, optimizer); model.load_state_dict({})",
            {},
            "Put load_state_dict before join",
        ),
        (
            "run = roundhouse.join(model, optimizer)\nfor _ in run.epochs(2): "
            "optimizer.step()\noptimizer.step()",
            {"nodes": 2},
            "The optimizer steps after the last epoch",
        ),
        (
            "run = roundhouse.join(model, optimizer)\nfor step in range(9):\n"
            "    optimizer.step()\n    if step == 5 and once(): os.kill(os.getpid(), 9)",
            {"local_steps": 4, "max_restarts": 1},
            "would begin at 0 again after a restart. Write `for step in range(run.step, total)`",
        ),
        ("roundhouse.join(nn.Linear(1, 1 + once()), optimizer)", {"nodes": 2}, "built a model with"),
    ],
    ids=["no join", "loaded after", "steps after the end", "from 0", "other models"],
)
def test_a_mistake_that_would_spoil_the_model_fails_the_run_and_shows_the_way(script, lines, settings, words):
    run = script(
        MODEL, "model = network(); optimizer = torch.optim.SGD(model.parameters())", lines, **settings
    )

    assert (run.state, run.reason) == ("FAILED", "job_error")
    assert words in run.message
