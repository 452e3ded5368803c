"""What more workers are worth: the steps that one worker needs for a run's final loss, over the run's own.

No waiting is counted here. Between its cells the table is interpolated, in the logarithm of each axis.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

BASIS = (
    "The speed-up was measured on a small transformer, and is estimated for most numbers of workers and "
    "lengths. Your model may gain more or less."
)
ROUND_STEPS = (8, 24, 64, 192, 400)
RUN_STEPS = (200, 800, 2_400, 10_000)
# By workers. A row for each of RUN_STEPS, and a column for each of ROUND_STEPS.
# docs/performance.md has what was measured: 200 and 2,400 steps, in the rounds that fit a node's link.
# The other cells are estimated from those.
IN_ROUNDS = {
    2: (
        (1.2, 1.1, 1.1, 1.0, 1.0),
        (1.5, 1.4, 1.2, 1.1, 1.0),
        (1.8, 1.7, 1.4, 1.1, 1.1),
        (1.8, 1.8, 1.6, 1.4, 1.2),
    ),
    4: (
        (1.1, 1.1, 1.1, 1.0, 1.0),
        (2.1, 1.8, 1.4, 1.1, 1.1),
        (3.1, 2.9, 1.9, 1.3, 1.2),
        (3.2, 3.1, 2.6, 2.0, 1.6),
    ),
    8: (
        (1.1, 1.1, 1.1, 1.0, 1.0),
        (2.6, 2.0, 1.5, 1.1, 1.1),
        (4.6, 3.6, 2.1, 1.4, 1.3),
        (4.8, 4.2, 3.2, 2.3, 1.8),
    ),
}
# By the GPUs of one worker, which average their gradients in every step.
SYNCHRONOUS = {1: 1.0, 2: 1.8, 4: 3.2, 8: 5.0}


def speed_up(workers: int, round_steps: float, run_steps: float) -> float:
    """More workers or a longer run than the table has gain no more. In longer rounds the gain fades."""

    def of_workers(count: int) -> float:
        if count == 1:
            return 1.0
        rows = dict(zip(RUN_STEPS, IN_ROUNDS[count], strict=True))
        return _interpolated(RUN_STEPS, run_steps, lambda steps: in_row(rows[steps]))

    def in_row(row: Sequence[float]) -> float:
        return _interpolated(ROUND_STEPS, round_steps, lambda steps: row[ROUND_STEPS.index(steps)])

    gain = _interpolated((1, *IN_ROUNDS), workers, of_workers) - 1
    return 1 + gain * ROUND_STEPS[-1] / max(round_steps, ROUND_STEPS[-1])


def synchronous_speed_up(processes: int) -> float:
    return _interpolated(tuple(SYNCHRONOUS), processes, SYNCHRONOUS.__getitem__)


def steps_to_match(steps_alone: float, workers: int, round_steps: float) -> int:
    """The steps on each of several workers that reach the loss of so many on one."""

    def worth(steps: int) -> float:
        return steps * speed_up(workers, round_steps, steps)

    lengths = range(10 * math.ceil(steps_alone))
    return max(1, bisect_left(lengths, steps_alone - 1e-3, key=worth))  # A rounding error adds no step.


def _interpolated(axis: Sequence[int], at: float, value_at: Callable[[int], float]) -> float:
    at = min(max(at, axis[0]), axis[-1])
    index = max(1, bisect_left(axis, at))
    below, above = axis[index - 1], axis[index]
    share = math.log(at / below) / math.log(above / below)
    return (1 - share) * value_at(below) + share * value_at(above)
