"""Where a run's time went, how fast it goes, and what would make it faster."""

from dataclasses import dataclass

from django.db.models import Count, Min, Sum

from scheduler_app.models import LIVE, JobRun
from scheduler_app.reports.formats import duration, one_line
from scheduler_app.units import counted

RECENT_ROUNDS = 100
ACCEPTABLE_SHARE = 0.2  # of the time, for any one thing other than training


@dataclass(frozen=True)
class Share:
    key: str  # train, transfer, wait, merge or recover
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
    samples_per_second: float
    seconds_left: float | None  # None unless the run is live
    slowest: Slowest | None  # None with one worker
    advice: str


@dataclass(frozen=True)
class Spent:
    """Seconds, over all rounds."""

    train: float
    transfer: float
    wait: float
    merge: float
    recover: float

    @property
    def total(self) -> float:
        return self.train + self.transfer + self.wait + self.merge + self.recover

    def shares(self) -> list[Share]:
        return [
            Share(key, label, getattr(self, key), getattr(self, key) / self.total)
            for key, label in LABELS.items()
        ]


LABELS = {
    "train": "training",
    "transfer": "transfer",
    "wait": "waiting for the slowest",
    "merge": "merging",
    "recover": "recovering",
}


def breakdown(run: JobRun) -> Breakdown | None:
    """None until a round has been merged."""
    fields = ("seconds", "train_seconds", "transfer_seconds", "merge_seconds", "recover_seconds", "samples")
    sums = run.rounds.aggregate(*(Sum(field) for field in fields))
    seconds, train, transfer, merge, recover, samples = (sums[f"{field}__sum"] for field in fields)
    if not seconds:
        return None
    spent = Spent(train, transfer, max(0.0, seconds - train - transfer - merge), merge, recover)
    slowest = _slowest(run)
    return Breakdown(
        shares=spent.shares(),
        samples_per_second=samples / (seconds + recover),
        seconds_left=seconds_left(run),
        slowest=slowest,
        advice=advice(
            spent, run.settings["local_steps"], run.settings["round_seconds"], slowest, run.rounds_done
        ),
    )


def seconds_left(run: JobRun) -> float | None:
    """At the pace of this attempt's latest rounds, with the evaluations between them."""
    if run.state not in LIVE:
        return None
    began = run.workers.filter(attempt=run.attempt).aggregate(first=Min("started_at"))["first"]
    latest = run.rounds.order_by("-number").values_list("started_at", "seconds")[:RECENT_ROUNDS]
    recent = [(start, seconds) for start, seconds in latest if began is None or start >= began.timestamp()]
    if not recent:
        return None
    pace = (sum(recent[0]) - recent[-1][0]) / len(recent)
    return pace * max(0, run.settings["rounds"] - run.rounds_done)


def advice(
    spent: Spent, local_steps: int, round_seconds: float | None, slowest: Slowest | None, rounds: int
) -> str:
    """One sentence on the largest use of time other than training."""
    training, *others = spent.shares()
    worst = max(others, key=lambda each: each.share)
    if worst.share <= ACCEPTABLE_SHARE or not spent.train:
        return f"{training.share:.0%} is training, and nothing else takes over {worst.share:.0%}."
    fact = f"{worst.share:.0%} is {worst.label}"
    if worst.key == "recover":
        faster = spent.recover / (spent.total - spent.recover)
        return f"{fact}: with no lost workers the run would be {faster:.0%} faster."
    if worst.key == "wait" and slowest and not round_seconds:
        gain = spent.wait / spent.train
        length = float(f"{(spent.train + spent.wait) / max(1, rounds):.2g}")
        return (
            f"{fact}, most often {slowest}: round-seconds {length:g} would let the others "
            f"train meanwhile, for up to {gain:.0%} more training in the same time."
        )
    # Longer rounds stretch the training, and with fixed steps the wait for the slowest too.
    stretched = spent.train + (spent.wait if worst.key != "wait" and not round_seconds else 0)
    factor = 2
    while (share := worst.seconds / (spent.total + (factor - 1) * stretched)) > ACCEPTABLE_SHARE:
        factor *= 2
    if round_seconds:
        return f"{fact}: rounds of {duration(round_seconds * factor)} would make it {share:.0%}."
    return f"{fact}: {counted(local_steps * factor, 'local step')} would make it {share:.0%}."


def _slowest(run: JobRun) -> Slowest | None:
    counts = run.rounds.filter(survivors__gt=1).values_list("slowest_rank").annotate(rounds=Count("pk"))
    most = counts.order_by("-rounds", "slowest_rank").first()
    if most is None:
        return None
    rank, rounds = most
    node = run.workers.filter(rank=rank).exclude(node_name="").values_list("node_name", flat=True).last()
    return Slowest(rank, one_line(node or ""), rounds)
