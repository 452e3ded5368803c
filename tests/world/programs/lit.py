import os
from pathlib import Path

import lightning
import torch
from common import DEVICE, ROWS, errors, make_model, make_optimizer, note, save
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def prepare_data(self):
        Path("prepared.txt").write_text("by each machine's first process")

    def setup(self, stage):
        assert Path("prepared.txt").exists()

    def training_step(self, rows):
        note(self.global_step, rows, self.trainer.optimizers[0])
        return errors(self.net, rows).mean()

    def validation_step(self, rows):
        self.log("loss", errors(self.net, rows).mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = make_optimizer(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


best = ModelCheckpoint("out", monitor="loss", mode="max")  # so that the first epoch's is the best
trainer = lightning.Trainer(
    max_epochs=5,
    accelerator=DEVICE,
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    callbacks=[best, EarlyStopping("loss", patience=2, mode="max")],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
module, scored = Module(), DataLoader(range(ROWS), 6)
trainer.fit(module, DataLoader(range(ROWS), 2, shuffle=True), scored)
last = {name: weight.tolist() for name, weight in module.state_dict().items()}
[result] = trainer.validate(module, scored, ckpt_path="best", verbose=False)
save(module, loss=result["loss"], steps=trainer.global_step, last=last["net.2.bias"][0])
