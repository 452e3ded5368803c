"""What a dry run measured, and what follows from it for the run that it stands for."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from django.db.models import Max, Sum

from scheduler_app.backends.cloud.links import Links, merging_machine
from scheduler_app.backends.cloud.provider import RENTING_BACKEND, Offer
from scheduler_app.backends.cloud.speed_up import speed_up
from scheduler_app.backends.cloud.traffic import BYTES_PER_VALUE, GB, checkpoint_bytes, checkpoints_a_second
from scheduler_app.engine.core.fitting import Stages, fitted_steps
from scheduler_app.engine.core.schedule import EVALUATIONS_BY_DEFAULT
from scheduler_app.engine.events import Kind
from scheduler_app.engine.policy import reads_in_place
from scheduler_app.models import JobRun, Rental
from scheduler_app.models.jobs import stored_file
from scheduler_app.models.rentals import ReasonCode
from scheduler_app.protocol.fragments import FEW_FRAGMENTS, count_fragments
from scheduler_app.spec.settings import Settings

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
    data_bytes: int = 0  # of the settings `data` and `init-from`, where nodes need a copy
    data_seconds: float = 0.0  # to send one node all of that; 0 if the node had it already

    def compressed(self, before: str, after: str) -> "Measured":
        scale = BYTES_PER_VALUE[after] / BYTES_PER_VALUE[before]
        return replace(
            self,
            transfer_seconds=self.transfer_seconds * scale,
            pushed_bytes=round(self.pushed_bytes * scale),
            pulled_bytes=round(self.pulled_bytes * scale),
        )


@dataclass(frozen=True)
class Exchange:
    """The seconds that a round's weights need between all workers and wherever they are merged."""

    pull: float
    push: float
    exact: float  # for the model in fp32, to one worker
    latency: float = 0.0  # of each merge; a measured time includes it
    is_on_node: bool = False

    @property
    def fragment_delay(self) -> float:
        return self.latency + (self.pull + self.push) / FEW_FRAGMENTS


@dataclass(frozen=True)
class Projected:
    round_seconds: float
    transfer_share: float  # of a round
    spent: dict[str, float]  # seconds from the first step to the end, as a run's breakdown has them
    seconds: float  # of one run
    cost_usd: float | None  # of one run, where there are prices
    data_seconds: float  # until every node has the data
    steps: float  # of each worker
    round_steps: float
    speed_up: float  # what a step of all workers is worth, in steps of one
    merges_on_node: bool
    traffic_usd: float  # the part of the cost that is for weights and checkpoints


class Recommendation(NamedTuple):
    changes: dict[str, Any]
    projected: Projected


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
        setup_bytes=max(0, downloaded_bytes(run) - sum(round.pushed_bytes for round in warm)),
        data_bytes=data.needed_bytes,
        data_seconds=data.seconds_for_all,
    )


def data_figures(run: JobRun, since: float) -> DataFigures:
    sizes = {entry["digest"]: entry["size"] for entry in run.experiment.data}
    if digest := run.experiment.init_digest:
        sizes[digest] = stored_file(digest).stat().st_size
    notes = run.events.filter(kind=Kind.NOTE, time__gte=since).values_list("data", flat=True)
    sent = [note for note in notes if "data_bytes" in note]
    return DataFigures(
        0 if reads_in_place(run.spec) else sum(sizes.values()),
        sum(note["data_bytes"] for note in sent),
        sum(note["seconds"] for note in sent),
    )


def rental_of(run: JobRun) -> Rental | None:
    """The machine that a dry run was measured on."""
    return Rental.objects.filter(run=run).ever_reached().last()


def downloaded_bytes(run: JobRun) -> int:
    """By the machine of a dry run. The counters of one that waited include its earlier runs."""
    if not (rental := rental_of(run)):
        return 0
    copies = Rental.objects.filter(
        service=rental.service, instance_id=rental.instance_id, reason_code=ReasonCode.PASSED_ON
    )
    earlier = copies.filter(experiment_id__lt=run.experiment_id) | copies.filter(experiment=None)
    return max(0, rental.bytes_down - int(earlier.aggregate(most=Max("bytes_down", default=0))["most"]))


