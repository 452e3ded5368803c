"""What faults have cost a run.

Steps are lost in two ways. After a crash the run goes back to a checkpoint, and takes steps again. And a lost
worker's own steps never arrive: a job deals their rows again, but nobody takes over a script's share.
The dollars are the run's, in proportion to the workers' time that went to these and to recovering.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from django.db.models import QuerySet, Sum

from scheduler_app.engine.events import Kind
from scheduler_app.models import LIVE, Event, JobRun, Reason, State
from scheduler_app.reports.formats import usd
from scheduler_app.reports.run.clock import Clock, total_seconds
from scheduler_app.units import counted

MOST_WORKERS = 200  # that are looked up one by one
LEAST_USD = 0.0005


@dataclass(frozen=True)
class Losses:
    steps: int  # of all workers together
    rows: int  # in those steps; 0 where a script's cannot be counted
    untrained_rows: int  # those of `rows` that nobody made up for
    usd: float

    def __bool__(self) -> bool:
        return bool(self.steps) or self.usd >= LEAST_USD

    def __str__(self) -> str:
        parts = [counted(self.steps, "worker step")]
        if self.rows:
            untrained = "all" if self.untrained_rows == self.rows else f"{self.untrained_rows:,}"
            fate = f"{untrained} left out" if self.untrained_rows else "dealt again"
            parts.append(f"{counted(self.rows, 'row')} ({fate})")
        if self.usd >= LEAST_USD:
            parts.append(usd(self.usd))
        return f"Lost to faults: about {', '.join(parts)}."


def losses_of(run: JobRun) -> Losses:
    # The coordinator counts a script's exactly, but earlier releases did not store that.
    absent = Counter(run.account["missed"]) if "missed" in run.account else _with_workers(run)
    lost = absent.copy()
    setbacks = {}
    for rewind, dropped in _setbacks(run):
        lost += dropped
        setbacks[rewind.round] = rewind
    seconds = sum(_seconds_until_back(run, rewind) for rewind in setbacks.values())
    seconds += run.account.get("seconds", {}).get("recover", 0) / run.settings["nodes"]
    untrained = absent["samples"] if run.is_script else 0
    return Losses(lost["steps"], lost["samples"], untrained, _dollars(run, seconds))


def _setbacks(run: JobRun) -> Iterator[tuple[Event, Counter[str]]]:
    """Each rewind that a fault caused, with the steps and samples that it dropped."""
    events = run.events.filter(kind__in=(Kind.STATE, Kind.REWIND)).order_by()
    since = 0
    is_harmless = False
    attempt = 0
    state = State.PENDING
    for event in sorted(events, key=attrgetter("seq")):
        if event.kind == Kind.STATE:
            was_live = state in LIVE
            state = event.data.get("state", state)
            if state in LIVE and not was_live:
                attempt += 1
                is_harmless = is_harmless or _kept_its_scripts(run, attempt)
            was_wanted = state in (State.KILLED, State.FINISHED) or event.data.get("reason") == Reason.BUDGET
            is_harmless = is_harmless or was_wanted
            continue
        trained = run.events.filter(kind=Kind.TRAIN, round__gte=event.round, seq__range=(since, event.seq))
        if not is_harmless and (dropped := _training_in(trained)):
            yield event, dropped
        since = event.seq
        is_harmless = False


def _kept_its_scripts(run: JobRun, attempt: int) -> bool:
    """Those that are taken over still hold their steps, though their rounds are dropped."""
    if not run.is_script or attempt == 1:
        return False
    processes = run.workers.exclude(pid=None).values_list("node_name", "pid")
    return bool(set(processes.filter(attempt=attempt)) & set(processes.filter(attempt=attempt - 1)))


def _training_in(events: QuerySet[Event]) -> Counter[str]:
    total: Counter[str] = Counter()
    for data in events.values_list("data", flat=True):
        total += Counter({name: data.get(name) or 0 for name in ("steps", "samples")})
    return total


def _seconds_until_back(run: JobRun, rewind: Event) -> float:
    number = rewind.round or 0
    first_try = run.events.filter(kind=Kind.ROUND_START, round=number).first() or rewind
    merged = run.rounds.filter(number=number).first()
    clock = Clock.of(run)
    return clock.at(merged.started_at if merged else rewind.time) - clock.at(first_try.time)


def _with_workers(run: JobRun) -> Counter[str]:
    """Each worker that failed in training took up to its part of one round with it."""
    lost: Counter[str] = Counter()
    for worker in run.workers.filter(state=State.FAILED, ended_at__isnull=False)[:MOST_WORKERS]:
        life = [moment.timestamp() for moment in (worker.started_at, worker.ended_at) if moment]
        if last := run.rounds.filter(started_at__range=life, survivors__gt=0).last():
            lost.update(steps=last.steps // last.survivors, samples=last.samples // last.survivors)
    return lost


def _dollars(run: JobRun, seconds: float) -> float:
    if not run.cost_usd:
        return 0.0
    never_up = run.rentals.filter(blamed=True, fed_at=None).aggregate(usd=Sum("cost_usd", default=0.0))["usd"]
    share = min(1.0, seconds / total) if (total := total_seconds(run)) else 0.0
    return float(never_up + share * (run.cost_usd - never_up))
