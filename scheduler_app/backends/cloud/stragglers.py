"""Finds a rented machine that is far slower than its like, where replacing it pays back within the run.

A machine's pace is the time that one of its steps costs, transfers included. Its like are the run's other
machines, allowing for a lower score. It must lag in each part of a long enough window, so a passing stall
does not count. Blocking rounds make every machine wait for it; otherwise only its own price is wasted.
The merging machine's updates cross no link, so it is taken to have the usual link of the others.

Nothing thrashes: all machines must have trained through the whole window, so one is replaced at a time, and
each position only once in a run. That also ends the matter where a rank is slow by the job's own doing.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median_low

from scheduler_app.backends.cloud import budget
from scheduler_app.backends.cloud.provider import IMAGE_GB
from scheduler_app.backends.cloud.rentals import RunRentals, offer_of
from scheduler_app.engine.events import Kind
from scheduler_app.models import Event, JobRun, Rental, Round, State
from scheduler_app.models.rentals import ReasonCode

FAR_SLOWER = 1.5
WINDOW_SECONDS = 180.0
PARTS, LEAST_ROUNDS, MOST_ROUNDS = 3, 6, 600
PAYBACK = 2.0  # The saving must be so many times the cost, as both are estimates.


@dataclass
class Work:
    """Of one machine in some rounds."""

    steps: int = 0
    train_seconds: float = 0.0
    transfer_seconds: float = 0.0
    bytes: int = 0


@dataclass(frozen=True)
class Lag:
    """How many times as long a machine takes as its like."""

    overall: float
    steps: float
    link: float


@dataclass(frozen=True)
class Straggler:
    rental: Rental
    lag: Lag
    saving: float  # USD, after the cost of the replacement

    @property
    def is_by_link(self) -> bool:
        return self.lag.steps < FAR_SLOWER

    def __str__(self) -> str:
        what, times = ("transfers", self.lag.link) if self.is_by_link else ("steps", self.lag.steps)
        return (
            f"it is far slower than its like: its {what} take {times:.1f} times as long, "
            f"and another machine should save about ${budget.dollars(self.saving)}"
        )


def find_straggler(rentals: RunRentals) -> Straggler | None:
    wanted = rentals.wanted
    run = JobRun.objects.get(pk=rentals.lease.run_id)
    ranks_at = rentals.places.needed()
    held = {rental.position or 0: rental for rental in rentals.held() if rental.position in ranks_at}
    window = _window(run, rentals.provider.clock.real(WINDOW_SECONDS))
    if len(held) < 2 or not window or not wanted.max_restarts:
        return None
    blocks = wanted.overlap != "on" and not wanted.round_seconds
    speeds = {position: offer.speed for position, rental in held.items() if (offer := offer_of(rental))}
    # The last machine may hold fewer workers, so only the first of each counts.
    position_of = {ranks_at[position][0]: position for position in held}
    parts = _work(run, window, position_of)
    for position, rental in held.items():
        if str(rental) == run.account.get("merged_on"):
            parts = [_with_usual_link(part, position) for part in parts]
    lags = lasting_lags(parts, speeds if wanted.gpus != 0 else {}, blocks=blocks)
    candidates = [position for position in lags if not _is_a_replacement(run, held[position])]
    if not candidates:
        return None

    worst = max(candidates, key=lambda position: lags[position].overall)
    rental, hourly = held[worst], sum(rental.hourly for rental in held.values())
    # All that lag must go before a blocking round is any shorter, so they share that gain.
    wasted = (hourly / len(lags) if blocks else rental.hourly) * (1 - 1 / lags[worst].overall)
    start = _start_seconds(rental)
    left = min(_seconds_left(run, window), 3600 * budget.headroom(run.experiment_id) / (hourly or 1))
    idle_hourly = (
        hourly if wanted.min_nodes > wanted.nodes - wanted.workers_per_machine else 2 * rental.hourly
    )
    cost = idle_hourly * start / 3600 + IMAGE_GB * rental.down_price
    gain = wasted * (left - start) / 3600
    return Straggler(rental, lags[worst], gain - cost) if gain > PAYBACK * cost else None


def lasting_lags(parts: list[dict[int, Work]], speeds: dict[int, float], *, blocks: bool) -> dict[int, Lag]:
    """By position, the least lag of each machine that is far slower in every part."""
    lasting = {}
    for position in parts[0]:
        lags = [_lag(part, position, speeds, blocks) for part in parts]
        if all(lag.overall >= FAR_SLOWER and max(lag.steps, lag.link) >= FAR_SLOWER for lag in lags):
            lasting[position] = min(lags, key=lambda lag: lag.overall)
    return lasting


def _lag(part: dict[int, Work], position: int, speeds: dict[int, float], blocks: bool) -> Lag:
    def figures(of: int) -> tuple[float, float, float]:
        work = part[of]
        steps = max(1, work.steps)
        # A machine that was sold as slower than another is not at fault for that.
        allowed = max(1.0, speeds[of] / speeds[position]) if speeds.get(of) and speeds.get(position) else 1.0
        train = work.train_seconds * allowed
        pace = (train + work.transfer_seconds if blocks else allowed) / steps
        return pace, train / steps, work.transfer_seconds / max(1, work.bytes)

    others = zip(*(figures(other) for other in part if other != position), strict=True)
    return Lag(
        *(
            own / like if (like := median_low(theirs)) else 0.0
            for own, theirs in zip(figures(position), others, strict=True)
        )
    )


def _window(run: JobRun, seconds: float) -> list[Round]:
    """The latest rounds, if there are enough since every live worker has warmed up."""
    workers = run.workers.filter(attempt=run.attempt, ended_at=None)
    if not workers or any(worker.state != State.RUNNING for worker in workers):
        return []
    joined = run.events.filter(kind=Kind.DEPLOY).last()
    rounds = run.rounds.filter(started_at__gt=joined.time if joined else math.inf)
    latest = list(rounds.reverse()[:MOST_ROUNDS])[:-1]
    total = 0.0
    for count, round in enumerate(latest, start=1):
        total += round.seconds
        if count >= LEAST_ROUNDS and (total >= seconds or count == MOST_ROUNDS - 1):
            return latest[:count][::-1]
    return []


def _work(run: JobRun, window: list[Round], position_of: dict[int, int]) -> list[dict[int, Work]]:
    part_of = {round.number: index * PARTS // len(window) for index, round in enumerate(window)}
    parts: list[dict[int, Work]] = [defaultdict(Work) for _ in range(PARTS)]
    rounds = (window[0].number, window[-1].number)
    events = run.events.filter(kind__in=(Kind.TRAIN, Kind.PUSH, Kind.PULL), rank__in=position_of)
    for event in events.filter(round__range=rounds, error="", superseded=False):
        work = parts[part_of.get(event.round or 0, 0)][position_of[event.rank or 0]]
        if event.kind == Kind.TRAIN:
            work.steps += event.data["steps"]
            work.train_seconds += event.data["seconds"]
        else:
            spans = event.data.get("spans") or [(0.0, event.duration or 0.0)]
            work.transfer_seconds += sum(end - start for start, end in spans)
            work.bytes += event.bytes or 0
    return [{position: part[position] for position in position_of.values()} for part in parts]


def _with_usual_link(part: dict[int, Work], position: int) -> dict[int, Work]:
    others = [work for other, work in part.items() if other != position]
    seconds = median_low(work.transfer_seconds / max(1, work.bytes) for work in others)
    return part | {position: replace(part[position], transfer_seconds=seconds * part[position].bytes)}


def _is_a_replacement(run: JobRun, rental: Rental) -> bool:
    """Whether an earlier machine of its ranks went for being slow."""
    ranks = run.workers.filter(node_name=str(rental)).values("rank")
    earlier = set(run.workers.filter(rank__in=ranks).values_list("node_name", flat=True))
    too_slow = Rental.objects.filter(run=run, reason_code=ReasonCode.SLOW)
    return any(str(released) in earlier for released in too_slow)


def _start_seconds(rental: Rental) -> float:
    """From asking for it until its first worker was ready, perhaps in an earlier run."""
    served = Rental.objects.filter(instance_id=rental.instance_id).values("experiment")
    deploys = Event.objects.filter(run__experiment__in=served, kind=Kind.DEPLOY)
    first = deploys.filter(data__node=str(rental)).order_by("time").first()
    return first.time - rental.asked_at if first else math.inf


def _seconds_left(run: JobRun, window: list[Round]) -> float:
    """0 for a script that does not say how long it is."""
    done, total, unit = run.extent
    rounds_left = max(0, total - done) * (1 if unit == "round" else run.rounds_done / max(1, done))
    return rounds_left * sum(round.seconds for round in window) / len(window)
