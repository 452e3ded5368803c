"""A program for torchrun, in three styles, with no line of ours.

A step sleeps, as a GPU's does for its host.
"""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, DistributedSampler

STYLE, VALUES, STEPS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
STEP_SECONDS = 0.1
ROWS = [{"labels": torch.tensor([row % 7])} for row in range(4 * STEPS)]
began: list[float] = []


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(VALUES))

    def forward(self, labels: torch.Tensor, **_: object) -> dict[str, torch.Tensor]:
        began.append(time.time())
        time.sleep(STEP_SECONDS)
        return {"loss": (self.weight[:7] - labels).square().mean()}


def with_ddp() -> None:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _, batch in zip(range(STEPS), DataLoader(ROWS, sampler=DistributedSampler(ROWS)), strict=False):  # type: ignore[arg-type, var-annotated]
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()


def with_trainer() -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        optim="sgd",
        disable_tqdm=True,
    )
    Trainer(Model(), arguments, train_dataset=ROWS).train()


def with_lightning() -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            loss = self.model(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(max_steps=STEPS, enable_progress_bar=False)
    trainer.fit(Module(), DataLoader(ROWS))  # type: ignore[arg-type]


globals()[f"with_{STYLE}"]()
if os.environ["RANK"] == "0":
    print(f"first={began[0]:f} last={began[-1]:f}")