def project(measured: Measured, wanted: Settings, machines: list[Offer], *, one_link: bool) -> Projected:
    """With `one_link` the workers share the bandwidth that was measured. Otherwise each has as much."""
    exchange = _exchange(measured, wanted, machines, one_link=one_link)
    merge = wanted.nodes * measured.merge_seconds
    step = measured.step_seconds
    fragments = count_fragments(int(measured.model_bytes / 4), wanted.fragments)
    up, down = exchange.pull / fragments, exchange.push / fragments
    stages = Stages.estimated(up, merge / fragments, down, exchange.latency)
    fitted = fitted_steps(stages, fragments, 1 / step)
    train = wanted.round_seconds or (wanted.local_steps or fitted) * step
    rounds = wanted.steps * step / train if wanted.steps else wanted.rounds
    evaluations = math.ceil(rounds / (wanted.eval_every or max(1, round(rounds / EVALUATIONS_BY_DEFAULT))))
    exact = measured.evaluation_seconds and exchange.exact  # An exact evaluation waits for that.
    if wanted.overlap == "on":  # both directions are in use at once, and only the last exchange blocks
        transfer = max(0.0, max(exchange.pull, exchange.push) - train)
        round_seconds = train + transfer
        spent = {
            "train": rounds * train,
            "evaluate": measured.evaluation_seconds * (1 + (evaluations - 1) / wanted.nodes) + exact,
            "transfer": (rounds - min(1, rounds)) * transfer + exchange.pull,
            "merge": merge,
        }
    else:
        transfer = exchange.pull + exchange.push + exchange.latency
        round_seconds = train + transfer + merge
        spent = {
            "train": rounds * train,
            "evaluate": evaluations * (measured.evaluation_seconds + exact),
            "transfer": rounds * transfer,
            "merge": rounds * merge,
        }
    sent_home = 0.0
    if exchange.is_on_node:  # The run ends once its last checkpoint is home.
        size = checkpoint_bytes(measured.model_bytes / 4, wanted)
        speed = _home_speed(measured)
        sent_home = size * (1 + rounds * round_seconds * checkpoints_a_second(size, speed, round_seconds))
        spent["transfer"] += size / speed
    # The node that was tried keeps its copy, unless it was rented.
    copies = len(machines) or wanted.nodes - (wanted.backend != RENTING_BACKEND)
    is_sent_once = wanted.may_merge_on_node or not one_link
    data_seconds = measured.data_seconds * (min(1, copies) if is_sent_once else copies)
    seconds = measured.start_seconds + data_seconds + sum(spent.values())

    traffic = _traffic_usd(measured, wanted, machines, rounds, sent_home)
    setup = max(measured.setup_bytes, measured.data_bytes) / GB
    rent = sum(
        machine.hourly * seconds / 3600 + machine.image_cost + setup * machine.down_price
        for machine in machines
    )
    steps = rounds * train / step
    return Projected(
        round_seconds=round_seconds,
        transfer_share=transfer / round_seconds,
        spent=spent,
        seconds=seconds,
        cost_usd=rent + traffic if machines else None,
        data_seconds=data_seconds,
        steps=steps,
        round_steps=train / step,
        speed_up=speed_up(wanted.nodes, train / step, steps),
        merges_on_node=exchange.is_on_node,
        traffic_usd=traffic,
    )


def _exchange(measured: Measured, wanted: Settings, machines: list[Offer], *, one_link: bool) -> Exchange:
    """With the coordinator, or with a node where the run would choose one."""
    push = measured.transfer_seconds * measured.push_share
    pull = measured.transfer_seconds - push
    exact = push * measured.model_bytes / max(1, measured.pushed_bytes)
    sharing = wanted.nodes if one_link else 1
    at_home = Exchange(pull * sharing, push * sharing, exact)
    if not (wanted.may_merge_on_node and measured.pulled_bytes):
        return at_home
    links = Links.typical(wanted.nodes)
    if machines:
        merging = merging_machine(machines, measured.pulled_bytes)
        links = Links.to(merging, machines, wanted.workers_per_machine)
    on_node = Exchange(
        pull=links.pull * measured.pulled_bytes,
        push=links.push * measured.pushed_bytes,
        exact=links.push * measured.model_bytes / max(1, wanted.nodes - 1),
        latency=links.latency,
        is_on_node=True,
    )
    is_faster = on_node.fragment_delay < at_home.fragment_delay
    return on_node if is_faster or wanted.merge_on == "node" else at_home


def _home_speed(measured: Measured) -> float:
    """Bytes a second, from a machine to the coordinator."""
    seconds = measured.transfer_seconds * (1 - measured.push_share)
    return measured.pulled_bytes / seconds if seconds else math.inf


def _traffic_usd(
    measured: Measured, wanted: Settings, machines: list[Offer], rounds: float, sent_home: float
) -> float:
    """Only a run that merges on a node has bytes `sent_home`. That machine pays for the others' again."""
    exchanges = rounds * wanted.nodes / max(1, len(machines))
    down = exchanges * measured.pushed_bytes / GB
    up = exchanges * measured.pulled_bytes / GB
    merging = merging_machine(machines, measured.pulled_bytes) if machines and sent_home else None
    others = [machine for machine in machines if machine is not merging]
    usd = sum(down * machine.down_price + up * machine.up_price for machine in others)
    if merging:
        usd += len(others) * up * merging.down_price
        usd += (len(others) * down + sent_home / GB) * merging.up_price
    return usd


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


def recommend(measured: Measured, wanted: Settings, machines: list[Offer]) -> Recommendation | None:
    """The fewest changes that reach the same loss clearly sooner on a shared link."""

    def with_changes(changes: dict[str, Any]) -> Recommendation:
        changed = wanted.model_copy(update=changes)
        there = measured.compressed(wanted.compress, changed.compress)
        return Recommendation(changes, project(there, changed, machines, one_link=True))

    def time_for_a_loss(option: Recommendation) -> float:
        projected = option.projected
        training = sum(projected.spent.values())
        return projected.seconds - training + training * as_asked.speed_up / projected.speed_up

    as_asked = with_changes({}).projected
    overlap = {} if wanted.overlap == "on" else {"overlap": "on"}
    fit = {"steps": wanted.steps or wanted.rounds * (wanted.local_steps or 0), "local_steps": None}
    methods = [{}, overlap] + ([] if wanted.round_seconds or not wanted.local_steps else [overlap | fit])
    codecs: list[dict[str, Any]] = [{}, {"compress": "int8"}, {"compress": "int4"}]
    fewest_first = [method | codec for codec in codecs for method in methods]
    options = list(map(with_changes, fewest_first))
    fastest = min(map(time_for_a_loss, options))
    chosen = next(option for option in options if time_for_a_loss(option) <= (1 + CLEAR_GAIN) * fastest)
    return chosen if chosen.changes else None
