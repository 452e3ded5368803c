"""The `run` of a script that has a loop of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from scheduler_app.protocol import messages as m
from scheduler_app.worker.jobs.optimizers import wind_on
from scheduler_app.worker.scripts.course import Course, Passes
from scheduler_app.worker.scripts.memory import visible_schedulers
from scheduler_app.worker.scripts.places import Place
from scheduler_app.worker.scripts.replanning import Replanning
from scheduler_app.worker.scripts.schedules import Stretcher
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import ScriptRun
from scheduler_app.worker.scripts.shard import Shard, repeat_instead_of_cycling
from scheduler_app.worker.scripts.values import has_state

FINDS_ITS_PLACE = re.compile(r"\.epochs\(|\.step\b(?!\s*\()")
CALLS_FINISH = re.compile(r"(?<!wandb)\.finish\(")
OTHER_BATCHES = (
    "The loader's length has changed in mid-epoch. It goes on at the same batch's number, so in this epoch "
    "some rows are trained again or skipped."
)
EVALUATES_A_SHARE = (
    "A shard is read with no step, so the script seems to evaluate only its worker's share, and the lowest "
    "rank's result counts. Give run.shard only the training data."
)
ONE_TRAINING = (
    "The end of run.epochs is the end of the run. Put all the training into that one loop, and tell its "
    "phases apart by the epoch."
)


class OwnLoopRun(ScriptRun):
    def __init__(
        self,
        script: ScriptProcess,
        model: nn.Module,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        steps: int | None,
    ) -> None:
        self.course = Course(script.stack, self._keep_state, self._put_back_memory)
        self.stretcher = Stretcher(self.course, steps)
        self.replanning = Replanning(script, self.course, self.stretcher)
        self.is_putting_back = False
        self._outputs: dict[str, Any] | None = None  # from before the restart, until the first step
        self._given_schedulers = list(schedulers)
        self._advice_given = ""
        self._first_shard: Shard | None = None
        self._needs_new_seed = False  # since the generators of its state are another worker's
        seen = [
            scheduler
            for scheduler in visible_schedulers(script.stack)
            if not any(scheduler is given for given in schedulers)
        ]
        super().__init__(script, model, optimizers, [*schedulers, *seen])
        self.course.step = self.course.first_step = self._step
        self.stretcher.watch(self.memory.schedulers, made_after_join=False)
        repeat_instead_of_cycling(script.stack.modules())
        self.watch_looks(script.stack.site)
        self._calls_finish = any(map(CALLS_FINISH.search, script.stack.sources()))

    @property
    def step(self) -> int:
        self.course.reader.step_lines.update(self.script.stack.site()[-1:])
        return self._step

    def shard(self, loader: Any) -> Any:
        passes = Passes(self.course, lambda samples: self.sync.tally.count(samples))
        shard = Shard(loader, passes, self.script)
        if self._first_shard is None:
            self._first_shard = shard
        passes.stretch, passes.length = shard.measure()
        self.course.skip_spent_pass(passes)
        self._check_place(passes.place, shard, len(loader) if passes.length else None)
        return shard

    def _check_place(self, place: Place, shard: Shard, length: int | None) -> None:
        """Says so if a pass cannot go on exactly where it was. `length` is the whole loader's."""
        has_other_length = None not in (length, place.length) and length != place.length
        place.length = length if shard.is_split_by_us else None
        if not shard.is_split_by_us:  # a sampler's shares cannot begin in the middle of a turn
            self.tell_of_repeats(place.passed)
            place.passed = 0
        elif has_other_length and place.resume_at and self.is_changed:
            self.script.warn(OTHER_BATCHES)

    def epochs(self, *bounds: int) -> Epochs:
        if self.course.epochs is not None:
            self.script.refuse(f"run.epochs is called twice. {ONE_TRAINING}")
        self.course.epochs = range(*bounds)
        return Epochs(self, self.course.epochs)

    def keep(self, **things: Any) -> None:
        for name, thing in things.items():
            if not (isinstance(thing, dict | list) or has_state(thing) or hasattr(thing, "__dict__")):
                self.script.refuse(
                    f"run.keep's {name} is a {type(thing).__name__}, which cannot be restored in place. "
                    f'Put it into a dict: run.keep({name}={{"value": {name}}}).'
                )
            self.is_putting_back = True
            with self.as_ours():
                self.memory.keep(name, thing)
            self.is_putting_back = False

    def log(self, *, eval: bool = False, **values: Any) -> None:
        if eval and self.course.has_read_a_share and self.setup.training["nodes"] > 1:
            self.course.has_read_a_share = False
            self.script.warn(EVALUATES_A_SHARE)
        super().log(eval=eval, **values)

    def finish(self) -> None:
        with self.as_ours():
            can_restart_here = self.course.end()
            if not self.has_finished:
                self._finish(can_restart_here=can_restart_here)

    def _finish(self, *, can_restart_here: bool) -> None:
        self.replanning.check_end()
        super()._finish(can_restart_here=can_restart_here)

    def before_step(self) -> None:
        course = self.course
        if self.has_finished:
            self._refuse_late_step()
            return
        with self.as_ours():
            course.before_step()
            if course.advice and not self._advice_given:
                self._give_advice(course.advice)
            if course.step == course.first_step:
                self._note_first_step()
            if self.looks:
                self.looks.before_step()

    def count_step(self, lr: Any = 0.0) -> None:
        with self.as_ours():
            self.course.after_step()
        self.replanning.note_rate(lr)
        super().count_step(lr)
        if self._step == self.course.last_step and not (self.has_finished or self._calls_finish):
            self._keep_last_state()

    def _keep_last_state(self) -> None:
        """For an extension. When the script ends it is too late: it has left its loop by then."""
        if self.setup.rank == 0:
            self.sync.keeper = 0
            with self.as_ours():
                self._keep_state_soon()

    def _note_first_step(self) -> None:
        self.stretcher.watch(visible_schedulers(self.script.stack), made_after_join=True)
        self.replanning.before_first_step(self.memory)
        self.memory.note_first_step(self.course.loops)
        self.script.outputs.note_first_step()
        self._outputs = None
        self._tell_plan()

    def _tell_plan(self) -> None:
        steps = self.stretcher.planned_steps()
        if steps and steps <= self.course.step_limit:
            if self.replanning.has_had_other_world:
                steps += self._step - self.stretcher.steps_to_its_place()
            self.plan(steps, by_epochs=True)
        elif steps := self.stretcher.given_steps or self.course.last_step:
            share = self._first_shard.told_length if self._first_shard is not None else 0
            self.plan(steps, by_epochs=bool(share) and steps % share == 0)  # as in `epochs * len(loader)`

    def _give_advice(self, advice: str) -> None:
        self._advice_given = advice
        if self._step == self.course.first_step > 0:
            self._refuse_to_go_on(advice)
        if self.group.leads:
            self.channel.send(m.CannotGoOn(advice))

    def _refuse_to_go_on(self, advice: str) -> None:
        where = f"The run is at step {self._step:,}, and keeps its checkpoint."
        self.script.refuse(f"{where} {advice} Then `resume --job` goes on.")

    def _refuse_late_step(self) -> None:
        if self.course.epochs is not None and self.setup.training["nodes"] > 1:
            self.script.refuse(f"The optimizer steps after the last epoch. {ONE_TRAINING}")
        self.script.warn("The optimizer steps after run.finish(). Those steps are not in the run's model.")

    # Restore points.

    def _how_it_restarts(self) -> dict[str, Any]:
        """Before the first step, only the script's text can tell whether it could take in a latecomer."""
        return {"waits_for_all": not any(map(FINDS_ITS_PLACE.search, self.script.stack.sources()))}

    def _keep_state_soon(self) -> None:
        self.course.seek_safe_point()

    def _describe(self) -> dict[str, Any]:
        is_in_its_loop = not (self.course.advice or self.course.was_left_early)
        self.place = [self._step] if is_in_its_loop else []  # without one it is neither extended nor reshared
        return self.memory.describe() | {
            "orders": self._orders,
            "replanning": self.replanning.describe(),
            "course": self.course.describe(),
            "stretched": self.stretcher.counts,
            "outputs": self.script.outputs.describe(),
            "advice": self.course.advice,
            "code": self.setup.bundle,
        }

    def _put_back(self, state: dict[str, Any] | None, *, is_own: bool) -> None:
        # On its way to the loop it draws what it drew the first time, which may be its data.
        self.seed_by_rank(0 if state and "course" in state else self._step)
        if state and "course" in state:
            self._needs_new_seed = not is_own
            if state["advice"] and state["code"] == self.setup.bundle:
                self._refuse_to_go_on(state["advice"])
            self.memory.take_up(state, is_own=is_own, is_changed=self.is_changed)
            self.course.take_up(state["course"])
            self.stretcher.counts = state["stretched"]
            if "replanning" in state:
                is_same = state["orders"] | {"world size": self.world_size} == self._orders
                self.replanning.take_up(
                    state["replanning"], self.earlier_world_size, is_same_otherwise=is_same
                )
            self.replanning.wind_schedulers(self.memory)
            self._outputs = state["outputs"] if is_own else None
        elif self._step:  # a checkpoint from before format 3
            self._wind_schedulers()
            self.course.take_up_cursor(self.cursor)

    def _wind_schedulers(self) -> None:
        """Those that were given to join are taken to count steps, and the others epochs."""
        epochs_done, _ = self.cursor
        others = self.memory.schedulers[len(self._given_schedulers) :]
        wind_on(self._given_schedulers, min(self._step, self.stretcher.given_steps or self._step))
        wind_on([scheduler for scheduler in others if not hasattr(scheduler, "patience")], epochs_done)

    def _put_back_memory(self) -> None:
        self.is_putting_back = True
        with self.as_ours():
            unmade = self.memory.put_back()
            self.replanning.wind_schedulers(self.memory)
        if self._needs_new_seed:
            self._needs_new_seed = False
            self.seed_by_rank(self._step)
        if unmade:
            self._refuse_to_go_on(
                f"`{unmade[0]}` is made within the loop, so a restart has nothing to put its state into. "
                "Make it before the loop."
            )
        if self._outputs:
            self.script.outputs.put_back(self._outputs)
        self.is_putting_back = False


class Epochs:
    """It has a length, for a progress bar."""

    def __init__(self, run: OwnLoopRun, epochs: range) -> None:
        self.run = run
        self.epochs = epochs

    def __len__(self) -> int:
        return len(self.epochs[self.run.course.epochs_done :])

    def __iter__(self) -> Iterator[int]:
        self.run.script.outputs.is_setting_up = False
        yield from self.run.course.count_epochs(self.epochs)
        self.run.finish()
