import torch
from common import ON_GPU, ROWS, errors, make_model, make_optimizer, note, save
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, labels):
        if self.training:
            note(trainer.state.global_step, labels, trainer.optimizer)
        return {"loss": errors(self.net, labels).mean()}


class Counting(TrainerCallback):
    steps = 0

    def on_step_end(self, *_, **__):
        self.steps += 1


arguments = TrainingArguments(
    "out",
    num_train_epochs=5,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=6,
    max_grad_norm=0,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    load_best_model_at_end=True,
    metric_for_best_model="loss",
    greater_is_better=True,  # so that the first epoch's is the best
    use_cpu=not ON_GPU,
    disable_tqdm=True,
)
model, counting = Model(), Counting()
rows = [{"labels": torch.tensor(row)} for row in range(ROWS)]
callbacks = [EarlyStoppingCallback(2), counting]
optimizers = (make_optimizer(model), None)
trainer = Trainer(model, arguments, None, rows, rows, callbacks=callbacks, optimizers=optimizers)
trainer.train()
save(
    model,
    loss=trainer.evaluate()["eval_loss"],
    steps=counting.steps,
    best=trainer.state.best_global_step,
)
