"""Hugging Face's and Lightning's trainers, in scripts that import nothing of ours.

One worker of two is killed on the way. With plain SGD and a blocking average, the run must still end where
averaging by hand does, on the batches that each step was seen to get.
"""

import copy
import textwrap
from itertools import accumulate, pairwise

import pytest
import torch
from safetensors.torch import load_file

from scheduler_app.reports.figures import step_store
from tests.training import errors, exported, journal

DYING = """
    import torch
    RANK = int(os.environ["RANK"])  # only for the journal

    def seen(step, rows, lr):
        if RANK and step == 5 and once():
            os.kill(os.getpid(), signal.SIGKILL)
        note(rank=RANK, step=step, rows=rows, lr=lr)
"""
SETTINGS = {"nodes": 2, "min_nodes": 2, "local_steps": 2}


def batches_of(scratch, steps, lr):
    """For each step and rank, the rows of its batches. A step that was taken again had the same ones."""
    entries = journal(scratch)
    assert [entry["lr"] for entry in entries] == pytest.approx([lr(entry["step"]) for entry in entries])
    taken = [[[], []] for _ in range(steps)]
    for entry in entries:
        if entry["rows"] not in (own := taken[entry["step"]][entry["rank"]]):
            own.append(entry["rows"])
    for first in range(0, steps, 3):  # an epoch of 24 rows, in steps of two batches of two
        rows = [row for step in taken[first : first + 3] for own in step for batch in own for row in batch]
        assert sorted(rows) == list(range(24))
    return taken


def steps_of_merges(run):
    """A round has two steps of eight rows, unless an evaluation ends it early."""
    steps = list(accumulate(merged.samples // 8 for merged in run.rounds.all()))
    assert {3, 6, 9} <= set(steps) and max(after - before for before, after in pairwise([0, *steps])) == 2
    return steps


def averaged_by_hand(model, taken, merges, loss_of, lr):
    models = [model, copy.deepcopy(model)]
    for step, batches in enumerate(taken):
        for own, own_batches in zip(models, batches, strict=True):
            own.zero_grad()
            (sum(loss_of(own, rows) for rows in own_batches) / len(own_batches)).backward()
            torch.optim.SGD(own.parameters(), lr(step)).step()
        if step + 1 in merges:
            for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
                ours.data = (ours.data + theirs.data) / 2
                theirs.data = ours.data.clone()
    return model


GPT = """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    def backbone():
        torch.manual_seed(5)
        off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, **off))
        model.loss_type = "ForCausalLM"  # or the Trainer divides by the labels, not by the predictions
        return model

    def adapted():
        return get_peft_model(backbone(), LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False))

    TOKENS = torch.arange(24)[:, None] * torch.tensor([1, 3, 5]) % 32
"""


def assert_curves_by_step(run, lr):
    loss, rate, norm = (step_store.read(run, name) for name in ("train/loss", "lr/0", "grad_norm"))
    assert step_store.mean(loss)[0].tolist() == list(range(1, 10))
    assert step_store.mean(rate)[1].tolist() == pytest.approx([lr(step) for step in range(9)])
    assert norm["low"].min() > 0


@pytest.mark.filterwarnings("ignore")
def test_a_hugging_face_trainer_with_peft(script, tmp_path):
    training = """
        from transformers import Trainer, TrainingArguments

        class Noting(Trainer):
            def training_step(self, model, inputs, *more):
                [lr] = set(self.lr_scheduler.get_last_lr())
                seen(self.state.global_step, inputs["labels"][:, 0].tolist(), lr)
                return super().training_step(model, inputs, *more)

        samples = [{"input_ids": row, "labels": row} for row in TOKENS]
        args = TrainingArguments(
            "out", num_train_epochs=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            learning_rate=0.9, max_grad_norm=0, eval_strategy="epoch", save_steps=4, save_total_limit=1,
            label_names=["labels"], optim="sgd",
        )
        trainer = Noting(adapted(), args, train_dataset=samples, eval_dataset=samples[:8])
        trainer.train()
        trainer.save_model("final")
    """
    run = script(DYING, GPT, training, **SETTINGS)

    def lr(step):
        return 0.9 * (1 - step / 9)

    def loss_of(model, rows):
        return model(own["TOKENS"][rows], labels=own["TOKENS"][rows]).loss

    from peft import PeftModel

    exec(textwrap.dedent(GPT), own := {})
    assert (run.state, len(errors(run)), str(run.extent)) == ("FINISHED", 1, "9/9 steps")
    expected = averaged_by_hand(
        own["adapted"](), batches_of(tmp_path, 9, lr), steps_of_merges(run), loss_of, lr
    )
    loaded = PeftModel.from_pretrained(own["backbone"](), run.files_folder / "final")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
    assert run.result == {"loss": pytest.approx(loss_of(expected, list(range(8))).item(), 1e-4)}
    assert all("lora" in name for name in exported(run)) and run.account["bytes"]["first weights"] < 2000
    assert [path.name for path in (run.files_folder / "out").iterdir()] == ["checkpoint-9"]
    assert sum(merged.samples for merged in run.rounds.all()) == 3 * 24
    assert 3 < run.rounds.first().loss < 4  # about ln 32
    assert_curves_by_step(run, lr)


def test_a_lightning_trainer(script, tmp_path):
    training = """
        import lightning
        from safetensors.torch import save_file

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(24))

            def training_step(self, rows, index):
                assert index // 2 == self.global_step % 3 and self.current_epoch == self.global_step // 3
                seen(self.global_step, rows.tolist(), self.optimizers().param_groups[0]["lr"])
                self.log("size", float(len(rows)))
                return (self.weight.cumsum(0)[rows] - rows).square().mean()

            def validation_step(self, rows):
                self.log("total", self.weight.sum())

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), 0.01)
                by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
                by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
                return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]

        module, loader = Module(), torch.utils.data.DataLoader(range(24), 2, shuffle=True)
        lightning.Trainer(max_epochs=3, accumulate_grad_batches=2).fit(module, loader, [torch.zeros(1)])
        save_file(module.state_dict(), "final.safetensors")
    """
    run = script(DYING, training, **SETTINGS)

    def lr(step):
        return 0.01 * 0.9**step * 0.5 ** (step // 3)

    def loss_of(model, rows):
        return (model[0].cumsum(0)[rows] - torch.tensor(rows)).square().mean()

    assert (run.state, len(errors(run)), str(run.extent)) == ("FINISHED", 1, "9/9 steps")
    start = torch.nn.ParameterList([torch.zeros(24)])
    [expected] = averaged_by_hand(start, batches_of(tmp_path, 9, lr), steps_of_merges(run), loss_of, lr)
    for saved in (exported(run), load_file(run.files_folder / "final.safetensors")):
        torch.testing.assert_close(saved["weight"], expected.data)
    assert run.result == {"total": pytest.approx(expected.sum().item())}
    assert set(run.metrics.filter(name="train/size").values_list("value", flat=True)) == {2}
    assert_curves_by_step(run, lr)
