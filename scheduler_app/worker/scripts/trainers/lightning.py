"""Lightning's Trainer, under either of its package names.

It sees the world, and so splits its data, reduces its metrics and saves by itself. Our callbacks count its
steps and pass its logs on. One comes before the user's and one after them, so that they see merged weights,
and so that what they remember is complete when it is kept.

A restore point holds the trainer's own checkpoint, without the weights, which are the run's. Lightning
resumes from that in the middle of an epoch, but would begin the epoch's data anew. So we skip the batches
that are done.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from scheduler_app.worker.jobs.data import sample_count
from scheduler_app.worker.jobs.optimizers import wind_on
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.rates import wind_to
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import unwrapped
from scheduler_app.worker.scripts.trainers.fabric import SHARDING, take_to_world
from scheduler_app.worker.scripts.trainers.trainer_run import TrainerRun, may_join

# The optimizers' state is kept apart, and the rest is as the restarted program has it.
NOT_KEPT = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


def adapt(framework: ModuleType, script: ScriptProcess) -> None:
    def fit(original: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not may_join(script, _obstacle(trainer, script)):
            with script.in_trainer():
                return original(trainer, *arguments, **options)
        last = type("RoundhouseCallback", (Last, framework.Callback), {})(script, trainer)
        first = type("RoundhouseFirstCallback", (First, framework.Callback), {})(last)
        trainer.callbacks.insert(0, first)
        # Each step would wait for a round trip, to ask for a signal that no worker gets.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
        undo = around(framework.LightningModule, "log", last.note)
        try:
            with script.in_trainer():
                result = original(trainer, *arguments, **options)
        finally:
            if not last.run:  # a tuner has only searched
                undo()
                trainer.callbacks = [
                    callback for callback in trainer.callbacks if callback not in (first, last)
                ]
        if last.run:
            last.run.finish()
            last.run.send_model_if_replaced()
        return result

    take_to_world(framework.Trainer, script, any_ddp="ddp_find_unused_parameters_true")
    around(framework.Trainer, "fit", fit)


def _obstacle(trainer: Any, script: ScriptProcess) -> str | None:
    strategy = type(trainer.strategy).__name__
    if any(word in strategy.lower() for word in SHARDING):
        return f"each worker must hold the whole model, and {strategy} splits it"
    if trainer.world_size != script.world_size:
        return f"it has {trainer.world_size} devices, and procs is {script.setup.processes}"
    return None


def _have_it_overwrite_later_saves(callback: Any) -> None:
    """Those from past the restore point. It would take them for another run's, and add -v1 to its names."""
    if hasattr(callback, "best_k_models"):
        callback.file_exists = lambda path, trainer: path in callback.best_k_models


def _reopen(loop: dict[str, Any], batches_in_an_epoch: float) -> None:
    """At its end Lightning counts the last epoch as done, even if it was cut short, and keeps its batches."""
    batches = loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] or batches["current"]["processed"] >= batches_in_an_epoch:
        batches["current"] = dict.fromkeys(batches["current"], 0)
        batches["is_last_batch"] = False
        return
    for counts in loop["epoch_progress"].values():
        counts["processed"] -= 1
        counts["completed"] -= 1


