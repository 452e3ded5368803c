"""The live log that `train`, `resume` and `logs -f` share. It knows runs only through the database."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connection
from django.db.models import Max, QuerySet
from rich.live import Live

from scheduler_app import actions
from scheduler_app.management.terminal.progress import MOST_BARS, bars
from scheduler_app.management.terminal.screen import Line, Screen
from scheduler_app.management.terminal.tail import BRIEF_EVERY, Tail, Wanted
from scheduler_app.models import ENDED, LIVE, JobRun, State
from scheduler_app.models.connections import skipped_if_cut_off, wait_for_database
from scheduler_app.reports.formats import gist, pairs

POLL_SECONDS = 0.15
BRIEF_WAIT = 3.0  # A shorter wait, such as that between two runs of a set, needs no explanation.


class Follower:
    def __init__(self, runs: QuerySet[JobRun], screen: Screen, wanted: Wanted) -> None:
        self.runs = runs
        self.screen = screen
        self.wanted = wanted
        self.total = runs.count()
        self.tails: dict[int, Tail] = {}
        self.obstacle = ""
        self.moved_at = time.monotonic()

    def skip_the_past(self) -> None:
        for run in self.runs.filter(last_seq__gt=0).annotate(printed=Max("output", default=0)):
            self.tails[run.pk] = Tail(run, self.wanted, seq=run.last_seq, output_id=run.printed)

    def catch_up(self) -> None:
        # Stopping a large set ends thousands of runs that never began.
        begun = self.runs.filter(attempt__gt=0) if self.total > 1 else self.runs.filter(last_seq__gt=0)
        for pk, state, last_seq in list(begun.values_list("pk", "state", "last_seq")):
            if pk in self.tails and self.tails[pk].seq == last_seq and state not in LIVE:
                continue
            for run in self.runs.filter(pk=pk):
                if pk not in self.tails:
                    self.tails[pk] = Tail(run, self.wanted)
                    self.screen.show(
                        self._labelled(run, iter([[(pairs(run.params), "bold")]] if self.total > 1 else []))
                    )
                self.screen.show(self._labelled(run, self.tails[pk].read(run)))

    def explain_wait(self, after: float = 0.0) -> None:
        """Waiting makes no events, so without this the log would only fall silent."""
        stuck = self.runs.filter(state=State.PENDING, experiment__state=State.PENDING)
        obstacle = gist(stuck.values_list("message", flat=True).first() or "")
        if not obstacle:
            self.moved_at = time.monotonic()
        elif obstacle != self.obstacle and time.monotonic() - self.moved_at >= after:
            self.screen.say(obstacle, "yellow")
            self.obstacle = obstacle

    def print_all(self) -> None:
        """Prints what there is now, including lines that are still being written."""
        self.catch_up()
        for tail in self.tails.values():
            self.screen.show(self._labelled(tail.run, tail.rest()))

    def follow(self, is_over: Callable[[], bool]) -> None:
        """`is_over` also does the waiting between polls."""
        live = Live(
            console=self.screen.console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        if self.screen.width:
            live.start()
        try:
            while True:
                with skipped_if_cut_off():
                    self.catch_up()
                    self.explain_wait(after=BRIEF_WAIT)
                    if self.screen.width:
                        self._draw(live)
                    if is_over():
                        break
        finally:
            live.stop()
        wait_for_database()
        self.print_all()

    @contextmanager
    def alongside(self) -> Iterator[None]:
        """Follows in a thread, so that a slow terminal never holds up training."""
        over = threading.Event()

        def follow() -> None:
            try:
                self.follow(lambda: over.wait(self._pause()))
            finally:
                connection.close()

        with ThreadPoolExecutor(1, "follower") as thread:
            following = thread.submit(follow)
            try:
                yield
            finally:
                over.set()
        if error := following.exception():  # A broken log must not cost the user the model and the summary.
            self.screen.say(f"The live log broke off: {error!r}", "yellow")

    def _pause(self) -> float:
        """Polls less often for fast rounds, which each poll slows and which are thinned anyway."""
        thinning = any(tail.has_thinned and not tail.run.ended for tail in self.tails.values())
        return BRIEF_EVERY if thinning else POLL_SECONDS

    def _draw(self, live: Live) -> None:
        shown = self.runs.filter(state__in=LIVE)[:MOST_BARS] or self.runs.filter(state=State.PENDING)[:1]
        ended = self.runs.filter(state__in=ENDED).count()
        live.update(bars(list(shown), ended, self.total, self.screen.console.width), refresh=True)

    def _labelled(self, run: JobRun, lines: Iterator[Line]) -> Iterator[Line]:
        return ([(f"{run} ", "magenta"), *line] for line in lines) if self.total > 1 else lines


def all_ended(runs: QuerySet[JobRun]) -> bool:
    """Waits for one poll's time if they have not."""
    if not runs.exclude(state__in=ENDED).exists():
        return True
    time.sleep(POLL_SECONDS)
    actions.release_abandoned()
    return False
