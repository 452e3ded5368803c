"""How far a run has come, and the arithmetic of its data leases."""

import math
from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

from scheduler_app.errors import RunFailed
from scheduler_app.protocol.messages import Cursor, Range
from scheduler_app.spec.settings import watched_by


class Progress(BaseModel):
    """All that a checkpoint holds beside tensors. It is saved only between two rounds, so a round that a
    crash cuts short leaves no trace, and its data is dealt again.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    rounds: int = 0
    steps: int = 0  # that each worker was asked for
    behind: tuple[int, ...] = ()  # how many of those each fragment lacks; unknown before format 3
    samples: int = 0  # that are in every fragment
    missed_steps: int = 0  # of a script's workers, while they were lost
    missed_samples: int = 0
    dealt: int = 0  # every position below has been merged, except those in `returned`
    returned: tuple[Range, ...] = ()
    cursors: dict[int, Cursor] = {}  # by world rank
    world_size: int = 0  # that the cursors are for; 0 in format 1
    evaluated: int = 0  # the rounds done at the last evaluation
    result: dict[str, float] = {}
    best: float | None = None
    evaluations_without_gain: int = 0
    planned_rounds: int = 0  # the run's length at the last evaluation

    def waited(self, length: int) -> int:
        """Evaluations without gain. A resume that lengthens the run asks for another chance."""
        return self.evaluations_without_gain if self.planned_rounds == length else 0

    def with_result(self, result: dict[str, float], rounds: int, length: int, best: str | None) -> "Progress":
        """After an evaluation of the model as it was after `rounds`."""
        changes = {"evaluated": rounds, "result": result, "planned_rounds": length}
        if best:
            name, highest = watched_by(best, result)
            if name not in result:
                returned = ", ".join(result) or "nothing"
                raise RunFailed("job_error", f"best watches {name}, but evaluate returns {returned}.")
            value, sign = result[name], 1 if highest else -1
            if math.isfinite(value) and (self.best is None or sign * value > sign * self.best):
                changes |= {"best": value, "evaluations_without_gain": 0}
            else:
                changes |= {"evaluations_without_gain": self.waited(length) + 1}
        return self.model_copy(update=changes)

    def for_world(self, size: int) -> "Progress":
        """Shares out among `size` processes what others have read of an iterable's epoch.

        That is exact where each takes every `world_size`th batch of one order, and the best guess elsewhere.
        """
        before = self.world_size or max(self.cursors, default=-1) + 1
        cursors = self.cursors
        if before != size and cursors:
            epoch = min(cursors.values())[0]
            read = [batches for at, batches in cursors.values() if at == epoch]
            share, extra = divmod(sum(read) * len(cursors) // len(read), size)
            cursors = {rank: (epoch, share + (rank < extra)) for rank in range(size)}
        return self.model_copy(update={"cursors": cursors, "world_size": size})


def length(ranges: list[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def split(ranges: list[Range], count: int) -> tuple[list[Range], list[Range]]:
    """The first `count` positions, and the rest, both in their order."""
    first, rest = [], []
    for start, stop in ranges:
        middle = min(stop, start + count)
        count -= middle - start
        first += [(start, middle)] if start < middle else []
        rest += [(middle, stop)] if middle < stop else []
    return first, rest


def joined(ranges: Iterable[Range]) -> list[Range]:
    """Sorted, without empty ones, and with neighbours made one."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        elif start < stop:
            result.append((start, stop))
    return result
