"""Workers' output as lines. It is stored in pieces, which may begin and end anywhere."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from django.db.models import QuerySet

from scheduler_app.models import Output
from scheduler_app.reports.formats import plain

LONGEST_LINE = 2000  # of a longer one, its end is shown
FIRST_READ, LARGEST_READ = 32, 512  # pieces


class Line(NamedTuple):
    rank: int
    text: str


def last_lines(pieces: QuerySet[Output], count: int, containing: str = "") -> list[Line]:
    """Oldest first. A search ignores case and reads as far back as it must."""
    wanted = containing.casefold()
    found = (line for line in _backwards(pieces, wanted) if wanted in line.text.casefold())
    return [Line(rank, _shortened(text, wanted)) for rank, text in islice(found, count)][::-1]


def _backwards(pieces: QuerySet[Output], wanted: str) -> Iterator[Line]:
    beginning: dict[tuple[int, int], str] = {}  # of each worker, the earliest text read so far
    for worker, rank, text in _newest_first(pieces):
        later = beginning.get((worker, rank))
        text = text.removesuffix("\n") if later is None else text + later
        head, newline, rest = text.partition("\n")
        # Progress bars redraw one line without end. Only the last drawing shows, so the rest can go.
        beginning[worker, rank] = head[-50 * LONGEST_LINE :]
        if newline and wanted in (rest := plain(rest)).casefold():
            yield from (Line(rank, line) for line in reversed(rest.split("\n")))
    yield from (Line(rank, plain(text)) for (_, rank), text in beginning.items())


def _newest_first(pieces: QuerySet[Output]) -> Iterator[tuple[int, int, str]]:
    rows = pieces.order_by("-pk").values_list("pk", "worker_id", "worker__rank", "text", named=True)
    count = FIRST_READ
    read = list(rows[:count])
    while read:
        yield from ((row.worker_id, row.worker__rank, row.text) for row in read)
        if len(read) < count:
            return
        count = min(2 * count, LARGEST_READ)
        read = list(rows.filter(pk__lt=read[-1].pk)[:count])


def _shortened(text: str, wanted: str) -> str:
    if len(text) <= LONGEST_LINE:
        return text
    start = max(0, text.casefold().find(wanted) - 100) if wanted else len(text) - LONGEST_LINE
    return "…" * bool(start) + text[start : start + LONGEST_LINE]
