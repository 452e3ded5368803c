"""Lays a Table out in columns. Rich's own takes seconds for a few thousand rows."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from rich.cells import cell_len, chop_cells, set_cell_size

from scheduler_app.management.terminal.screen import Line, state_style
from scheduler_app.reports.tables import Cell, Column, Table

NARROWEST = 7  # A column of free text is squeezed to this width at most.
SHORTENED = ("MESSAGE", "NAME", "PROJECT")  # These are cut short, and other free text is wrapped.
INDENT = " " * 6


@dataclass
class SizedColumn:
    """One column's cells, and the width that it gets."""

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
    columns = [_sized(table, index, brief=bool(width)) for index in range(len(table.columns))]
    below = []
    if width and sum(sized.narrowest + 1 for sized in columns) - 1 > width:
        columns, below = (
            [column for column in columns if not column.wraps],
            [column for column in columns if column.wraps],
        )
    gap = _share_out(columns, width)
    yield _line(columns, [(sized.column.name, "bold") for sized in columns], gap)
    for row in range(len(table.rows)):
        for pieces in itertools.zip_longest(*(sized.pieces(row) for sized in columns), fillvalue=""):
            yield _line(
                columns, list(zip(pieces, (sized.styles[row] for sized in columns), strict=True)), gap
            )
        for sized in below:
            text = sized.texts[row] and f"{sized.column.name.lower()}: {sized.texts[row]}"
            yield from ([(INDENT + piece, "dim")] for piece in _wrapped(text, (width or 0) - len(INDENT)))


def field_lines(fields: Mapping[str, Cell]) -> Iterator[Line]:
    room = max(map(len, fields)) + 2
    for name, cell in fields.items():
        yield [(f"{name}:".ljust(room), "bold"), (cell.text, state_style(cell.state))]


def _sized(table: Table, index: int, *, brief: bool) -> SizedColumn:
    today = f"{datetime.now(UTC):%Y-%m-%d} "
    sized = SizedColumn(table.columns[index], [], [])
    for row in table.rows:
        cell = row.cells[index]
        text = cell.text.removeprefix(today) if brief and isinstance(cell.value, datetime) else cell.text
        sized.texts.append(text if index else row.branch + text)
        sized.styles.append(state_style(cell.state))
    return sized


def _share_out(columns: list[SizedColumn], width: int | None) -> int:
    """Gives each column its width, and returns the gap between columns."""
    widest = [sized.widest for sized in columns]
    for sized, most in zip(columns, widest, strict=True):
        sized.room = sized.narrowest if width else most
    if not width:
        return 2
    comfortable = sum(max(sized.room, min(most, 16)) + 2 for sized, most in zip(columns, widest, strict=True))
    gap = 2 if comfortable - 2 <= width else 1
    for _ in range(width + gap - sum(sized.room + gap for sized in columns)):
        if wanting := [sized for sized, most in zip(columns, widest, strict=True) if sized.room < most]:
            min(wanting, key=lambda sized: sized.room).room += 1
    return gap


def _line(columns: list[SizedColumn], cells: Sequence[tuple[str, str]], gap: int) -> Line:
    spans = []
    for sized, (text, style) in zip(columns, cells, strict=True):
        padding = " " * (sized.room - cell_len(text))
        spans.append(((padding + text if sized.column.numeric else text + padding) + " " * gap, style))
    while spans and not spans[-1][0].strip():
        spans.pop()
    return [*spans[:-1], *((text.rstrip(), style) for text, style in spans[-1:])]


def _wrapped(text: str, room: int) -> list[str]:
    room = max(room, NARROWEST)
    parts = textwrap.wrap(text, room, break_on_hyphens=False)
    return [piece for part in parts for piece in chop_cells(part, room)]
