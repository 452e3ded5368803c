"""Hugging Face's Trainer, and its subclasses.

It sees the world, and so splits its data, gathers its metrics and saves by itself. Our callback counts its
steps, passes its logs on, and has it shown a merge before it evaluates or saves.

A restore point holds what the trainer's own checkpoint would: its state, optimizer, scheduler and callbacks.
The weights are the run's, and come only when it joins, so a reference model that it copies before is the
right one. A restarted trainer is handed a checkpoint with only its step, from which it finds its place in the
data.
"""

from __future__ import annotations

import inspect
import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scheduler_app.protocol.messages import Error
from scheduler_app.worker.jobs.data import sample_count
from scheduler_app.worker.jobs.optimizers import wind_on
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import unwrapped
from scheduler_app.worker.scripts.trainers.trainer_run import TrainerRun, may_join

TIMINGS = ("epoch", "_runtime", "_per_second", "_preparation_time")
# Of the trainer's state, what a restart must take as it is now planned, or as it is on this rank.
PLANNED = ("global_step", "max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
OF_RANK = ("is_local_process_zero", "is_world_process_zero")


def adapt(framework: ModuleType, script: ScriptProcess) -> None:
    def make_arguments(init: Callable[..., None], arguments: Any) -> None:
        with script.as_plain_python(is_wanted=script.world_size == 1):
            init(arguments)

    def train(original: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not may_join(script, _obstacle(trainer, script)):
            with script.in_trainer():
                return original(trainer, *arguments, **options)
        kind = type("RoundhouseCallback", (Callback, framework.TrainerCallback), {})
        callback = kind(script, trainer)
        trainer.add_callback(callback)
        if script.setup.training["nodes"] > 1 and not script.setup.merges_each_step:
            trainer.args.average_tokens_across_devices = False  # or each step would wait for a round trip
        call = inspect.signature(original).bind(trainer, *arguments, **options)
        with tempfile.TemporaryDirectory() as folder, script.in_trainer():
            if script.setup.place:
                callback.write_checkpoint(framework, Path(folder))
                call.arguments["resume_from_checkpoint"] = folder
            result = original(*call.args, **call.kwargs)
        callback.run.send_model_if_replaced()
        if script.setup.training["nodes"] > 1 and trainer.args.save_total_limit:
            _remove_rotated_checkpoints(trainer.args)
        return result

    if framework.__name__.endswith("training_args"):
        around(framework.TrainingArguments, "__post_init__", make_arguments)
    else:
        around(framework.Trainer, "train", train)


def _obstacle(trainer: Any, script: ScriptProcess) -> str | None:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "each worker must hold the whole model, and FSDP or DeepSpeed splits it"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size would give each worker its own batch size"
    if trainer.args.world_size != script.world_size:
        return f"it sees {trainer.args.world_size} processes, and the run has {script.world_size}"
    return None


def _remove_rotated_checkpoints(args: Any) -> None:
    """Each rank puts a file into a checkpoint, and rank 0 can remove only those on its own machine."""
    here = {folder.name for folder in Path(args.output_dir).glob("checkpoint-*")}
    of_rank_0 = [here]
    torch.distributed.broadcast_object_list(of_rank_0)
    if args.local_process_index == 0:
        for name in here - of_rank_0[0]:
            shutil.rmtree(Path(args.output_dir, name), ignore_errors=True)


class Callback:
    run: TrainerRun

    def __init__(self, script: ScriptProcess, trainer: Any) -> None:
        self.script = script
        self.trainer = trainer
        self.loss: Any = 0
        # After a change of the number of workers.
        self._repeated_batches = 0
        self._has_lost_its_place = False
        around(trainer, "training_step", self._training_step)

    # Restarting.

    def write_checkpoint(self, framework: ModuleType, folder: Path) -> None:
        args = self.trainer.args
        step = self._step_in_this_world(*self.script.setup.place or ())
        pace = {name: getattr(args, name) for name in ("logging_steps", "eval_steps", "save_steps")}
        state = framework.TrainerState(global_step=step, train_batch_size=args.train_batch_size, **pace)
        state.save_to_json(str(folder / "trainer_state.json"))

        def load_weights(load: Callable[..., None], checkpoint: str, *more: Any, **options: Any) -> None:
            if checkpoint != str(folder):
                load(checkpoint, *more, **options)

        around(self.trainer, "_load_from_checkpoint", load_weights)

    def _place(self) -> list[int]:
        trainer = self.trainer
        place = [trainer.state.global_step, trainer.args.world_size]
        if trainer.args.max_steps <= 0:
            place.append(self._steps_in_an_epoch(trainer.callback_handler.train_dataloader))
        return place

    def _step_in_this_world(self, step: int, world_size: int = 0, steps_in_an_epoch: int = 0) -> int:
        """Of a place. Epochs take fewer steps in a larger world, and each has its last step filled up."""
        args = self.trainer.args
        if args.max_steps > 0 or not steps_in_an_epoch:
            self._has_lost_its_place = True
            return step
        epochs, steps = divmod(step, steps_in_an_epoch)
        in_an_epoch_now = self._steps_in_an_epoch(self.trainer.get_train_dataloader())
        if world_size == args.world_size:  # its batches may have another size
            steps, rest = divmod(steps * in_an_epoch_now, steps_in_an_epoch)
            repeated = world_size if rest else 0
        else:
            steps, repeated = divmod(steps * world_size, args.world_size)
        self._repeated_batches = repeated * args.gradient_accumulation_steps
        return epochs * in_an_epoch_now + steps

    def _steps_in_an_epoch(self, loader: Any) -> int:
        return max(1, math.ceil(len(loader) / self.trainer.args.gradient_accumulation_steps))

    def _remembered(self) -> dict[str, Any]:
        trainer, describe = self.trainer, self.run.describe
        model = [trainer, trainer.model, trainer.optimizer, trainer.lr_scheduler]
        return {
            "step": trainer.state.global_step,
            "state": describe(
                {name: value for name, value in vars(trainer.state).items() if name not in PLANNED + OF_RANK}
            ),
            "rates": [float(group["lr"]) for group in trainer.optimizer.param_groups],
            "scheduler": describe(trainer.lr_scheduler),
            "scaler": describe(trainer.accelerator.scaler),
            "callbacks": {
                name: describe(callback, elsewhere=model) for name, callback in self._callbacks().items()
            },
            "unlogged loss": describe(self._unlogged_loss()),
        }

    def _callbacks(self) -> dict[str, Any]:
        """The user's own, and those that say that they have a state. Trackers start anew."""
        named = {}
        counts: Counter[str] = Counter()
        for callback in self.trainer.callback_handler.callbacks:
            kind = type(callback)
            counts[kind.__name__] += 1
            is_tracker = kind.__module__.startswith("transformers.") and not hasattr(callback, "from_state")
            if callback is not self and not is_tracker:
                named[f"{kind.__name__} {counts[kind.__name__]}"] = callback
        return named

    def _unlogged_loss(self) -> dict[str, Any]:
        names = ("_tr_loss", "_globalstep_last_logged")
        return {name: value for name, value in vars(self.trainer).items() if name in names}

    def _put_back(self, state: Any) -> None:
        trainer, run, restored = self.trainer, self.run, self.run.restored or {}
        if restored and restored["step"] != (self.script.setup.place or [0])[0]:
            # Its checkpoint was damaged, and the run has gone back further. The next start is told so.
            self.script.channel.send(Error("The trainer was started for a later restore point.", ""))
        scheduler = trainer.lr_scheduler
        is_same_plan = restored.get("step") == state.global_step
        if restored:
            run.put_back(restored["state"], vars(state))
            run.put_back(restored["scaler"], trainer.accelerator.scaler)
            for name, callback in self._callbacks().items():
                if name in restored["callbacks"]:
                    run.put_back(restored["callbacks"][name], callback)
        if is_same_plan:
            vars(trainer).update(run.put_back(restored["unlogged loss"], self._unlogged_loss()))
        if restored and isinstance(scheduler, ReduceLROnPlateau):
            run.put_back(restored["scheduler"], scheduler)
            for group, rate in zip(trainer.optimizer.param_groups, restored["rates"], strict=False):
                group["lr"] = rate
        elif not isinstance(scheduler, ReduceLROnPlateau):  # it may have been planned anew
            wind_on([scheduler], state.global_step)

    # Training.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self.trainer
        model = unwrapped(self.script, trainer.model)
        run = self.run = TrainerRun(self.script, model, [trainer.optimizer], self._remembered)
        run.plan(run.step + state.max_steps - state.global_step, by_epochs=args.max_steps <= 0)
        run.tell_of_repeats(self._repeated_batches)
        if self._has_lost_its_place:
            run.warn_of_lost_place()
        if self.script.setup.place:
            state.compute_steps(args, state.max_steps)
            self._put_back(state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """All that follows the step before is done, its evaluation and its save too."""
        self.run.put_back_generators()
        if self.run.sync.keeper is not None:
            self.run.keep_state_if_asked(self._place())

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.run.before_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loss, self.loss = self.loss, 0
        self.run.log_ahead({"loss": loss})
        self.run.count_step(self.trainer.optimizer.param_groups[0]["lr"])
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        needs_merge = self.script.setup.training["nodes"] > 1 or args.load_best_model_at_end
        if needs_merge and (control.should_evaluate or control.should_save or control.should_training_stop):
            self.run.look(may_save=control.should_save)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.run.finish_at(self._place())

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs and not self.run.has_finished:
            others = logs.keys() - {"loss", "learning_rate", "epoch", "eval"}
            self.run.log(**{name: logs[name] for name in others if isinstance(logs[name], int | float)})

    def on_evaluate(self, *_: Any, metrics: dict[str, Any], **__: Any) -> None:
        scores = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        named = {name.removeprefix("eval_"): scores[name] for name in scores if not name.endswith(TIMINGS)}
        self.run.log(eval=True, **named)

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *more: Any, **options: Any
    ) -> Any:
        if not self.run.has_finished:
            self.run.sync.tally.count(sample_count(inputs) or 0)
        loss = step(model, inputs, *more, **options)
        self.loss = self.loss + loss  # it is already divided among the batches of a step
        return loss
