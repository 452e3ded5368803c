"""Lays a Table out in columns. Rich's own takes seconds for a few thousand rows."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from rich.cells import cell_len, chop_cells, set_cell_size

from scheduler_app.management.terminal.screen import Line, state_style
from scheduler_app.reports.tables import Cell, Column, Table

NARROWEST = 7  # that a column of free text is squeezed to
SHORTENED = ("MESSAGE", "NAME", "PROJECT")  # other free text is wrapped
INDENT = " " * 6


@dataclass
class Place:
    """Where one column goes."""

    column: Column
    texts: list[str]
    styles: list[str]
    room: int = 0

    @property
    def wraps(self) -> bool:
        return self.column.wide and self.column.name not in SHORTENED

    @property
    def widest(self) -> int:
        return max(map(cell_len, [self.column.name, *self.texts]))

    @property
    def narrowest(self) -> int:
        """Wrapping breaks no word: half a number reads as another number."""
        if self.wraps:
            return max(cell_len(word) for text in [self.column.name, *self.texts] for word in text.split())
        return min(self.widest, NARROWEST) if self.column.wide else self.widest

    def pieces(self, row: int) -> list[str]:
        text = self.texts[row]
        if cell_len(text) <= self.room:
            return [text]
        return _wrapped(text, self.room) if self.wraps else [set_cell_size(text, self.room - 1) + "…"]


def table_lines(table: Table, width: int | None) -> Iterator[Line]:
    """With a `width`, free text gives way until the table fits, or else goes below its row."""
    if not table.rows:
        yield [(table.empty, "")]
        return
    places = [_place(table, index, brief=bool(width)) for index in range(len(table.columns))]
    below = []
    if width and sum(place.narrowest + 1 for place in places) - 1 > width:
        places, below = [each for each in places if not each.wraps], [each for each in places if each.wraps]
    gap = _share_out(places, width)
    yield _line(places, [(place.column.name, "bold") for place in places], gap)
    for row in range(len(table.rows)):
        for pieces in itertools.zip_longest(*(place.pieces(row) for place in places), fillvalue=""):
            yield _line(places, list(zip(pieces, (place.styles[row] for place in places), strict=True)), gap)
        for place in below:
            text = place.texts[row] and f"{place.column.name.lower()}: {place.texts[row]}"
            yield from ([(INDENT + piece, "dim")] for piece in _wrapped(text, (width or 0) - len(INDENT)))


def field_lines(fields: Mapping[str, Cell]) -> Iterator[Line]:
    room = max(map(len, fields)) + 2
    for name, cell in fields.items():
        yield [(f"{name}:".ljust(room), "bold"), (cell.text, state_style(cell.state))]


def _place(table: Table, index: int, *, brief: bool) -> Place:
    today = f"{datetime.now(UTC):%Y-%m-%d} "
    place = Place(table.columns[index], [], [])
    for row in table.rows:
        cell = row.cells[index]
        text = cell.text.removeprefix(today) if brief and isinstance(cell.value, datetime) else cell.text
        place.texts.append(text if index else row.branch + text)
        place.styles.append(state_style(cell.state))
    return place


def _share_out(places: list[Place], width: int | None) -> int:
    """Gives each place its room, and returns the gap between them."""
    widest = [place.widest for place in places]
    for place, most in zip(places, widest, strict=True):
        place.room = place.narrowest if width else most
    if not width:
        return 2
    comfortable = sum(max(place.room, min(most, 16)) + 2 for place, most in zip(places, widest, strict=True))
    gap = 2 if comfortable - 2 <= width else 1
    for _ in range(width + gap - sum(place.room + gap for place in places)):
        if wanting := [place for place, most in zip(places, widest, strict=True) if place.room < most]:
            min(wanting, key=lambda place: place.room).room += 1
    return gap


def _line(places: list[Place], cells: Sequence[tuple[str, str]], gap: int) -> Line:
    spans = []
    for place, (text, style) in zip(places, cells, strict=True):
        padding = " " * (place.room - cell_len(text))
        spans.append(((padding + text if place.column.numeric else text + padding) + " " * gap, style))
    while spans and not spans[-1][0].strip():
        spans.pop()
    return [*spans[:-1], *((text.rstrip(), style) for text, style in spans[-1:])]


def _wrapped(text: str, room: int) -> list[str]:
    room = max(room, NARROWEST)
    parts = textwrap.wrap(text, room, break_on_hyphens=False)
    return [piece for part in parts for piece in chop_cells(part, room)]
