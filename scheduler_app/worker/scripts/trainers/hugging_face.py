"""Hugging Face's Trainer.

Each worker's trainer gets every nth sample of the training set, and so plans its own epochs and schedule. A
restarted one is handed a checkpoint that holds only the step, from which it finds its place in the data.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset, Subset

from scheduler_app.worker.jobs.data import sample_count
from scheduler_app.worker.jobs.optimizers import wind_on
from scheduler_app.worker.scripts.frameworks import may_join
from scheduler_app.worker.scripts.joining import unwrapped
from scheduler_app.worker.scripts.patching import around
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import ScriptRun

STATE_FILE = "trainer_state.json"


def adapt(framework: ModuleType, script: ScriptProcess) -> None:
    # By this method `train` has built the model, and has loaded any checkpoint of the script's own.
    def train(loop: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not may_join(script, _obstacle(trainer, script)):
            return loop(trainer, *arguments, **options)
        run = ScriptRun(script, unwrapped(script, trainer.model))
        callback_class = type("RoundhouseCallback", (Callback, framework.TrainerCallback), {})
        trainer.add_callback(callback_class(run, trainer))
        whole = trainer.train_dataset
        trainer.train_dataset = _share(whole, script)
        if script.setup.rank:  # trackers and the Hub hear only from the first worker
            trainer.is_world_process_zero = lambda: False
            trainer.args.push_to_hub = False
        with tempfile.TemporaryDirectory() as folder:
            if run.step:
                pace = {
                    name: getattr(trainer.args, name)
                    for name in ("logging_steps", "eval_steps", "save_steps")
                }
                _, global_step = run.cursor
                state = framework.TrainerState(global_step=global_step or run.step, **pace)
                state.train_batch_size = trainer.args.train_batch_size
                state.save_to_json(str(Path(folder, STATE_FILE)))
                options["resume_from_checkpoint"] = folder
            result = loop(trainer, *arguments, **options)
        trainer.train_dataset = whole
        return result

    around(framework.Trainer, "_inner_training_loop", train)


def _obstacle(trainer: Any, script: ScriptProcess) -> str | None:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "each worker must hold the whole model, and FSDP or DeepSpeed splits it"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size would give each worker its own batch size"
    if trainer.train_dataset is None and script.setup.training["nodes"] > 1:
        return "it has no train_dataset to split"
    return None


def _share(dataset: Any, script: ScriptProcess) -> Any:
    rank = script.setup.rank
    nodes = script.setup.training["nodes"]
    if nodes == 1:
        return dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return Strided(dataset, rank, nodes)
    # The last turn is filled up from the start, so that all take as many steps.
    indices = [(first + rank) % len(dataset) for first in range(0, len(dataset), nodes)]
    return dataset.select(indices) if hasattr(dataset, "column_names") else Subset(dataset, indices)


class Strided(IterableDataset[Any]):
    def __init__(self, samples: Any, rank: int, nodes: int) -> None:
        self.samples = samples
        self.rank = rank
        self.nodes = nodes

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self.samples)
        while True:
            turn = list(islice(samples, self.nodes))
            if len(turn) < self.nodes:
                return
            yield turn[self.rank]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.samples, "set_epoch"):
            self.samples.set_epoch(epoch)


class Callback:
    def __init__(self, run: ScriptRun, trainer: Any) -> None:
        self.run = run
        self.trainer = trainer
        self.loss: Any = 0
        around(trainer, "training_step", self._training_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self.run
        scheduler = self.trainer.lr_scheduler
        run.plan(run.step + state.max_steps - state.global_step)
        run.seed_by_rank()
        run.measure([self.trainer.optimizer])
        if not run.step:
            return
        state.compute_steps(args, state.max_steps)
        if not isinstance(scheduler, ReduceLROnPlateau):
            wind_on([scheduler], state.global_step)
        if run.has_finished or state.global_step >= state.max_steps:  # it takes one step before it looks
            control.should_training_stop = True
            self.trainer.optimizer.step = lambda: None
            run.finish()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self.run
        loss = self.loss
        self.loss = 0
        if not run.has_finished:
            run.log_ahead({"loss": loss})
            run.cursor = (0, state.global_step)
            run.count_step(self.trainer.optimizer.param_groups[0]["lr"])
        if control.should_training_stop:  # so that the last evaluation and checkpoint have the merged model
            run.finish()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.run.setup.rank:  # only the first worker saves
            control.should_save = False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.run.finish()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs and not self.run.has_finished:
            others = logs.keys() - {"loss", "learning_rate", "epoch", "eval"}
            self.run.log(**{name: logs[name] for name in others if isinstance(logs[name], int | float)})

    def on_evaluate(self, *_: Any, metrics: dict[str, Any], **__: Any) -> None:
        timings = ("epoch", "_runtime", "_per_second", "_preparation_time")
        scores = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        self.run.log(
            eval=True,
            **{name.removeprefix("eval_"): scores[name] for name in scores if not name.endswith(timings)},
        )

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *more: Any, **options: Any
    ) -> Any:
        self.run.sync.tally.count(sample_count(inputs) or 0)
        loss = step(model, inputs, *more, **options)
        self.loss = self.loss + loss  # it is already divided among the batches of a step
        return loss
