"""Where a run's time went, how fast it goes, and what would make it faster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.db.models import Count, Min, Sum

from scheduler_app.models import LIVE, JobRun, Reason
from scheduler_app.reports.formats import duration, one_line
from scheduler_app.spec.settings import Settings
from scheduler_app.units import counted

RECENT_ROUNDS = 100
ACCEPTABLE_SHARE = 0.2  # of the time, for any one thing other than training
MEND_THE_JOB = "Mend the error first: these shares include the time lost to it."
LABELS = {
    "train": "training",
    "evaluate": "evaluating",
    "transfer": "transfer",
    "wait": "waiting for the slowest",
    "merge": "merging",
    "join": "joining",
    "recover": "recovering",
}
SCRIPT_LABELS = LABELS | {"evaluate": "ending"}  # all that it does after its last step
PAYLOAD_LABELS = {"checkpoints": "checkpoints sent home"}  # by the node that merges
Spent = Mapping[str, float]  # seconds of one worker on average, by the keys of LABELS


@dataclass(frozen=True)
class Share:
    key: str
    label: str
    seconds: float
    share: float  # 0 to 1


@dataclass(frozen=True)
class Slowest:
    rank: int
    node: str
    rounds: int  # in which it came last

    def __str__(self) -> str:
        return f"worker {self.rank}" + (f" on {self.node}" if self.node else "")


@dataclass(frozen=True)
class Breakdown:
    shares: list[Share]
    bytes: dict[str, int]  # by what they were for, most first; empty for older runs
    samples_per_second: float  # 0 for a script whose samples cannot be counted
    seconds_left: float | None  # None unless the run is live, and its length known
    slowest: Slowest | None  # None with one worker
    advice: str


def shares_of(spent: Spent, labels: Mapping[str, str] = LABELS) -> list[Share]:
    total = sum(spent.values())
    return [
        Share(key, label, spent[key], spent[key] / total) for key, label in labels.items() if key in spent
    ]


def breakdown(run: JobRun) -> Breakdown | None:
    """None until a round has been merged."""
    spent = _accounted(run) or _in_rounds(run)
    if not (run.rounds.exists() and any(spent.values())):
        return None
    sums = run.rounds.aggregate(
        samples=Sum("samples", default=0), time=Sum("seconds") + Sum("recover_seconds")
    )
    slowest = _slowest(run)
    carried = run.account.get("bytes", {})
    most_first = sorted(carried, key=carried.get, reverse=True)
    has_job_error = run.reason == Reason.JOB_ERROR
    return Breakdown(
        shares=shares_of(spent, SCRIPT_LABELS if run.is_script else LABELS),
        bytes={PAYLOAD_LABELS.get(name, name): carried[name] for name in most_first if carried[name]},
        samples_per_second=sums["samples"] / (sums["time"] or math.inf),
        seconds_left=seconds_left(run),
        slowest=slowest,
        advice=MEND_THE_JOB if has_job_error else advice(spent, run.spec, slowest, run.rounds_done),
    )


def account_so_far(run: JobRun) -> dict[str, Any]:
    """What a new attempt adds to. A run from before there were accounts gets one from its rounds."""
    if run.account or not run.rounds.exists():
        return run.account
    return {
        "seconds": {key: seconds * run.settings["nodes"] for key, seconds in _in_rounds(run).items()},
        "bytes": run.rounds.aggregate(merges=Sum("pushed_bytes"), updates=Sum("pulled_bytes")),
    }


def _accounted(run: JobRun) -> Spent:
    seconds = run.account.get("seconds")
    return {key: seconds.get(key, 0.0) / run.settings["nodes"] for key in LABELS} if seconds else {}


def _in_rounds(run: JobRun) -> Spent:
    """For a run from before there were accounts. It leaves out what happened between rounds."""
    parts = {key: Sum(f"{key}_seconds", default=0.0) for key in ("train", "transfer", "merge", "recover")}
    spent = run.rounds.aggregate(**parts, wait=Sum("seconds", default=0.0))
    return spent | {"wait": max(0.0, spent["wait"] - spent["train"] - spent["transfer"] - spent["merge"])}


def seconds_left(run: JobRun) -> float | None:
    """At the pace of this attempt's latest rounds, with the evaluations between them."""
    if run.state not in LIVE or not run.extent.total:
        return None
    began = run.workers.filter(attempt=run.attempt).aggregate(first=Min("started_at"))["first"]
    rounds = run.rounds.values_list("started_at", "seconds", "steps", "survivors", named=True)
    latest = rounds.order_by("-number")[:RECENT_ROUNDS]
    recent = [round for round in latest if began is None or round.started_at >= began.timestamp()]
    if not recent:
        return None
    newest, oldest = recent[0], recent[-1]
    elapsed = newest.started_at + newest.seconds - oldest.started_at
    done, total, unit = run.extent
    steps = sum(round.steps / max(1, round.survivors) for round in recent)
    covered = len(recent) if unit == "round" else steps
    return elapsed / (covered or 1) * max(0, total - done)


