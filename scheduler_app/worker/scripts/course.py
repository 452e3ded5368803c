"""Where a script is in its loops, and the moments at which it can be restarted from there.

The state of a script is of use only at a *safe point*: when a loop that can find its place again is about to
begin an iteration. By then the last iteration has stepped its scheduler, updated its average and saved its
files. The safe points are the top of each of `run.epochs`, and the header of the loop that `safe_loop` names.

After a restart the script's memory is put back at the same points, so that whatever it runs on its way there,
such as `total = 0` at the top of the epoch, leaves no trace.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from types import FrameType
from typing import Any

from scheduler_app.protocol.messages import Cursor
from scheduler_app.worker.scripts.loops import Kind, Loop, LoopReader, advice_for, safe_loop
from scheduler_app.worker.scripts.places import Place, Places
from scheduler_app.worker.scripts.stack import Site, Stack, Tripwire, line_of

FROM_THE_STEP = re.compile(r"(for|while)\b.*\.step\b(?!\()")


class Course:
    def __init__(self, stack: Stack, keep_state: Callable[[], None], put_back: Callable[[], None]) -> None:
        self.stack = stack
        self._keep_state = keep_state
        self._put_back = put_back
        self.reader = LoopReader()
        self.places = Places(stack)
        self.step = self.first_step = 0
        self.epochs: range | None = None
        self.epochs_done = 0
        self.was_left_early = False  # and its other epochs count as done
        self.loops: list[Loop] = []  # around the last step
        self.advice = ""  # if they cannot go on after a restart
        self.has_read_a_share = False  # to its end with no step, as a validation does
        self.open_passes: list[Passes] = []
        self._wants_safe_point = False
        self._has_only_a_cursor = False  # it goes on from a checkpoint that has no state of the script's
        self._step_site: Site | None = None
        self._epoch_began_at = 0
        self._tripwire: Tripwire | None = None
        self._is_back = False  # where it was before the restart
        self._resumed_header = ""  # of the loop over a shard, if the script was in the middle of that
        self._skipped = 0  # batches, by the pass that has just been resumed

    @property
    def feeder(self) -> Passes | None:
        """The shard that the loop around the step is going through."""
        for passes in self.open_passes:
            for loop in self.loops:
                if loop.kind is Kind.SHARD and loop.is_in(passes.site):
                    return passes
        return None

    @property
    def step_limit(self) -> float:
        return min((loop.step_limit for loop in self.loops), default=math.inf)

    @property
    def is_ended_by_its_data(self) -> bool:
        """Then more workers each take fewer steps."""
        return self.step_limit == math.inf

    @property
    def last_step(self) -> int | None:
        """Of a loop that counts steps."""
        return self.loops[0].last_step if self.loops else None

    # Saving and restoring.

    def describe(self) -> dict[str, Any]:
        headers = {loop.kind: loop.text for loop in reversed(self.loops)}
        # Until the script is mended to use run.epochs, each pass over its shard is taken for an epoch.
        passes_done = self.feeder.place.number if self.feeder else 0
        return {
            "epochs done": passes_done if self.epochs is None else self.epochs_done,
            "places": self.places.describe(),
            "counted loop": headers.get(Kind.COUNTED, ""),
            "shard loop": headers.get(Kind.SHARD, "") if self.feeder else "",
        }

    def take_up(self, saved: dict[str, Any]) -> None:
        def is_at_the_loop(frame: FrameType) -> bool:
            line = line_of(frame)
            return line == saved["counted loop"] or bool(FROM_THE_STEP.match(line))

        self.epochs_done = saved["epochs done"]
        self._resumed_header = saved["shard loop"]
        self.places.take_up(saved["places"])
        self._tripwire = Tripwire(self.stack, is_at_the_loop, self._go_on)
        self._shadow_enumerate()

    def take_up_cursor(self, cursor: Cursor) -> None:
        """All that a checkpoint from before format 3 knows: the pass, and the batches taken from it."""
        pass_number, batches_taken = cursor
        self.epochs_done = pass_number
        self._has_only_a_cursor = True
        place = Place(salt=0, number=pass_number, taken=batches_taken, began_at=0, is_open=True)
        self.places.take_up({"": asdict(place)})
        self._shadow_enumerate()

    def skip_spent_pass(self, passes: Passes) -> None:
        """Such a checkpoint could also stand behind an epoch's last batch."""
        place = passes.place
        is_spent = bool(passes.length) and place.resume_at == passes.length
        if self._has_only_a_cursor and self.epochs is None and is_spent:
            place.resume_at = None
            self.epochs_done += 1

    # Following the loop.

    def before_step(self) -> None:
        self._remove_tripwire()
        if self.step == self.first_step:
            self._restore_enumerate()
        site = self.stack.site()
        if site != self._step_site:
            self._step_site = site
            self._read_loops()
        elif not self.loops:  # a library's loop, of which nothing is known
            self.advice = advice_for([])

    def after_step(self) -> None:
        self.step += 1
        self.places.note_step()

    def seek_safe_point(self) -> None:
        """Has the state kept at the next one. Loops over epochs and shards report theirs themselves."""
        self._wants_safe_point = True
        loop = safe_loop(self.loops)
        self._remove_tripwire()
        if loop is None:
            self._reach_safe_point()
        elif loop.kind in (Kind.COUNTED, Kind.OWN):
            self._tripwire = Tripwire(self.stack, loop.is_at_header, self._reach_safe_point)

    def count_epochs(self, epochs: range) -> Iterator[int]:
        self._go_on()
        while self.epochs_done < len(epochs):
            self.reader.epoch_lines.update(self.stack.site())
            self._epoch_began_at = self.step
            self._reach_safe_point()
            yield epochs[self.epochs_done]
            self.epochs_done += 1
            self.places.stop_resuming()
            self._is_back = True

    def before_first_batch(self, passes: Passes) -> None:
        self.reader.batch_lines.update(passes.site)
        if passes.place.resume_at is None:
            return
        self._skipped = passes.place.taken
        header = self._resumed_header
        lines = map(line_of, self.stack.frames())
        if header and (header in lines or not self.stack.has_line(header)):
            self._resumed_header = ""
            self._go_on()

    def before_next_steps_batch(self, passes: Passes) -> None:
        if not (self._wants_safe_point and passes is self.feeder):
            return
        # A restart runs the epoch from its top, and so would repeat an earlier pass of it.
        is_first_pass = self.epochs is None or passes.began_at == self._epoch_began_at
        loop = safe_loop(self.loops)
        if is_first_pass and loop and loop.kind is Kind.SHARD:
            self._reach_safe_point()

    def end(self) -> bool:
        """Returns whether a restarted script would find its loops over, and take no more steps."""
        self._go_on()
        self._wants_safe_point = False
        if self.epochs is not None:
            self.was_left_early |= self.epochs_done < len(self.epochs)
            self.epochs_done = max(self.epochs_done, len(self.epochs))
            return not self.advice
        if not self.loops:
            return False
        outermost = self.loops[0]
        return outermost.kind is Kind.COUNTED and not outermost.may_break

    def _read_loops(self) -> None:
        before = self.loops
        self.loops = self.reader.around(self.stack.frames())
        self.stack.drop_copies()
        if not self.loops:
            return
        outermost = self.loops[0]
        is_second_pass = outermost.kind is Kind.SHARD and before and before[0] != outermost
        if outermost.kind is Kind.OWN or is_second_pass:
            self.advice = advice_for(self.loops)

    def _reach_safe_point(self) -> None:
        if self._wants_safe_point:
            self._wants_safe_point = False
            self._keep_state()

    def _go_on(self) -> None:
        """Puts the memory back. A script that was in a shard's loop needs that again, at that loop."""
        self._remove_tripwire()
        if not self._is_back:
            self._put_back()
        if not self._resumed_header:
            self._is_back = True

    def _remove_tripwire(self) -> None:
        if self._tripwire:
            self._tripwire.remove()
            self._tripwire = None

    # Scripts work out their rate from the batch's index, so `enumerate` must go on from where it was too.

    def _shadow_enumerate(self) -> None:
        for module in self.stack.modules():
            vars(module).setdefault("enumerate", self._enumerate)

    def _restore_enumerate(self) -> None:
        for module in self.stack.modules():
            if vars(module).get("enumerate") == self._enumerate:
                del vars(module)["enumerate"]

    def _enumerate(self, iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
        self._skipped = 0
        skipped = None
        for index, item in enumerate(iterable, start):
            if skipped is None:  # if that first item came from a resumed pass, it has set `_skipped`
                skipped = self._skipped
            yield index + skipped, item


class Passes:
    """Follows one shard through its passes."""

    def __init__(self, course: Course, count: Callable[[int], None]) -> None:
        self.course = course
        self.place = course.places.for_new_shard()
        self._count = count
        self.salt = self.place.salt
        self.site: Site = ()  # that asked for the first batch of this pass
        self.began_at = 0  # the step, in this process
        self.stretch = 1.0  # the whole loader's batches for each of the share's
        self.length: int | None = None  # of the share
        self.batches_per_step = 1
        self._last_batch_at: int | None = None  # the step

    @property
    def passed(self) -> int:
        return self.place.passed

    def begin(self) -> Cursor:
        self.began_at = self.course.step
        self._last_batch_at = None
        return self.place.begin(self.course.step)

    def take(self, samples: int) -> None:
        course = self.course
        if self._last_batch_at is None:
            self.site = course.stack.site()
            course.open_passes.append(self)
            course.before_first_batch(self)
        if self._last_batch_at != course.step:
            self._last_batch_at = course.step
            self.batches_per_step = 0
            course.before_next_steps_batch(self)
        self.batches_per_step += 1
        self.place.taken += 1
        self._count(samples)

    def end(self, *, is_spent: bool) -> None:
        self.place.is_open = False
        if is_spent:
            self.place.resume_at = None
            took_no_step = self._last_batch_at == self.began_at == self.course.step
            if took_no_step:
                self.course.has_read_a_share = True
        if self in self.course.open_passes:
            self.course.open_passes.remove(self)
