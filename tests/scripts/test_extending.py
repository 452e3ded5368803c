"""A finished script trains on with new arguments, and a script goes on with another number of workers."""

import math

import pytest
import torch

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.management.script_words import laid_over
from scheduler_app.models import JobRun, State
from tests.commands.conftest import command  # noqa: F401
from tests.dashboard.pages.conftest import staff  # noqa: F401
from tests.support import ROOT, run_python
from tests.training import exported, journal, resume, warnings

EXACTLY = {"rtol": 0, "atol": 0}
BY_EPOCHS = """
    import argparse, torch, roundhouse
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--lr", type=float, default=9.0)
    parser.add_argument("--fails-at", type=int)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = roundhouse.join(model, optimizer, scheduler)
    loader = run.shard(torch.randn(24, 4).split(4))
    for epoch in run.epochs(args.epochs):
        assert epoch != args.fails_at
        for rows in loader:
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
            scheduler.step()
    run.log(eval=True, epochs=args.epochs)
    torch.save(model.state_dict(), "model.pt")
"""


def test_two_epochs_and_two_more_are_four_and_a_failed_extension_loses_nothing(script, command, tmp_path):  # noqa: F811
    run = script(BY_EPOCHS, args=["--epochs", "2", "--lr", "0.05"], local_steps=2, max_restarts=0)
    after_two, last_round = exported(run), run.rounds_done - 1
    plain = run_python(
        script.path, "--epochs", "4", "--lr", "0.05", cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}
    )
    plain.check_returncode()

    assert "-- --epochs 20" in command("resume", run).err
    assert command("resume", run, "--", "--epocs", "4").status == 1
    run.refresh_from_db()
    assert (run.result, run.rounds_done - 1) == ({"epochs": 2}, last_round)
    torch.testing.assert_close(exported(run), after_two, **EXACTLY)

    assert command("resume", run, "--args", "--epochs 4 --lr 0.05 --fails-at 3").status == 1
    done = command("resume", run, "--", "--fails-at=-1")
    run.refresh_from_db()
    assert (done.status, run.message, str(run.extent), run.result) == (0, "", "24/24 steps", {"epochs": 4})
    assert "has args --epochs 4 --lr 0.05 --fails-at=-1." in done.out
    torch.testing.assert_close(exported(run), dict(torch.load(tmp_path / "model.pt")), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(exported(run, round=last_round), after_two, **EXACTLY)
    [earlier] = run.folder.glob("versions/*/model.pt")
    torch.testing.assert_close(dict(torch.load(earlier)), after_two, **EXACTLY)


BY_STEPS = """
    import torch, roundhouse
    from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

    def main(total):
        model = torch.nn.Linear(1, 1)
        first, last = (torch.optim.SGD([weight], 1.0) for weight in model.parameters())
        linear = LambdaLR(first, lambda step: 1 - step / total)
        run = roundhouse.join(model, first, last, linear)
        cosine = CosineAnnealingLR(last, total)
        for step in range(run.step, total):
            first.step(), last.step()
            note(step=step, rates=[optimizer.param_groups[0]["lr"] for optimizer in (first, last)])
            linear.step(), cosine.step()

    main(int(sys.argv[1]))
"""


def test_a_loop_over_steps_goes_on_by_its_longer_schedules_and_says_if_it_has_not(script, staff, tmp_path):  # noqa: F811
    run = script(BY_STEPS, args=["5"], local_steps=2)
    idle = resume(run, args=["3"])
    assert 'name="args" value="3"' in staff.get(f"/runs/{run}/").text
    staff.post(f"/runs/{run}/resume/", {"args": "8"})
    assert JobRun.find(run.label).spec.args == ["8"]
    run = resume(run)

    assert (idle.state, idle.steps_done) == ("FINISHED", 5) and "took no further step" in idle.message
    assert (run.message, [entry["step"] for entry in journal(tmp_path)]) == ("", list(range(8)))
    for entry in journal(tmp_path)[5:]:
        done = entry["step"] / 8
        assert entry["rates"] == pytest.approx([1 - done, (1 + math.cos(math.pi * done)) / 2])


# The first schedule is planned from the whole loader, and the second from the share.
SHARED = """
    import torch, roundhouse
    from torch.optim.lr_scheduler import LinearLR
    model = torch.nn.Linear(1, 1)
    first, last = (torch.optim.SGD([weight], 1.0) for weight in model.parameters())
    whole = torch.utils.data.DataLoader(range(24), 1, shuffle=True)
    of_whole = LinearLR(first, 1, 0, 2 * len(whole))
    run = roundhouse.join(model, first, last, of_whole)
    loader = run.shard(whole)
    of_share = LinearLR(last, 1, 0, 2 * len(loader))
    for epoch in run.epochs(2):
        for row in loader:
            first.step(), last.step()
            rates = [optimizer.param_groups[0]["lr"] for optimizer in (first, last)]
            note(world=run.world_size, step=run.step, epoch=epoch, row=row.item(), rates=rates)
            of_whole.step(), of_share.step()
"""


def test_another_number_of_workers_goes_on_at_the_next_row_and_the_same_rate(script, tmp_path):
    run = script(SHARED, nodes=1, local_steps=5, keep_every=1)
    run = resume(run, round=0, nodes=2)

    before = [entry for entry in journal(tmp_path) if entry["world"] == 1 and entry["step"] <= 5]
    after = [entry for entry in journal(tmp_path) if entry["world"] == 2]
    assert (run.state, run.message, str(run.extent)) == ("FINISHED", "", "27/27 steps")
    first, second = (
        [entry["row"] for entry in before + after if entry["epoch"] == epoch] for epoch in (0, 1)
    )
    assert sorted(second) == sorted(set(first)) == list(range(24))
    assert len(first) == 25  # the last turn is filled up, as ever
    for entry in after:
        rows_done = 5 + 2 * (entry["step"] - 6)
        assert entry["rates"] == pytest.approx([1 - rows_done / 48] * 2, abs=1.01 / 48)


BY_HAND = """
    import torch, roundhouse
    model = torch.nn.Linear(1, 1)
    run = roundhouse.join(model, optimizer := torch.optim.SGD(model.parameters()))
    loader, count = run.shard(range(4)), 0
    for epoch in run.epochs(3):
        for _ in loader:
            optimizer.param_groups[0]["lr"] = 1 - count / (3 * len(loader))
            optimizer.step()
            count += 1
        if epoch == 1:
            break
    run.finish()
"""


def test_what_cannot_go_on_is_refused_with_the_fix(script):
    run = script(BY_HAND, local_steps=4, keep_every=1)

    with pytest.raises(BadInput, match=r"runs to its end.*--init-from"):
        actions.resume(JobRun.named(run.label), {"args": ["more"]})
    with pytest.raises(BadInput, match="plans its own length"):
        actions.resume(JobRun.named(run.label), {"steps": 9})
    run = resume(run, round=0, nodes=2)
    assert run.state == State.FAILED and "resume with --nodes 1" in run.message
    assert run.checkpoints[0]["steps"] == 4


def test_a_total_of_steps_that_follows_the_share_cannot_change_its_workers(script):
    loop = """
        import itertools, torch, roundhouse
        model = torch.nn.Linear(1, 1)
        run = roundhouse.join(model, optimizer := torch.optim.SGD(model.parameters()))
        batches = itertools.cycle(loader := run.shard(range(4)))
        for _ in range(run.step, 2 * len(loader)):
            next(batches), optimizer.step()
    """
    run = resume(script(loop, local_steps=4, keep_every=1), round=0, nodes=2)

    assert run.state == State.FAILED and "depends on the number of workers" in run.message


TRAINERS = {
    "hugging face": """
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Linear):
            def forward(self, labels):
                return {"loss": loss_of(self, labels, trainer.optimizer)}

        arguments = TrainingArguments(
            "out", num_train_epochs=EPOCHS, per_device_train_batch_size=1, learning_rate=1.0, use_cpu=True
        )
        rows = [{"labels": torch.tensor(row)} for row in range(5)]
        trainer = Trainer(Model(1, 1), arguments, None, rows)
        trainer.train()
    """,
    "lightning": """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.bias = torch.nn.Linear(1, 1).parameters()

            def training_step(self, rows):
                return loss_of(self, rows, self.trainer.optimizers[0])

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), 1.0)
                total = self.trainer.estimated_stepping_batches
                scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        trainer = lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", logger=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(range(5), shuffle=True))
    """,
}
BESIDE_A_TRAINER = """
    import torch
    EPOCHS = int(sys.argv[1])

    def loss_of(model, rows, optimizer):
        counted = int(optimizer.state[model.bias].get("step", 0))
        note(epochs=EPOCHS, row=rows.item(), lr=optimizer.param_groups[0]["lr"], counted=counted)
        return (model.weight + model.bias - rows).square().sum()
"""


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_is_extended_on_other_workers_with_its_moments_and_the_new_schedule(
    script, tmp_path, trainer
):
    run = script(BESIDE_A_TRAINER, TRAINERS[trainer], args=["2"], nodes=2)
    run = resume(run, args=["4"], nodes=1)

    added = [entry for entry in journal(tmp_path) if entry["epochs"] == 4]
    assert (run.state, run.message, str(run.extent)) == ("FINISHED", "", "16/16 steps")
    assert [sorted(entry["row"] for entry in added[first : first + 5]) for first in (0, 5)] == [
        [*range(5)]
    ] * 2
    assert [entry["lr"] for entry in added] == pytest.approx([1 - step / 20 for step in range(10, 20)])
    assert [entry["counted"] for entry in added] == list(range(6, 16))
    assert not [text for text in warnings(run) if "again" in text]


def test_a_program_that_resumes_counts_on_from_its_end(script, tmp_path):
    program = """
        import torch, torch.distributed as dist
        dist.init_process_group()
        plain, start = torch.nn.Linear(1, 1), 0
        if Path("last.pt").exists():
            plain.load_state_dict(torch.load("last.pt"))
            start = int(Path("step").read_text())
        model = torch.nn.parallel.DistributedDataParallel(plain)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for step in range(start, int(sys.argv[1])):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
        torch.save(plain.state_dict(), "last.pt")
        Path("step").write_text(sys.argv[1])
    """
    run = script(program, args=["3"], resumes=True)
    bias = exported(run)["bias"].item()
    run = resume(run, args=["5"])

    assert (run.state, run.message, run.steps_done) == ("FINISHED", "", 5)
    assert exported(run)["bias"].item() == pytest.approx(bias - 2)


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("--epochs 2 --lr {lr}", "--epochs 4", "--epochs 4 --lr {lr}"),
        ("--epochs=2 data/ --amp", "--shift -1 --epochs 4", "--epochs 4 data/ --amp --shift -1"),
        ("--epochs 2 data/", "--epochs=4", "--epochs=4 data/"),
        ("--model small data/", "--model=large", "--model=large data/"),
        ("--milestones 3 6 --amp", "--milestones 9", "--milestones 9 --amp"),
        ("+trainer.epochs=2 lr=1", "trainer.epochs=4", "trainer.epochs=4 lr=1"),
        ("torchrun --standalone train.py -e 2", "-e 4", "torchrun --standalone train.py -e 4"),
        ("torchrun --standalone train.py", "--standalone", "torchrun --standalone train.py"),
        ("data/ --epochs 2", "other/ --epochs 4", "other/ --epochs 4"),
    ],
)
def test_options_replace_their_namesakes(old, new, result):
    assert laid_over(old.split(), new.split()) == result.split()