def advice(spent: Spent, settings: Settings, slowest: Slowest | None, rounds: int) -> str:
    """One sentence on the largest use of time other than training."""
    training, *others = shares_of(spent)
    worst = max(others, key=lambda part: part.share)
    total = sum(spent.values())
    train = spent["train"]
    wait = spent["wait"]
    round_seconds = settings.round_seconds
    if worst.share <= ACCEPTABLE_SHARE or not train:
        return f"{training.share:.0%} is training, and nothing else takes over {max(worst.share, 0.01):.0%}."
    fact = f"{worst.share:.0%} is {worst.label}"
    if worst.key in ("recover", "join"):
        faster = worst.seconds / (total - worst.seconds)
        cure = "no failed workers" if worst.key == "recover" else "no workers that come late or restart"
        return f"{fact}: with {cure} the run would be {faster:.0%} faster."
    if worst.key == "evaluate" and settings.is_script:
        return f"{worst.share:.0%} is the script's ending, after its last step. Every worker runs that."
    if worst.key == "evaluate":
        return f"{fact}: raise eval-every, or let evaluate use fewer samples."
    if settings.overlap == "on" and not (settings.local_steps or round_seconds):
        fewer_bytes = "compress int4" if settings.compress != "int4" else "fewer workers"
        return f"{fact}: the run is short for its link. More steps or {fewer_bytes} would lower that."
    if worst.key == "transfer" and settings.overlap == "on" and not round_seconds:
        change = "leave out local-steps" if settings.is_script else "give steps and no local-steps"
        return f"{fact}: {change}, and the rounds will be made to fit the link."
    if worst.key == "wait" and slowest and settings.is_script:
        return f"{fact}, most often {slowest}: a script's workers keep in step, so use equal machines."
    if worst.key == "wait" and slowest and not round_seconds:
        length = float(f"{(train + wait) / max(1, rounds):.2g}")
        return (
            f"{fact}, most often {slowest}: round-seconds {length:g} would let the others "
            f"train meanwhile, for up to {wait / train:.0%} more training in the same time."
        )
    # Longer rounds stretch the training, and with fixed steps the wait for the slowest too.
    stretched = train + (wait if worst.key != "wait" and not round_seconds else 0)
    factor = 2
    while (share := worst.seconds / (total + (factor - 1) * stretched)) > ACCEPTABLE_SHARE:
        factor *= 2
    if round_seconds:
        return f"{fact}: rounds of {duration(round_seconds * factor)} would make it {share:.0%}."
    return f"{fact}: {counted((settings.local_steps or 1) * factor, 'local step')} would make it {share:.0%}."


def _slowest(run: JobRun) -> Slowest | None:
    counts = run.rounds.filter(survivors__gt=1).values_list("slowest_rank").annotate(rounds=Count("pk"))
    most = counts.order_by("-rounds", "slowest_rank").first()
    if most is None:
        return None
    rank, rounds = most
    node = run.workers.filter(rank=rank).exclude(node_name="").values_list("node_name", flat=True).last()
    return Slowest(rank, one_line(node or ""), rounds)
