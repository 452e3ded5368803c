"""Lays a Table out in columns. Rich's own takes seconds for a few thousand rows."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from rich.cells import cell_len, chop_cells, set_cell_size

from scheduler_app.management.terminal.screen import Line, state_style
from scheduler_app.reports.tables import Cell, Column, Table

NARROWEST = 7  # that a column of free text is squeezed to
SHORTENED = ("MESSAGE", "NAME", "PROJECT")  # other free text is wrapped


def table_lines(table: Table, width: int | None) -> Iterator[Line]:
    """With a `width`, free text gives way until the table fits."""
    if not table.rows:
        yield [(table.empty, "")]
        return
    columns = table.columns
    texts = [
        [
            (row.branch if index == 0 else "") + _text(cell, brief=bool(width))
            for index, cell in enumerate(row.cells)
        ]
        for row in table.rows
    ]
    names = [column.name for column in columns]
    widths = [max(map(cell_len, column)) for column in zip(names, *texts, strict=True)]
    gap = _squeeze(widths, columns, width) if width else 2

    def line(pieces: list[str] | tuple[str, ...], styles: list[str]) -> Line:
        spans = []
        for piece, style, column, room in zip(pieces, styles, columns, widths, strict=True):
            padding = " " * (room - cell_len(piece))
            spans.append(((padding + piece if column.numeric else piece + padding) + " " * gap, style))
        while spans and not spans[-1][0].strip():
            spans.pop()
        return [*spans[:-1], *((text.rstrip(), style) for text, style in spans[-1:])]

    yield line(names, ["bold"] * len(names))
    for row, row_texts in zip(table.rows, texts, strict=True):
        styles = [state_style(cell.state) for cell in row.cells]
        for pieces in itertools.zip_longest(*map(_fitted, row_texts, columns, widths), fillvalue=""):
            yield line(pieces, styles)


def field_lines(fields: Mapping[str, Cell]) -> Iterator[Line]:
    room = max(map(len, fields)) + 2
    for name, cell in fields.items():
        yield [(f"{name}:".ljust(room), "bold"), (cell.text, state_style(cell.state))]


def _text(cell: Cell, *, brief: bool) -> str:
    if brief and isinstance(cell.value, datetime):
        return cell.text.removeprefix(f"{datetime.now(UTC):%Y-%m-%d} ")
    return cell.text


def _squeeze(widths: list[int], columns: list[Column], width: int) -> int:
    """Narrows `widths` in place, and returns the gap between columns."""
    wide = [index for index, column in enumerate(columns) if column.wide]
    for index in wide:
        widths[index] = min(widths[index], width)
    comfortable = sum(min(room, 16) if index in wide else room for index, room in enumerate(widths))
    gap = 2 if comfortable + 2 * (len(widths) - 1) <= width else 1
    while wide and sum(widths) + gap * (len(widths) - 1) > width:
        widest = max(wide, key=widths.__getitem__)
        if widths[widest] <= NARROWEST:
            break
        widths[widest] -= 1
    return gap


def _fitted(text: str, column: Column, room: int) -> list[str]:
    if cell_len(text) <= room:
        return [text]
    if column.name in SHORTENED:
        return [set_cell_size(text, room - 1) + "…"]
    return [piece for part in textwrap.wrap(text, room) for piece in chop_cells(part, room)]
