"""A loop that goes on with other arguments, other code or another number of workers has planned anew.

Its schedules are wound to where the earlier ones had come. With other workers a step stands for another
amount of data, so a pass is shared out anew from its next batch, and a schedule keeps its place in the data.
What the script works out by itself from its steps cannot be moved, and is refused.
"""

from __future__ import annotations

from typing import Any, NoReturn

from scheduler_app.worker.scripts.course import Course
from scheduler_app.worker.scripts.memory import Memory
from scheduler_app.worker.scripts.rates import wind_to
from scheduler_app.worker.scripts.schedules import Stretcher
from scheduler_app.worker.scripts.script_process import ScriptProcess

SPLITS_BY_ITSELF = (
    "The number of workers has changed, and the loop takes its batches from no run.shard. If it finds them "
    "by the step and the rank, some rows are trained again or skipped."
)
RATE_WOULD_JUMP = (
    "The script sets its rate by hand and counts its steps, of which its epochs now take another number. So "
    "the rate would jump, where a scheduler of torch.optim would not."
)
TOTAL_HAS_MOVED = (
    "The loop's total of steps depends on the number of workers, so it would train too much or too little "
    "from here, where a loop over run.epochs would not."
)


class Replanning:
    def __init__(self, script: ScriptProcess, course: Course, stretcher: Stretcher) -> None:
        self.script = script
        self.course = course
        self.stretcher = stretcher
        self.has_had_other_world = False  # at any start
        self._earlier_world_size = script.world_size
        self._earlier_last_step: int | None = None  # if only the number of workers has changed since
        self._rates_seen: set[float] = set()  # two at most

    @property
    def _has_other_world(self) -> bool:
        return self._earlier_world_size != self.script.world_size

    def note_rate(self, rate: Any) -> None:
        if len(self._rates_seen) < 2 and isinstance(rate, float):
            self._rates_seen.add(rate)

    def describe(self) -> dict[str, Any]:
        return {
            "has had other world": self.has_had_other_world,
            "rates seen": list(self._rates_seen),
            "last step": self.course.last_step,
            "paces": self.stretcher.paces,
        }

    def take_up(self, saved: dict[str, Any], world_size: int, *, is_same_otherwise: bool) -> None:
        """After the course and the stretcher have. `world_size` is that of the state."""
        self._earlier_world_size = world_size
        self.has_had_other_world = saved["has had other world"] or self._has_other_world
        self._rates_seen = set(saved["rates seen"])
        self.stretcher.paces = saved["paces"]
        if not self._has_other_world:
            return
        self.stretcher.counts = {}
        for place in self.course.places.all.values():
            place.share_out(world_size, self.script.world_size)
        if is_same_otherwise:
            self._earlier_last_step = saved["last step"]

    def wind_schedulers(self, memory: Memory) -> None:
        if self._has_other_world:  # it waits for the first step
            return
        with self.stretcher.unstretched():
            for scheduler, steps in memory.unwound():
                wind_to(scheduler, steps)

    def before_first_step(self, memory: Memory) -> None:
        """Only now is it known how the loop takes its data."""
        course = self.course
        if not self._has_other_world:
            return
        sets_rate_by_hand = len(self._rates_seen) > 1 and not self.stretcher.has_schedulers
        counts_its_steps = course.reader.step_lines or memory.has_counter_at(course.step)
        if sets_rate_by_hand and counts_its_steps and course.is_ended_by_its_data:
            self._refuse(RATE_WOULD_JUMP)
        if self._earlier_last_step not in (None, course.last_step):
            self._refuse(TOTAL_HAS_MOVED)
        with self.stretcher.unstretched():
            for scheduler, steps in memory.unwound():
                wind_to(scheduler, self.stretcher.in_this_world(scheduler, steps))
        if self.script.rank == 0 and not course.places.all and course.epochs is None:
            self.script.warn(SPLITS_BY_ITSELF)

    def check_end(self) -> None:
        """A total that has fallen may leave the loop no step to take."""
        if self.course.step == self.course.first_step < (self._earlier_last_step or 0):
            self._refuse(TOTAL_HAS_MOVED)

    def _refuse(self, why: str) -> NoReturn:
        nodes = self._earlier_world_size // self.script.setup.processes
        self.script.refuse(f"{why} The run keeps its checkpoint: resume with --nodes {nodes}.")
