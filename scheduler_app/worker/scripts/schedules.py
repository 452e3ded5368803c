"""Keeps a schedule that was planned from the whole loader in step with the data.

With four workers an epoch has a quarter of the steps, so such a schedule would end a quarter of the way. Each
of its steps therefore counts for four, as under Accelerate. That is right wherever the data sets the length
of the training. It is wrong where the script has counted the steps that it really takes, so a schedule's own
length is compared with the loop's, if both are known. A scheduler that steps between passes is left alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from scheduler_app.worker.jobs.optimizers import wind_on
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.course import Course
from scheduler_app.worker.scripts.loops import Kind

LENGTHS = ("total_steps", "T_max", "total_iters")
TOLERANCE = 0.1  # for rounding, and for a warm-up that the length leaves out


class Stretcher:
    def __init__(self, course: Course, steps: int | None) -> None:
        self.course = course
        self.given_steps = steps
        self.counts: dict[str, list[int]] = {}  # by the scheduler's number: the script's calls, and our own
        # For each that steps with the batches, those of the whole loader that one of its steps stands for.
        self.paces: dict[str, float] = {}
        self._schedulers: list[Any] = []
        self._made_after_join: set[int] = set()
        self._patched: set[type] = set()
        self._is_stepping = False

    def watch(self, schedulers: list[Any], *, made_after_join: bool) -> None:
        for scheduler in schedulers:
            if any(scheduler is known for known in self._schedulers):
                continue
            if made_after_join:
                self._made_after_join.add(len(self._schedulers))
            self._schedulers.append(scheduler)
            if type(scheduler) not in self._patched:  # the class, since the object's attributes are its state
                self._patched.add(type(scheduler))
                around(type(scheduler), "step", self._step)

    @property
    def has_schedulers(self) -> bool:
        return bool(self._schedulers)

    def planned_steps(self) -> int | None:
        """How many the loop will take, if the data says so."""
        course = self.course
        feeder = self.course.feeder
        if not (feeder and feeder.length):
            return None
        outermost = course.loops[0]
        epochs: int | None
        if course.epochs is not None:
            epochs = len(course.epochs)
        elif outermost.kind is Kind.SHARD:
            epochs = 1
        else:
            epochs = outermost.length
        return epochs and epochs * max(1, feeder.length // feeder.batches_per_step)

    def steps_to_its_place(self) -> int:
        """Those that this number of workers would have taken."""
        feeder = self.course.feeder
        assert feeder and feeder.length
        in_an_epoch = max(1, feeder.length // feeder.batches_per_step)
        return self.course.epochs_done * in_an_epoch + feeder.place.taken // feeder.batches_per_step - 1

    def in_this_world(self, scheduler: Any, steps: int) -> int:
        """Where a schedule that had taken `steps` stands, now that the number of workers has changed."""
        feeder = self.course.feeder
        for number, known in enumerate(self._schedulers):
            is_by_batches = _innermost(known) is scheduler and str(number) in self.paces
            if not (is_by_batches and feeder and self.course.is_ended_by_its_data):
                continue
            pace = feeder.stretch / self._stretch_of(number, feeder.stretch)
            return round(steps * self.paces[str(number)] / pace)
        return steps

    @contextmanager
    def unstretched(self) -> Iterator[None]:
        was_stepping, self._is_stepping = self._is_stepping, True
        try:
            yield
        finally:
            self._is_stepping = was_stepping

    def _step(self, step: Callable[..., Any], scheduler: Any, *arguments: Any, **options: Any) -> Any:
        number = next((number for number, known in enumerate(self._schedulers) if known is scheduler), None)
        feeder = self.course.feeder
        if number is None or self._is_stepping:  # or it is a part of one that is stepping
            return step(scheduler, *arguments, **options)
        with self.unstretched():
            stretch = self._stretch_of(number, feeder.stretch) if feeder else 1
            if feeder:
                self.paces[str(number)] = feeder.stretch / stretch
            if arguments or options or stretch == 1:
                return step(scheduler, *arguments, **options)
            calls, taken = self.counts.get(str(number), [0, 0])
            due = round((calls + 1) * stretch)
            self.counts[str(number)] = [calls + 1, due]
            inner = _innermost(scheduler)
            # OneCycleLR refuses to step past its end, which rounding may reach a little early.
            left = inner.total_steps - inner.last_epoch if hasattr(inner, "total_steps") else due
            wind_on([scheduler], min(due - taken, left))
            return None

    def _stretch_of(self, number: int, stretch: float) -> float:
        """The steps of this schedule for each of the script's, where those of the data are `stretch`."""
        if stretch == 1:
            return 1
        limit = self.course.step_limit
        steps = self.planned_steps()
        length = _length_of(self._schedulers[number]) or limit
        if steps and abs(length / (steps * stretch) - 1) <= TOLERANCE and limit > steps:
            return stretch
        has_counted = length == self.given_steps or (steps and abs(length / steps - 1) <= TOLERANCE)
        if has_counted or number in self._made_after_join:
            return 1
        if limit == math.inf:
            return stretch
        # Alone it would have reached its limit, where now its data ends first.
        return min(stretch, max(1, limit / steps)) if steps else 1


def _innermost(scheduler: Any) -> Any:
    """Accelerate wraps it."""
    return getattr(scheduler, "scheduler", scheduler)


def _length_of(scheduler: Any) -> int | None:
    scheduler = _innermost(scheduler)
    if parts := getattr(scheduler, "_schedulers", None):
        last = _length_of(parts[-1])
        return last and last + max(getattr(scheduler, "_milestones", None) or [0])
    for function in getattr(scheduler, "lr_lambdas", ()):  # those of transformers
        if length := getattr(function, "keywords", {}).get("num_training_steps"):
            return length
    return next((getattr(scheduler, name) for name in LENGTHS if hasattr(scheduler, name)), None)
