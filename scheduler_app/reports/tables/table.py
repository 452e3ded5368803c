import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from scheduler_app.engine.events import strict_json
from scheduler_app.reports.formats import UNKNOWN, one_line, plain, state_text

FORMULA = re.compile(r"\s*[=+\-@]|\t")
REMEMBERED_TEXTS = 64


@dataclass(frozen=True)
class Cell:
    text: str  # one line, free of control codes, but not yet escaped for HTML
    value: Any = None  # what `text` stands for, unrounded and whole
    id: str | None = None  # of the experiment (7) or run (7.2) to link to
    state: str | None = None  # the State to colour it by
    query: str = ""  # of the link
    # The parts of `text` that `value` leaves out, by their CSV column. {} stands for this column's name.
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Column:
    name: str
    sort: str | None = None  # the `Listing.sort` that orders by it; with "-" before it, descending
    numeric: bool = False
    wide: bool = False  # free text, which a narrow view may wrap or shorten
    minor: bool = False  # left out on a phone


@dataclass(frozen=True)
class Row:
    cells: list[Cell]
    branch: str = ""  # "├╴" or "╰╴" where it hangs under an earlier row


@dataclass(frozen=True)
class Paging:
    number: int  # from 1
    size: int
    total: int  # on all pages

    @property
    def pages(self) -> int:
        return max(1, math.ceil(self.total / self.size))


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[Row] = field(default_factory=list)
    empty: str = ""  # what to say when there are no rows
    paging: Paging | None = None


BLANK = Cell("")


def text_cell(text: str | None) -> Cell:
    return Cell(one_line(text or "") or UNKNOWN, text or None)


def value_cell(value: Any, write: Callable[[Any], str]) -> Cell:
    return Cell(write(value), value)


def id_cell(label: str, link: str | None = None) -> Cell:
    return Cell(label, label, id=link or label)


def state_cell(state: str) -> Cell:
    return Cell(state_text(state), str(state), state=str(state))


def hung(children: list[list[Cell]]) -> list[Row]:
    return [Row(cells, "╰╴" if cells is children[-1] else "├╴") for cells in children]


def to_csv(table: Table) -> str:
    """A number stays a number, so the 8 of "4/8" has a column of its own, after the table's."""
    names = [column.name for column in table.columns]
    extras = [
        {
            title.format(name): value
            for name, cell in zip(names, row.cells, strict=True)
            for title, value in cell.extra.items()
        }
        for row in table.rows
    ]
    added = list(dict.fromkeys(name for extra in extras for name in extra if name not in names))

    def values(row: Row, extra: dict[str, Any]) -> list[Any]:
        own = (extra.get(name, _exported(cell)) for name, cell in zip(names, row.cells, strict=True))
        return [*own, *map(extra.get, added)]

    return "".join(csv_lines([[*names, *added], *map(values, table.rows, extras)]))


def csv_lines(rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """CSV in which no text can become a spreadsheet's formula. Numbers stay numbers."""
    writer = csv.writer(_Echo())
    inert_text = lru_cache(REMEMBERED_TEXTS)(_inert_text)  # A long file repeats a few names on every line.
    for row in rows:
        yield writer.writerow(inert_text(value) if isinstance(value, str) else _inert(value) for value in row)


def csv_points(lead: Iterable[Any], places: Iterable[int], values: Iterable[float]) -> str:
    """A line for each point, as `csv_lines` writes it. Each begins with `lead`, which is escaped once."""
    [line] = csv_lines([[*lead, ""]])
    start = line.removesuffix(csv.excel.lineterminator)
    return "".join(
        f"{start}{place},{value if math.isfinite(value) else strict_json(value)}{csv.excel.lineterminator}"
        for place, value in zip(places, values, strict=True)
    )


class _Echo:
    """Makes a CSV writer return its line."""

    def write(self, line: str) -> str:
        return line


def _exported(cell: Cell) -> Any:
    return cell.text if isinstance(cell.value, dict | list) else cell.value


def _inert(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else strict_json(value)


def _inert_text(value: str) -> str:
    text = plain(value)
    return f"'{text}" if FORMULA.match(text) else text
