"""Curves by step, stored in bounded room.

A curve is a list of spans. A span sums up some steps of one worker, and keeps their lowest and highest value
with its step, so no spike is lost. At first each step is a span. Beyond MOST_SPANS they are joined in twos,
fours and so on, at the same steps for all workers, which lets their mean be taken afterwards.

New values are appended as a small piece, and now and then a curve's pieces are folded into one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from django.db.models import Count
from numpy.typing import NDArray

from scheduler_app.models import CurvePiece, JobRun
from scheduler_app.protocol.contract import MAX_METRIC_NAMES

MOST_SPANS = 1024  # for each worker
MOST_PIECES = 16
MOST_NAMES = 3 * MAX_METRIC_NAMES  # for training, evaluations and the optimizers
SPAN = np.dtype(
    [(field, "<i8") for field in ("rank", "first", "last", "count", "low_at", "high_at")]
    + [(field, "<f8") for field in ("total", "low", "high")]
)
Spans = NDArray[np.void]
Report = tuple[int, dict[str, list[tuple[int, float]]]]  # a rank, and by name its steps with their values


def append(run: JobRun, reports: Iterable[Report]) -> None:
    """Needs a transaction that holds the run's row."""
    news: dict[str, list[Spans]] = defaultdict(list)
    for rank, curves in reports:
        for name, points in curves.items():
            if points:
                news[name].append(_spans_of(rank, points))
    pieces = dict(run.curve_pieces.values_list("name").annotate(Count("pk")))
    unknown = [name for name in news if name not in pieces]
    for name in unknown[max(0, MOST_NAMES - len(pieces)) :]:
        del news[name]
    CurvePiece.objects.bulk_create(
        CurvePiece(run_id=run.pk, name=name, spans=np.concatenate(parts).tobytes())
        for name, parts in news.items()
    )
    # All fall due together, so they take turns.
    due = sorted(
        (name for name in news if pieces.get(name, 0) >= MOST_PIECES), key=lambda name: -pieces[name]
    )
    for name in due[: 1 + len(due) // 4]:
        _replace(run, name, read(run, name))


def rewind(run: JobRun, steps: int) -> None:
    """Keeps the first `steps` steps."""
    for name in names(run):
        spans = read(run, name)
        if (kept := spans["last"] <= steps).sum() < len(spans):
            _replace(run, name, spans[kept])


def names(run: JobRun) -> list[str]:
    return list(run.curve_pieces.order_by("name").values_list("name", flat=True).distinct())


def read(run: JobRun, name: str) -> Spans:
    """By rank, and then by step."""
    pieces = run.curve_pieces.filter(name=name).order_by("pk").values_list("spans", flat=True)
    spans = np.frombuffer(b"".join(pieces), SPAN)
    if not len(spans):
        return spans
    spans = np.concatenate([_without_redone(own) for own in by_rank(spans).values()])
    return _joined(spans, spans["first"] >> _level(spans))


def by_rank(spans: Spans) -> dict[int, Spans]:
    spans = spans[np.argsort(spans["rank"], kind="stable")]
    ranks, firsts = np.unique(spans["rank"], return_index=True)
    return dict(zip(ranks.tolist(), np.split(spans, firsts)[1:], strict=True))


def outline(spans: Spans) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The steps and values that draw one worker's spans: each one's extremes, and NaN where it had a gap."""
    finite = spans[np.isfinite(spans["low"])]
    broken = spans[~np.isfinite(spans["total"])]
    twofold = finite[(finite["high_at"] != finite["low_at"]) | (finite["high"] != finite["low"])]
    steps = np.concatenate([finite["low_at"], twofold["high_at"], broken["last"]])
    values = np.concatenate([finite["low"], twofold["high"], np.full(len(broken), np.nan)])
    order = np.argsort(steps, kind="stable")
    return steps[order], values[order]


def mean(spans: Spans) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Over the workers that have a value there. A span of several steps stands at its middle."""
    if not len(spans):
        return np.empty(0, np.int64), np.empty(0)
    _, places = np.unique(spans["first"] >> _level(spans), return_inverse=True)
    middles = np.bincount(places, (spans["first"] + spans["last"]) / 2) / np.bincount(places)
    values = np.bincount(places, spans["total"]) / np.bincount(places, spans["count"])
    return middles.round().astype(np.int64), values


def _replace(run: JobRun, name: str, spans: Spans) -> None:
    run.curve_pieces.filter(name=name).delete()
    if len(spans):
        run.curve_pieces.create(name=name, spans=spans.tobytes())


def _spans_of(rank: int, points: Sequence[tuple[int, float]]) -> Spans:
    """Several values in one step give their mean."""
    logged_at, logged = zip(*points, strict=True)
    steps, places = np.unique(logged_at, return_inverse=True)
    values = np.bincount(places, logged) / np.bincount(places)
    spans = np.empty(len(steps), SPAN)
    finite = np.isfinite(values)
    spans["rank"], spans["count"], spans["total"] = rank, 1, values
    spans["first"] = spans["last"] = spans["low_at"] = spans["high_at"] = steps
    spans["low"], spans["high"] = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    return spans


def _without_redone(spans: Spans) -> Spans:
    """Of one worker, in their order of arrival. Where it went back, the new steps replace the old."""
    goes_back = spans["first"][1:] < spans["last"][:-1]
    restarts = np.append(np.where(goes_back, spans["first"][1:], np.inf), np.inf)
    return spans[spans["last"] < np.minimum.accumulate(restarts[::-1])[::-1]]


def _level(spans: Spans) -> int:
    """Spans are joined where their steps agree in all but so many bits."""
    level = int((spans["first"] ^ spans["last"]).max()).bit_length()
    places = np.unique(spans["first"] >> level)
    while len(places) > MOST_SPANS:
        level = level + 1
        places = np.unique(places >> 1)
    return level


def _joined(spans: Spans, places: NDArray[np.int64]) -> Spans:
    is_new = np.append(True, (np.diff(places) != 0) | (np.diff(spans["rank"]) != 0))
    starts = np.flatnonzero(is_new)
    groups = np.cumsum(is_new)
    joined = spans[starts]
    joined["last"] = np.maximum.reduceat(spans["last"], starts)
    with np.errstate(invalid="ignore", over="ignore"):
        for field in ("count", "total"):
            joined[field] = np.add.reduceat(spans[field], starts)
    for field, sign in (("low", 1), ("high", -1)):
        extremes = np.lexsort((sign * spans[field], groups))[starts]
        joined[field], joined[f"{field}_at"] = spans[field][extremes], spans[f"{field}_at"][extremes]
    return joined
