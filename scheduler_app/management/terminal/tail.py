"""Reads what is new in one run: its events, and its workers' output as whole lines."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from scheduler_app.engine.events import Kind
from scheduler_app.management.terminal.screen import Line, state_style
from scheduler_app.models import Event, JobRun, Output
from scheduler_app.reports.formats import number, plain
from scheduler_app.reports.run.clock import Clock
from scheduler_app.reports.text.event_log import event_text, stamp

ROUTINE = (Kind.ROUND_START, Kind.PUSH, Kind.TRAIN, Kind.PULL, Kind.AGGREGATE, Kind.ROUND_END)
STYLES: dict[str, str] = {Kind.ROUND_START: "bold", Kind.ROUND_END: "bold", Kind.EVALUATE: "green"}
ROUNDS_IN_FULL = 3
SLOW_ROUND = 1.0  # Rounds of fewer seconds than this scroll by too quickly to read.
BRIEF_EVERY = 0.5
REDRAW_EVERY = 5.0  # A line that keeps redrawing itself, as tqdm's does, is shown once in this many seconds.
LONGEST_LINE = 10_000


@dataclass(frozen=True)
class Wanted:
    events: bool = True
    thinned: bool = True
    rank: int | None = None  # With a rank, only that worker is shown.


class Thinner:
    """Leaves out most of what healthy, fast rounds say. It goes by the events' own times."""

    def __init__(self) -> None:
        self.rounds = 0
        self.in_full = True
        self.last_was_slow = False
        self.started_at = self.shown_at = 0.0

    def keeps(self, event: Event, last_round: int) -> bool:
        if event.kind == Kind.ROUND_START:
            self.rounds += 1
            self.in_full = self.rounds <= ROUNDS_IN_FULL or self.last_was_slow
            self.started_at = event.time
        if event.kind not in ROUTINE:
            return True
        slow = event.time - self.started_at >= SLOW_ROUND
        self.in_full = self.in_full or slow or bool(event.error)
        if event.kind != Kind.ROUND_END:
            return self.in_full
        self.last_was_slow = slow
        if not (self.in_full or event.round == last_round or event.time - self.shown_at >= BRIEF_EVERY):
            return False
        self.shown_at = event.time
        return True


class Tail:
    def __init__(self, run: JobRun, wanted: Wanted, *, seq: int = 0, output_id: int = 0) -> None:
        self.run = run
        self.wanted = wanted
        self.seq = seq
        self.output_id = output_id
        self.clock = Clock(0)  # Each read sets this anew.
        self.thinner = Thinner()
        self.has_thinned = False
        # For each worker, this has the first piece of its unfinished line, and the text so far.
        self.unfinished: dict[int, tuple[Output, str]] = {}

    def read(self, run: JobRun) -> Iterator[Line]:
        """Everything up to the state in which `run` was read."""
        self.run = run
        self.clock = Clock.of(run)
        events = run.events.filter(seq__gt=self.seq, seq__lte=run.last_seq)
        output = run.output.filter(pk__gt=self.output_id).select_related("worker")
        if self.wanted.rank is not None:
            events = events.filter(rank=self.wanted.rank)
            output = output.filter(worker__rank=self.wanted.rank)
        sources: list[Iterator[Event | Output]] = [
            output.iterator(),
            *([events.iterator()] if self.wanted.events else []),
        ]
        for record in heapq.merge(*sources, key=lambda line: line.time):
            if isinstance(record, Output):
                yield from self._printed(record)
            else:
                yield from self._happened(record)
                self.seq = record.seq  # If the database goes away now, the next read begins here.
        self.seq = run.last_seq
        if run.ended:
            yield from self.rest()

    def rest(self, rank: int | None = None) -> Iterator[Line]:
        """Lines that their workers never ended."""
        for worker, (piece, text) in list(self.unfinished.items()):
            if rank in (None, piece.worker.rank):
                del self.unfinished[worker]
                yield self._output_line(piece, text)

    def _happened(self, event: Event) -> Iterator[Line]:
        if event.error and event.rank is not None:
            yield from self.rest(event.rank)
        if self.wanted.thinned and not self.thinner.keeps(event, self.run.settings["rounds"] - 1):
            if not self.has_thinned:
                yield [(f"Rounds are fast, so only some are shown. `logs {self.run}` has them all.", "dim")]
            self.has_thinned = True
            return
        text = event_text(event)
        loss = event.data.get("loss")
        if event.kind == Kind.ROUND_END and not self.thinner.in_full and loss is not None:
            text += f"  loss={number(loss)}"
        yield [(f"{stamp(event.time, self.clock)} ", "dim"), (text, _style(event))]

    def _printed(self, piece: Output) -> Iterator[Line]:
        self.output_id = piece.pk
        first, begun = self.unfinished.pop(piece.worker_id, (piece, ""))
        *whole, rest = (begun + piece.text).split("\n")
        first = piece if whole else first
        rest = rest[rest.rstrip("\r").rfind("\r") + 1 :] if len(rest) > LONGEST_LINE else rest
        if len(rest) > LONGEST_LINE or ("\r" in rest and piece.time - first.time >= REDRAW_EVERY):
            whole = [*whole, rest]
            rest = ""
        if rest:
            self.unfinished[piece.worker_id] = (first, rest)
        return (self._output_line(piece, text) for text in whole)

    def _output_line(self, piece: Output, text: str) -> Line:
        return [
            (f"{stamp(piece.time, self.clock)} ", "dim"),
            (f"worker {piece.worker.rank} │ ", "blue"),
            (plain(text), ""),
        ]


def _style(event: Event) -> str:
    if event.superseded:
        return "dim"
    if event.error:
        return "red"
    if event.kind == Kind.STATE:
        return state_style(event.data.get("state"))
    return "yellow" if event.data.get("warning") or event.kind == Kind.REWIND else STYLES.get(event.kind, "")
