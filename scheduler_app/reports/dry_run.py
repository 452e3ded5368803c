"""What a dry run measured, and what follows from it for the run that it stands for."""

import math
from dataclasses import dataclass
from statistics import fmean

from scheduler_app.backends.cloud.vast.offers import Priced
from scheduler_app.engine.events import Kind
from scheduler_app.models import JobRun
from scheduler_app.spec.settings import Settings

GB = 10**9


@dataclass(frozen=True)
class Measured:
    """On one worker. Times and bytes are those of a round after the first, which warms up."""

    parameters: int  # trainable
    model_bytes: int  # of those, in fp32
    device: str
    peak_memory_bytes: int  # of one process, on its device
    step_seconds: float
    pushed_bytes: int
    pulled_bytes: int
    transfer_seconds: float
    merge_seconds: float
    evaluation_seconds: float
    start_seconds: float


@dataclass(frozen=True)
class Projected:
    round_seconds: float
    transfer_share: float  # of a round
    seconds: float  # of one run
    cost_usd: float | None  # of one run, where there are prices


def measure(run: JobRun) -> Measured:
    """Of a dry run that has finished."""
    from scheduler_app.engine.checkpoint_files import read_layout  # imports torch

    layout = read_layout(run.folder / run.checkpoints[0]["file"])
    first, *warm = run.rounds.all()
    worker = run.workers.latest("pk")
    evaluation = run.events.filter(kind=Kind.EVALUATE).values_list("duration", flat=True).last()
    return Measured(
        parameters=layout.count,
        model_bytes=4 * layout.count,
        device=worker.environment["device_name"],
        peak_memory_bytes=worker.peak_memory or 0,
        step_seconds=fmean(each.train_seconds / each.steps for each in warm),
        pushed_bytes=warm[-1].pushed_bytes,
        pulled_bytes=warm[-1].pulled_bytes,
        transfer_seconds=fmean(each.transfer_seconds for each in warm),
        merge_seconds=fmean(each.merge_seconds for each in warm),
        evaluation_seconds=evaluation or 0.0,
        start_seconds=first.started_at - worker.started_at.timestamp(),
    )


def project(measured: Measured, wanted: Settings, machines: list[Priced], *, one_link: bool) -> Projected:
    """With `one_link` the workers share the bandwidth that was measured. Otherwise each has as much."""
    train = wanted.round_seconds or wanted.local_steps * measured.step_seconds
    transfer = measured.transfer_seconds * (wanted.nodes if one_link else 1)
    round = train + transfer + wanted.nodes * measured.merge_seconds
    evaluating = math.ceil(wanted.rounds / wanted.rounds_between_evaluations) * measured.evaluation_seconds
    seconds = measured.start_seconds + wanted.rounds * round + evaluating
    turns = wanted.rounds * wanted.nodes / max(1, len(machines))
    down, up = turns * measured.pushed_bytes / GB, turns * measured.pulled_bytes / GB
    costs = [
        each.hourly * seconds / 3600
        + each.image_cost
        + down * each.offer.inet_down_cost
        + up * each.offer.inet_up_cost
        for each in machines
    ]
    return Projected(round, transfer / round, seconds, sum(costs) if costs else None)
