"""The outcome of a self-test, read from its records. A check passes only on evidence that it ran."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scheduler_app import __version__
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.engine.events import Kind
from scheduler_app.models import Experiment, JobRun, Rental, State, Worker
from scheduler_app.models.rentals import Phase
from scheduler_app.reports.formats import one_line
from scheduler_app.reports.money.projection import BYTES_PER_VALUE, measure
from scheduler_app.reports.run.safekeeping import merging_node
from scheduler_app.spec.selftest import Case

REHEARSAL = "The stand-in's machines have no GPU."
BYTES_TOLERANCE = 0.1
LONGEST_DETAIL = 500


@dataclass
class Check:
    name: str
    state: Literal["passed", "failed", "skipped"]
    detail: str

    def __post_init__(self) -> None:
        """It gets pasted into bugs, and a home folder names its user. A traceback's cause is at its end."""
        text = " ".join(self.detail.replace(f"{Path.home()}/", "~/").split())
        half = LONGEST_DETAIL // 2
        self.detail = text if len(text) <= LONGEST_DETAIL else f"{text[:half]} … {text[-half:]}"


def checks_of(
    cases: Sequence[Case], experiment: Experiment | None, skipped: Mapping[str, str]
) -> list[Check]:
    runs = {run.params["check"]: run for run in experiment.runs.all()} if experiment else {}
    checks = [
        judge(case, runs[case.name]) if case.name in runs else Check(case.name, "skipped", skipped[case.name])
        for case in cases
    ]
    if experiment and experiment.settings["backend"] == RENTING_BACKEND:
        checks += _renting_checks(experiment)
    return checks


def judge(case: Case, run: JobRun) -> Check:
    if run.state == State.KILLED:
        return Check(case.name, "skipped", "The self-test was stopped first.")
    if run.state != State.FINISHED:
        return Check(case.name, "failed", f"Run {run}: {run.message}")
    if case.needs_gpu and _is_rehearsal(run.experiment):
        return Check(case.name, "skipped", REHEARSAL)
    if case.is_between_nodes and len({worker.node_name for worker in run.workers.all()}) < 2:
        return Check(case.name, "skipped", "Its workers were on one machine.")
    if fault := _path_not_taken(case, run):
        return Check(case.name, "failed", f"Run {run} {fault}.")
    error = float(run.result.get("error", "NaN"))
    distance = f"{error:.1e} from the CPU reference (limit {case.tolerance:g})."
    if not error <= case.tolerance:  # NaN fails too
        return Check(case.name, "failed", f"Run {run} ended {distance}")
    return Check(case.name, "passed", _measurement(case, run) or distance)


def _path_not_taken(case: Case, run: JobRun) -> str | None:
    """The right weights prove nothing of a path that was passed by in silence."""
    spec = run.spec
    worker = run.workers.latest("pk")
    last = run.rounds.latest("number")
    signs = dict(run.summaries.values_list("name", "last"))
    if (worker.environment["device"] != "cpu") != case.needs_gpu:
        return f"trained on {worker.environment['device']}, with torch {worker.environment['torch']}"
    if round(signs["train/bits"] or 0) != (16 if spec.precision == "bf16" else 32):
        return f"computed in {signs['train/bits']:g} bits, not in {spec.precision}"
    if bool(signs["train/compiled"]) != spec.compile:
        return "was not compiled" if spec.compile else "was compiled unasked"
    if case.is_between_nodes and not merging_node(run):
        return "was merged by the coordinator, and not by a node. Its log says why"
    values = 2 * run.params["features"] * run.params["hidden"]
    sent = last.pulled_bytes / values / spec.nodes
    # An overlapped run's last round also sends every fragment once more.
    if spec.overlap == "off" and abs(sent / BYTES_PER_VALUE[spec.compress] - 1) > BYTES_TOLERANCE:
        return f"sent {sent:.2f} bytes for each weight, which is not what compress {spec.compress} takes"
    if spec.overlap == "on" and last.pulled_bytes <= run.rounds.earliest("number").pulled_bytes:
        return "did not merge in fragments"
    return None


