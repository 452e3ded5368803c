"""Text reaches the terminal as spans with a style each, never as markup."""

import itertools
import os
from collections.abc import Iterable
from typing import IO

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from scheduler_app.reports.formats import plain

Line = list[tuple[str, str]]  # Each span is a text and its style.

STATE_STYLES = {
    "RUNNING": "cyan",
    "SERVING": "cyan",
    "FINISHED": "green",
    "FAILED": "red",
    "KILLED": "red",
    "CREATED": "dim",
}


def state_style(state: str | None) -> str:
    return STATE_STYLES.get(state, "yellow") if state else ""


class PipeConsole(Console):
    outlives_reader = False

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
        if not self.outlives_reader:
            raise BrokenPipeError


class Screen:
    def __init__(self, file: IO[str], *, colour: bool = True) -> None:
        self.console = PipeConsole(
            file=file, no_color=None if colour else True, markup=False, highlight=False
        )

    @property
    def width(self) -> int | None:
        """It is None for a pipe or a file, where no line is wrapped or cut."""
        return self.console.width if self.console.file.isatty() else None

    def outlive_reader(self) -> None:
        """Goes on in silence if the reader of a pipe leaves, instead of raising BrokenPipeError."""
        self.console.outlives_reader = True

    def say(self, text: str = "", style: str = "") -> None:
        self.show([[(text, style)]])

    def show(self, lines: Iterable[Line]) -> None:
        remaining = iter(lines)
        while batch := list(itertools.islice(remaining, 500)):
            self.console.print(segments(batch), crop=False)

    def write(self, document: str) -> None:
        """Writes JSON, CSV or HTML exactly as it is."""
        self.console.print(Segments([Segment(document)]), crop=False)


def segments(lines: Iterable[Line]) -> Segments:
    return Segments(
        segment
        for line in lines
        for segment in (
            *(Segment(plain(text), Style.parse(style) if style else None) for text, style in line),
            Segment.line(),
        )
    )


def text_of(lines: Iterable[Line]) -> Iterable[str]:
    return ("".join(text for text, _ in line) + "\n" for line in lines)