class First:
    def __init__(self, last: Last) -> None:
        self.last = last

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Lightning has put its checkpointing callbacks last by now."""
        if self.last not in trainer.callbacks:
            trainer.callbacks.append(self.last)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        run = self.last.run
        if not run or run.has_finished:
            return
        run.sync.tally.count(sample_count(batch) or 0)
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor):
            run.log_ahead({"loss": loss.detach().mean() * trainer.accumulate_grad_batches})
        if not trainer.fit_loop.epoch_loop._should_accumulate():
            run.count_step(
                trainer.optimizers[0].param_groups[0].get("lr", 0.0) if trainer.optimizers else 0.0
            )

    def on_train_batch_start(self, *_: Any) -> None:
        if self.last.run and not self.last.run.has_finished:
            self.last.run.put_back_generators()
            self.last.run.before_step()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self.last.run and self.last.run.looks and not trainer.sanity_checking:
            self.last.run.look(may_save=False)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        if self.last.run:
            self.last.run.finish_at([trainer.global_step])


class Last:
    def __init__(self, script: ScriptProcess, trainer: Any) -> None:
        self.script = script
        self.trainer = trainer
        self.run: TrainerRun | None = None
        self.scored: set[str] = set()  # the names that validation and testing log
        self._batches_before = math.inf  # in an epoch, before a restart
        self._unwound: dict[
            int, int
        ] = {}  # how far the schedulers that were planned anew had come, by number

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self.run:  # a second training, which runs as it is
            return
        run = self.run = TrainerRun(
            self.script, unwrapped(self.script, module), trainer.optimizers, self._remembered
        )
        if run.step:
            self._restore(run)
            for callback in trainer.checkpoint_callbacks:
                _have_it_overwrite_later_saves(callback)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not self.run or self.run.has_finished:
            return
        total = trainer.estimated_stepping_batches
        by_epochs = total != trainer.max_steps
        done = self.run.step
        if done:
            self._skip_batches(self.run)
            self._wind_schedulers(by_epochs=by_epochs)
        if 0 < total < math.inf:
            if by_epochs and self.run.earlier_world_size != self.run.world_size:
                done = self._steps_to_its_place()
            self.run.plan(int(total) + self.run.step - done, by_epochs=by_epochs)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """A restart would leave out what is to follow this batch, so the state then waits for the next."""
        loop = trainer.fit_loop.epoch_loop
        if not self.run or self.run.sync.keeper is None or loop._should_accumulate() or trainer.should_stop:
            return
        is_validated = loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
        if not (is_validated or loop._num_ready_batches_reached() or loop._is_training_done):
            self.run.look(may_save=False)  # on every worker, so that none runs past this step
            self.run.keep_state_if_asked([trainer.global_step])

    def note(
        self, log: Callable[..., Any], module: Any, name: str, value: Any, *more: Any, **options: Any
    ) -> Any:
        if not self.trainer.training:
            self.scored.add(name)
        elif self.run and not self.run.has_finished and isinstance(value, Tensor | int | float):
            self.run.log_ahead({} if name in ("loss", "eval") else {name: value})
        return log(module, name, value, *more, **options)

    def on_validation_end(self, trainer: Any, _: Any) -> None:
        if self.run and not trainer.sanity_checking:
            metrics = trainer.callback_metrics.items()
            scores = {name: value for name, value in metrics if name.split("/dataloader")[0] in self.scored}
            self.run.log(eval=True, **scores)

    on_test_end = on_validation_end

    # Restarting.

    def _remembered(self) -> dict[str, Any]:
        assert self.run
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        for state in checkpoint["optimizer_states"]:
            state["state"] = {}
        if "current_model_state" not in checkpoint:  # or else those are an average, which is not the run's
            del checkpoint["state_dict"]
        if self.run.has_finished:
            _reopen(checkpoint["loops"]["fit_loop"], self.trainer.num_training_batches)
        kept = {name: value for name, value in checkpoint.items() if name not in NOT_KEPT}
        return {"checkpoint": self.run.describe(kept), "batches": self.trainer.num_training_batches}

    def _restore(self, run: TrainerRun) -> None:
        """Lightning goes on to restore its loops, optimizers and schedulers from what its connector holds."""
        connector = self.trainer._checkpoint_connector
        with run.as_ours():
            checkpoint = connector.dump_checkpoint(weights_only=False)
            moments = [state["state"] for state in checkpoint["optimizer_states"]]
            if run.restored:
                restored = run.put_back(run.restored["checkpoint"])
                if run.is_changed:
                    self._take_new_rates(restored, checkpoint)
                checkpoint |= restored
                self._batches_before = run.restored["batches"]
            else:
                self._go_to_cursor(run, checkpoint)
            for state, own in zip(checkpoint["optimizer_states"], moments, strict=True):
                state["state"] = own
            connector._loaded_checkpoint = checkpoint
            connector.restore_datamodule()
            self.trainer.lightning_module.on_load_checkpoint(checkpoint)
            connector.restore_callbacks()

    def _take_new_rates(self, restored: dict[str, Any], fresh: dict[str, Any]) -> None:
        """Lightning would restore the old length of a schedule too. One that follows a metric has none."""
        configs = self.trainer.lr_scheduler_configs
        if len(configs) != len(restored["lr_schedulers"]):
            return
        for index, optimizer in enumerate(self.trainer.optimizers):
            own = [number for number, config in enumerate(configs) if config.scheduler.optimizer is optimizer]
            saved = [restored["lr_schedulers"][number] for number in own]
            if any(configs[number].reduce_on_plateau for number in own):
                continue
            if any("last_epoch" not in state for state in saved):
                continue
            restored["optimizer_states"][index] = fresh["optimizer_states"][index]
            for number, state in zip(own, saved, strict=True):
                self._unwound[number] = state["last_epoch"]
                restored["lr_schedulers"][number] = fresh["lr_schedulers"][number]

    def _wind_schedulers(self, *, by_epochs: bool) -> None:
        trainer = self.trainer
        has_other_epochs = self._batches_before not in (math.inf, trainer.num_training_batches)
        for number, steps in self._unwound.items():
            config = trainer.lr_scheduler_configs[number]
            if by_epochs and has_other_epochs and config.interval == "step":
                steps = self._steps_to_its_place() // config.frequency
            wind_to(config.scheduler, steps)

    def _steps_to_its_place(self) -> int:
        """Those that this number of workers would have taken."""
        trainer = self.trainer
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        in_an_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        in_this_epoch = math.ceil(batches / trainer.accumulate_grad_batches) % in_an_epoch
        return trainer.current_epoch * in_an_epoch + in_this_epoch

    def _batches_in_this_world(self, run: TrainerRun, done: int) -> int:
        """An epoch has fewer in a larger world."""
        if done >= self._batches_before:
            return self.trainer.num_training_batches
        if run.earlier_world_size == run.world_size:  # its batches have another size
            done, rest = divmod(done * self.trainer.num_training_batches, int(self._batches_before))
            run.tell_of_repeats(1 if rest else 0)
            return done
        if done and 1 in (run.earlier_world_size, run.world_size):  # alone, it draws another order
            run.warn_of_lost_place()
        done, repeated = divmod(done * run.earlier_world_size, run.world_size)
        run.tell_of_repeats(repeated)
        return min(done, self.trainer.num_training_batches - 1)

    def _go_to_cursor(self, run: TrainerRun, checkpoint: dict[str, Any]) -> None:
        """A checkpoint from before format 3 has only the step, the epoch and the batch."""
        epoch, batch = run.cursor
        loop = checkpoint["loops"]["fit_loop"]
        for counts, count in (
            (loop["epoch_progress"]["total"], epoch),
            (loop["epoch_progress"]["current"], epoch),
            (loop["epoch_loop.batch_progress"]["current"], batch),
            (
                loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"],
                run.step,
            ),
            (loop["epoch_loop.manual_optimization.optim_step_progress"]["total"], run.step),
        ):
            counts.update(dict.fromkeys(counts, count))
        for config in self.trainer.lr_scheduler_configs:
            if not config.reduce_on_plateau:
                wind_on(
                    [config.scheduler], (run.step if config.interval == "step" else epoch) // config.frequency
                )
        wound = self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint |= {name: wound[name] for name in ("optimizer_states", "lr_schedulers")}

    def _skip_batches(self, run: TrainerRun) -> None:
        trainer = self.trainer
        fit_loop = trainer.fit_loop
        counts = fit_loop.epoch_loop.batch_progress.current
        if self._batches_before == math.inf:
            run.warn_of_lost_place()
        elif self._batches_before != trainer.num_training_batches:
            fewer = counts.processed - self._batches_in_this_world(run, counts.processed)
            vars(counts).update({name: count - fewer for name, count in vars(counts).items()})
        loaders = fit_loop._combined_loader.flattened
        if any(hasattr(loader, "state_dict") for loader in loaders):  # it finds its place by itself
            return
        for loader in loaders:
            sys.modules[type(fit_loop).__module__]._set_sampler_epoch(loader, trainer.current_epoch)
        fetcher = iter(fit_loop._data_fetcher)
        for _ in range(counts.processed):
            next(fetcher)
        fetcher.fetched -= counts.processed  # Lightning adds them again