def _measurement(case: Case, run: JobRun) -> str | None:
    if case.name.endswith("/speed"):
        figures = measure(run)
        return f"{figures.step_seconds * 1000:.3g} ms a step, with {figures.parameters:,} weights."
    if case.name == "link":
        rates = []
        for kind in (Kind.PUSH, Kind.PULL):
            spans = run.events.filter(kind=kind, round__gt=0).values_list("bytes", "duration")
            rates.append(8e-6 * sum(size or 0 for size, _ in spans) / sum(time or 0 for _, time in spans))
        return "{:,.0f} Mbit/s to the worker and {:,.0f} back, with encoding.".format(*rates)
    return None


def _is_rehearsal(experiment: Experiment) -> bool:
    listed = [get_provider().read_instance(rental.listed) for rental in experiment.rentals.all()]
    return any(instance and not instance.has_gpu for instance in listed)


def _renting_checks(experiment: Experiment) -> Iterator[Check]:
    created = list(experiment.rentals.exclude(instance_id=None))
    reached = [rental for rental in created if rental.checked_in_at]
    on_gpus = Worker.objects.filter(run__experiment=experiment).exclude(pid=None).exclude(gpus=[])
    given_up = "".join(f" {rental} was given up: {rental.reason}." for rental in created if rental.blamed)

    def check(name: str, skip: str, holds: object, passed: str, failed: str) -> Check:
        name = f"{RENTING_BACKEND}/{name}"
        if skip:
            return Check(name, "skipped", skip)
        return Check(name, "passed", passed) if holds else Check(name, "failed", failed)

    def problems(rentals: list[Rental]) -> str:
        return " ".join(f"{rental} (instance {rental.instance_id}). {rental.problem}" for rental in rentals)

    machines = "; ".join(f"{rental.description} at ${rental.hourly:.3f}/h" for rental in created)
    yield check("create", "", created, f"Rented {machines}.{given_up}", "No machine was rented.")
    no_machine = "" if created else "No machine was rented."
    no_login = "" if reached else "No login worked."
    yield check("login", no_machine, reached, "It took our SSH key.", f"No login worked.{given_up}")
    no_gpu = "" if any(run.spec.gpus for run in experiment.runs.all()) else "No check asked for a GPU."
    yield check(
        "gpu-check",
        no_login or no_gpu or REHEARSAL * _is_rehearsal(experiment),
        on_gpus.exists(),
        "A matrix product on its GPU came out right.",
        f"No GPU passed.{given_up}",
    )
    yield check(
        "watchdog",
        no_login,
        all(rental.watched for rental in reached if not rental.blamed)
        and any(rental.watched for rental in reached),
        "It runs, and holds the instance's own key.",
        "It does not run, or lacks the instance's key. With no coordinator the machine would go on billing.",
    )
    # One that was lost may have gone before anyone could destroy it.
    kept = [
        rental
        for rental in created
        if not rental.destroyed_at and not (rental.blamed and rental.phase == Phase.GONE)
    ]
    was_asked = kept or any(rental.destroyed_at for rental in created)
    yield check(
        "destroy",
        no_machine or ("" if was_asked else "No machine was left to destroy."),
        not kept,
        "The service accepted it.",
        f"Not destroyed: {problems(kept)}",
    )
    left = list(experiment.rentals.exclude(phase=Phase.GONE))
    cost = sum(rental.cost_usd for rental in created)
    yield check(
        "listing",
        "" if left else no_machine,
        not left,
        f"A complete listing has none of its machines. They cost about ${cost:.3f}.",
        f"May still be billing: {problems(left)}",
    )


def surroundings(backend: str, experiment: Experiment | None) -> list[str]:
    """What a reader of a bug needs to know of the machines. It names no host or user."""
    workers = Worker.objects.filter(run__experiment=experiment).exclude(environment={})
    lines = [
        f"Roundhouse {__version__}, backend {backend}",
        f"Coordinator: Python {platform.python_version()} on {platform.system()} {platform.machine()}",
        *(
            "Worker: {device} ({device_name}), Python {python}, torch {torch}".format_map(environment)
            + (f", CUDA {environment['cuda']}" if environment.get("cuda") else "")
            for environment in workers.values_list("environment", flat=True)
        ),
    ]
    return list(dict.fromkeys(map(one_line, lines)))
