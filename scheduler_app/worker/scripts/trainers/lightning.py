"""Lightning's Trainer, under either of its package names.

Each training loader is replaced by this worker's shard of it. Lightning cannot resume in the middle of an
epoch's data, so a restarted worker sets its counters and schedulers itself, and the shard skips what is done.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import fields
from types import ModuleType
from typing import Any

from torch import Tensor

from scheduler_app.protocol.messages import Cursor
from scheduler_app.worker.jobs.data import sample_count
from scheduler_app.worker.jobs.optimizers import wind_on
from scheduler_app.worker.scripts.frameworks import may_join
from scheduler_app.worker.scripts.joining import unwrapped
from scheduler_app.worker.scripts.patching import around
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import ScriptRun
from scheduler_app.worker.scripts.shard import Shard


def adapt(framework: ModuleType, script: ScriptProcess) -> None:
    def fit(original: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not may_join(script, _obstacle(trainer, script)):
            return original(trainer, *arguments, **options)
        callback_class = type("RoundhouseCallback", (Callback, framework.Callback), {})
        callback = callback_class(script, trainer)
        trainer.callbacks.insert(0, callback)
        if script.setup.rank:  # loggers hear only from the first worker
            sys.modules[f"{framework.__name__}.utilities"].rank_zero_only.rank = script.setup.rank
        fit_loop = sys.modules[f"{framework.__name__}.loops.fit_loop"]
        undo = around(fit_loop, "_process_dataloader", callback.share)
        around(framework.LightningModule, "log", callback.note)
        try:
            return original(trainer, *arguments, **options)
        finally:
            undo()

    around(framework.Trainer, "fit", fit)


def _obstacle(trainer: Any, script: ScriptProcess) -> str | None:
    strategy = type(trainer.strategy).__name__
    if any(word in strategy for word in ("FSDP", "DeepSpeed", "ModelParallel")):
        return f"each worker must hold the whole model, and {strategy} splits it"
    if trainer.world_size != script.setup.processes:
        return f"it has {trainer.world_size} devices, and procs is {script.setup.processes}"
    return None


class EpochGuide:
    """Lightning calls `iter` more often than once an epoch, so passes cannot be counted."""

    salt = 0

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.resume_at: Cursor = (0, 0)

    def begin(self) -> Cursor:
        epoch = self.trainer.current_epoch
        resumed_epoch, batches_done = self.resume_at
        return epoch, batches_done if epoch == resumed_epoch else 0

    def take(self, samples: int) -> None:
        """The callback counts them."""

    def end(self, *, is_spent: bool) -> None:
        """The trainer counts the epochs."""


class Callback:
    run: ScriptRun

    def __init__(self, script: ScriptProcess, trainer: Any) -> None:
        self.script = script
        self.trainer = trainer
        self.place = EpochGuide(trainer)
        self.scored: set[str] = set()  # the names that validation and testing log

    def share(self, process: Callable[..., Any], *arguments: Any) -> Any:
        return Shard(process(*arguments), self.place, self.script)

    def note(
        self, log: Callable[..., Any], module: Any, name: str, value: Any, *more: Any, **options: Any
    ) -> Any:
        if not self.trainer.training:
            self.scored.add(name)
        elif self.script.run and not self.run.has_finished and isinstance(value, Tensor | int | float):
            self.run.log_ahead({} if name in ("loss", "eval") else {name: value})
        return log(module, name, value, *more, **options)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        run = ScriptRun(self.script, unwrapped(self.script, module), trainer.optimizers)
        self.run = run
        if run.has_finished:
            trainer.fit_loop.max_epochs = 0
        elif run.step:
            self._go_to(*run.cursor)
        total = trainer.estimated_stepping_batches
        if 0 < total < math.inf:
            run.plan(int(total))
        run.seed_by_rank()
        run.measure(trainer.optimizers)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        run = self.run
        loop = trainer.fit_loop.epoch_loop
        if run.has_finished:
            return
        run.sync.tally.count(sample_count(batch) or 0)
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor):
            run.log_ahead({"loss": loss.detach().mean() * trainer.accumulate_grad_batches})
        if loop._should_accumulate():
            return
        epoch = trainer.current_epoch
        ends_epoch = loop._num_ready_batches_reached()
        run.cursor = (epoch + 1, 0) if ends_epoch else (epoch, index + 1)
        lr = trainer.optimizers[0].param_groups[0].get("lr", 0.0) if trainer.optimizers else 0.0
        run.count_step(lr)
        ends_last_epoch = ends_epoch and epoch + 1 == trainer.max_epochs
        if ends_last_epoch or 0 <= trainer.max_steps <= trainer.global_step:
            run.finish()  # so that the last validation and checkpoint have the merged model

    def on_train_end(self, *_: Any) -> None:
        self.run.finish()

    def on_validation_end(self, trainer: Any, _: Any) -> None:
        if self.script.run and not trainer.sanity_checking:
            metrics = trainer.callback_metrics.items()
            self.run.log(
                eval=True,
                **{name: value for name, value in metrics if name.split("/dataloader")[0] in self.scored},
            )

    on_test_end = on_validation_end

    def _go_to(self, epoch: int, batch: int) -> None:
        """Sets the trainer's counters and schedulers as if it had trained up to that batch."""
        trainer = self.trainer
        fit_loop = trainer.fit_loop
        loop = fit_loop.epoch_loop
        step = self.run.step
        batches = trainer.num_training_batches
        is_automatic = trainer.lightning_module.automatic_optimization
        if batches < math.inf:  # this also counts the steps of a checkpoint that the script began from
            accumulated = trainer.accumulate_grad_batches
            step = epoch * math.ceil(batches / accumulated) + batch // accumulated
        fit_loop.restarting = False
        fit_loop.reset_restart_stage()
        loop.reset_restart_stage()
        _set(epoch, fit_loop.epoch_progress.total, fit_loop.epoch_progress.current)
        _set(step, loop.automatic_optimization.optim_progress.optimizer.step.total)
        _set(step * len(trainer.optimizers), loop.manual_optimization.optim_step_progress.total)
        _set(epoch * batches + batch if batches < math.inf else step, loop.batch_progress.total)
        loop._batches_that_stepped = step
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau or not is_automatic:
                self.script.warn(
                    f"The {type(config.scheduler).__name__} starts afresh on a restarted worker."
                )
            else:
                due = (step if config.interval == "step" else epoch) // config.frequency
                wind_on([config.scheduler], due - max(0, getattr(config.scheduler, "last_epoch", 0)))
        self.place.resume_at = (epoch, batch)
        iter(fit_loop._data_fetcher)

        def begin_epoch(begin: Callable[..., None], *arguments: Any) -> None:
            undo()
            _set(batch, loop.batch_progress.current)
            begin(*arguments)

        undo = around(loop, "on_run_start", begin_epoch)


def _set(count: int, *trackers: Any) -> None:
    for tracker in trackers:
        for field in fields(tracker):
            setattr(tracker, field.name, count)
