"""What a loss is worth, in one worker's steps."""

from itertools import pairwise

from benchmarks.support.timing import require


def steps_for(loss: float, alone: dict[int, float]) -> float:
    """`alone` has one worker's final loss by the length of its schedule.

    Between two lengths, and beyond them, the loss is taken to fall with the logarithm of the steps.
    """
    spans = list(pairwise(sorted(alone.items())))
    (fewer, higher), (more, lower) = next((span for span in spans if span[1][1] <= loss), spans[-1])
    require(higher > lower, f"One worker gains nothing from {fewer} to {more} steps.")
    return fewer * (more / fewer) ** ((higher - loss) / (higher - lower))
