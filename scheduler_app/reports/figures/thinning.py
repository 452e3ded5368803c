from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MOST_POINTS = 2000


def thin(values: NDArray[np.float64], most: int = MOST_POINTS) -> list[int]:
    """The places of at most `most` values that draw like all of them.

    Both ends are kept, and of each stretch between them the lowest value, the highest and one gap.
    """
    if len(values) <= most:
        return list(range(len(values)))
    finite = np.isfinite(values)
    lows = np.where(finite, values, np.inf)
    highs = np.where(finite, values, -np.inf)
    stretches = (most - 2) // (2 if finite.all() else 3)
    edges = np.linspace(0, len(values), stretches + 1, dtype=int).tolist()
    kept = {0, len(values) - 1}
    for start, end in pairwise(edges):
        kept |= {start + int(lows[start:end].argmin()), start + int(highs[start:end].argmax())}
        if not finite[start:end].all():
            kept.add(start + int(finite[start:end].argmin()))
    return sorted(kept)
