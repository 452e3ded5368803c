"""What a dry run measured, and what follows from it for the run that it stands for."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from django.db.models import Sum

from scheduler_app.backends.cloud.provider import RENTING_BACKEND, Offer
from scheduler_app.engine.core.schedule import EVALUATIONS_BY_DEFAULT, SHORTEST_INTERVAL
from scheduler_app.engine.events import Kind
from scheduler_app.engine.policy import FRAGMENTS, reads_in_place
from scheduler_app.models import JobRun, Rental
from scheduler_app.spec.settings import Settings

GB = 10**9
BYTES_PER_VALUE = {"none": 4, "int8": 1.008, "int4": 0.508}
CLEAR_GAIN = 0.1
LISTED_SPEED_REACHED = 0.5  # by a download, as a guess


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
    push_share: float = 0.5  # of transfer_seconds
    setup_bytes: int = 0  # that a rented machine downloaded besides its image: packages and data
    data_bytes: int = 0  # of the setting `data`, where nodes need a copy
    data_seconds: float = 0.0  # to send one node all of that; 0 if the node had it already


@dataclass(frozen=True)
class Projected:
    round_seconds: float
    transfer_share: float  # of a round
    spent: dict[str, float]  # seconds from the first step to the end, as a run's breakdown has them
    seconds: float  # of one run
    cost_usd: float | None  # of one run, where there are prices
    data_seconds: float = 0.0  # until every node has the data


class Recommendation(NamedTuple):
    changes: dict[str, Any]
    seconds: float  # that the run would then take


class DataFigures(NamedTuple):
    needed_bytes: int  # by a new node
    sent_bytes: int  # to the node of the dry run
    seconds: float  # that those took

    @property
    def seconds_for_all(self) -> float:
        return self.seconds * self.needed_bytes / self.sent_bytes if self.sent_bytes else 0.0


def measure(run: JobRun) -> Measured:
    """Of a dry run that has finished."""
    from scheduler_app.engine.storage.checkpoint_files import read_layout  # imports torch

    layout = read_layout(run.folder / run.checkpoints[0]["file"])
    rounds = list(run.rounds.filter(steps__gt=0))
    first = rounds[0]
    warm = rounds[1:] or rounds  # a script may end within its first
    numbers = [round.number for round in warm]
    worker = run.workers.latest("pk")
    rental = rental_of(run)
    # A script's is not timed.
    evaluation = None if run.is_script else run.events.filter(kind=Kind.EVALUATE).last()
    pushes, pulls = (
        run.events.filter(kind=kind, round__in=numbers).aggregate(all=Sum("duration", default=0.0))["all"]
        for kind in (Kind.PUSH, Kind.PULL)
    )
    # Steps are timed by the worker. Seen from here, over a link with bursts, they may take no time.
    training = fmean(
        event.data["seconds"] for event in run.events.filter(kind=Kind.TRAIN, round__in=numbers, error="")
    )
    busy = fmean(round.train_seconds + round.transfer_seconds for round in warm)
    data = data_figures(run, since=worker.started_at.timestamp())
    return Measured(
        parameters=layout.count,
        model_bytes=4 * layout.count,
        device=worker.environment["device_name"],
        peak_memory_bytes=worker.peak_memory or 0,
        step_seconds=training / fmean(round.steps for round in warm),
        pushed_bytes=warm[-1].pushed_bytes,
        pulled_bytes=warm[-1].pulled_bytes,
        transfer_seconds=max(0.0, busy - training),
        merge_seconds=fmean(round.merge_seconds for round in warm),
        evaluation_seconds=evaluation.data.get("seconds", evaluation.duration) if evaluation else 0.0,
        start_seconds=max(0.0, first.started_at - worker.started_at.timestamp() - data.seconds),
        push_share=pushes / (pushes + pulls or 1),
        setup_bytes=max(0, rental.bytes_down - sum(round.pushed_bytes for round in warm)) if rental else 0,
        data_bytes=data.needed_bytes,
        data_seconds=data.seconds_for_all,
    )


def data_figures(run: JobRun, since: float) -> DataFigures:
    sizes = {entry["digest"]: entry["size"] for entry in run.experiment.data if not reads_in_place(run.spec)}
    notes = run.events.filter(kind=Kind.NOTE, time__gte=since).values_list("data", flat=True)
    sent = [note for note in notes if "data_bytes" in note]
    return DataFigures(
        sum(sizes.values()),
        sum(note["data_bytes"] for note in sent),
        sum(note["seconds"] for note in sent),
    )


def rental_of(run: JobRun) -> Rental | None:
    """The machine that a dry run was measured on."""
    return Rental.objects.filter(run=run).ever_reached().last()


def project(measured: Measured, wanted: Settings, machines: list[Offer], *, one_link: bool) -> Projected:
    """With `one_link` the workers share the bandwidth that was measured. Otherwise each has as much."""
    sharing = wanted.nodes if one_link else 1
    exchange = measured.transfer_seconds * sharing
    merge = wanted.nodes * measured.merge_seconds
    fitted = max(exchange + merge, FRAGMENTS * max(SHORTEST_INTERVAL, measured.step_seconds))
    train = wanted.round_seconds or (wanted.local_steps or 0) * measured.step_seconds or fitted
    rounds = wanted.steps * measured.step_seconds / train if wanted.steps else wanted.rounds
    evaluations = math.ceil(rounds / (wanted.eval_every or max(1, round(rounds / EVALUATIONS_BY_DEFAULT))))
    # An exact evaluation waits for the whole model in fp32, on a link that it has to itself.
    push = measured.transfer_seconds * measured.push_share
    exact = measured.evaluation_seconds and push * measured.model_bytes / max(1, measured.pushed_bytes)
    evaluating = evaluations * (measured.evaluation_seconds + exact)
    spent = {
        "train": rounds * train,
        "evaluate": evaluating,
        "transfer": rounds * exchange,
        "merge": rounds * merge,
    }
    transfer = exchange
    round_seconds = train + exchange + merge
    if wanted.overlap == "on":  # both directions are in use at once, and only the last exchange blocks
        transfer = max(0.0, exchange * max(measured.push_share, 1 - measured.push_share) - train)
        round_seconds = train + transfer
        evaluating = measured.evaluation_seconds * (1 + (evaluations - 1) / wanted.nodes) + exact
        last = exchange * (1 - measured.push_share)
        spent |= {
            "evaluate": evaluating,
            "transfer": (rounds - min(1, rounds)) * transfer + last,
            "merge": merge,
        }
    # The node that was tried keeps its copy, unless it was rented.
    copies = len(machines) or wanted.nodes - (wanted.backend != RENTING_BACKEND)
    data_seconds = measured.data_seconds * (copies if one_link else min(1, copies))
    seconds = measured.start_seconds + data_seconds + sum(spent.values())
    exchanges = rounds * wanted.nodes / max(1, len(machines))
    down = (exchanges * measured.pushed_bytes + max(measured.setup_bytes, measured.data_bytes)) / GB
    up = exchanges * measured.pulled_bytes / GB
    costs = [
        machine.hourly * seconds / 3600
        + machine.image_cost
        + down * machine.down_price
        + up * machine.up_price
        for machine in machines
    ]
    cost = sum(costs) if costs else None
    return Projected(round_seconds, transfer / round_seconds, spent, seconds, cost, data_seconds)


def saved_by_downloading(measured: Measured, projected: Projected, machines: list[Offer]) -> float:
    """The seconds gained if each machine downloaded the data itself, or 0 unless that is clearly better.

    Of a machine that is not rented, we know only that it would not share the coordinator's link.
    """
    speeds = [
        machine.down_speed * 1e6 / 8 * LISTED_SPEED_REACHED for machine in machines if machine.down_speed
    ]
    download = measured.data_bytes / min(speeds) if speeds else measured.data_seconds
    saved = projected.data_seconds - download
    return saved if saved > max(download, 0.01 * projected.seconds) else 0.0


def recommend(measured: Measured, wanted: Settings) -> Recommendation | None:
    """The fewest changes that make the same training clearly faster on a shared link, with its seconds."""

    def seconds_with(changes: dict[str, Any]) -> float:
        scale = BYTES_PER_VALUE[changes.get("compress", wanted.compress)] / BYTES_PER_VALUE[wanted.compress]
        scaled = {name: getattr(measured, name) * scale for name in ("transfer_seconds", "pushed_bytes")}
        changed = wanted.model_copy(update=changes)
        return project(replace(measured, **scaled), changed, [], one_link=True).seconds

    overlap = {} if wanted.overlap == "on" else {"overlap": "on"}
    fit = {"steps": wanted.steps or wanted.rounds * (wanted.local_steps or 0), "local_steps": None}
    methods = [{}, overlap] + ([] if wanted.round_seconds or not wanted.local_steps else [overlap | fit])
    codecs: list[dict[str, Any]] = [{}, {"compress": "int8"}, {"compress": "int4"}]
    fewest_first = [method | codec for codec in codecs for method in methods]
    options = [Recommendation(changes, seconds_with(changes)) for changes in fewest_first]
    fastest = min(option.seconds for option in options)
    chosen = next(option for option in options if option.seconds <= (1 + CLEAR_GAIN) * fastest)
    return chosen if chosen.changes else None
