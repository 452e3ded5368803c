"""Which of a run's metrics says best how well it did, as their names suggest."""

import math
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from scheduler_app.reports.run.metric_directions import HIGHER_IS_BETTER, LOWER_IS_BETTER

LOSS = "train/loss"
VALIDATION = {"val", "vali", "valid", "validation", "eval", "evaluation", "dev"}
TRAINING = {"train", "training", "trn", "tr"}
# A name made only of these says how far a run is, and not how good.
COUNTING = {
    *("epoch", "step", "iter", "iteration", "it", "batch", "round", "rank", "seed", "fold", "index", "idx"),
    *("sample", "token", "example", "seen", "size", "count", "lr", "learning", "rate"),
    *("global", "total", "current", "best", "last", "num", "number", "n", "trainer"),
    *("ep", "cur", "curr", "id", "grad", "norm"),
}
FILLERS = {"epoch", "step", "avg", "average", "mean", "total", "final", "full"}  # as in val_loss_epoch


def headline_metric(names: Iterable[str]) -> str | None:
    """`names` are as they are stored, with train/ or eval/ in front."""
    ranked = [(standing, name) for name in names if (standing := _standing(name))]
    return min(ranked)[1] if ranked else None


def most_telling(names: Iterable[str]) -> list[str]:
    """The headline first. Of two that say as much, the shorter name is the sum or the mean of the other."""
    names = list(names)
    headline = headline_metric(names)
    return sorted(names, key=lambda name: (name != headline, _standing(name) or math.inf, len(name), name))


def in_shown_order(names: Collection[str]) -> list[str]:
    """The loss and the headline first, however many others there are."""
    headline = headline_metric(names)
    return sorted(names, key=lambda name: (name != LOSS, name != headline, name))


@lru_cache(maxsize=4096)  # a list's runs have the same names
def _standing(stored: str) -> int | None:
    """The lowest goes first. None is for a name that never ranks."""
    group, _, name = stored.partition("/")
    words = _words(name)
    if {word.removesuffix("s") for word in words} <= COUNTING | VALIDATION | TRAINING and words:
        return None
    is_result = group == "eval" and not words & TRAINING
    is_validation = bool(words & VALIDATION)
    is_held_out = is_validation or "test" in words
    kinds = words - VALIDATION - TRAINING - FILLERS - {"test"}
    is_loss = bool(kinds) and kinds <= {"loss", "ce"}
    spaced = " ".join(sorted(words))
    is_score = any(pattern.search(f"{name} {spaced}") for pattern in (LOWER_IS_BETTER, HIGHER_IS_BETTER))
    in_order = [
        is_result and is_validation and is_loss,
        is_result and is_validation and is_score,
        is_result and is_score,
        is_validation and is_loss,
        is_held_out and is_loss,
        is_held_out and is_score,
        is_result,
        group == "eval" and is_loss,
        stored == LOSS,
        is_loss,
        is_score,
        group == "eval",
    ]
    return next((place for place, applies in enumerate(in_order, 1) if applies), None)


def _words(name: str) -> set[str]:
    """Of val_loss, Loss/val, valLoss and valloss alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|loss)", " ", name.replace("vloss", "val_loss"))
    return set(re.findall(r"[^\W_]+", spaced.lower()))
