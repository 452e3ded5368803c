"""The page of one run, and the text that it asks for as it goes."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render

from dashboard.feed import read_batch
from dashboard.output import last_lines
from dashboard.views.common import explains_refusals, whole_number
from dashboard.views.control import controls
from dashboard.views.downloads import output_files
from scheduler_app import actions
from scheduler_app.engine.events import Kind
from scheduler_app.models import LIVE, Board, Experiment, JobRun, State
from scheduler_app.reports.breakdown import breakdown
from scheduler_app.reports.figures.curves import curve_names
from scheduler_app.reports.figures.resources import RESOURCES
from scheduler_app.reports.tables import gpus_table, monitor_table, processes_table, workers_table
from scheduler_app.reports.tiles import tiles
from scheduler_app.spec.settings import Settings

FIRST_EVENTS = 1000
OUTPUT_LINES = 1000
LOST_WORKERS, LAST_WORDS = 20, 12
LISTED_FILES = 100


@dataclass
class Attempt:
    started_at: datetime
    state: str
    message: str
    ended_at: datetime | None = None


@explains_refusals
def run_page(request: HttpRequest, label: str) -> HttpResponse:
    actions.release_abandoned()
    if "." not in label and Experiment.find(label).is_set:
        return redirect("experiment", label)
    run = JobRun.find(label)
    itself = JobRun.objects.filter(pk=run.pk)
    workers = list(run.workers.all())
    lost = sorted((each for each in workers if each.state == State.FAILED), key=lambda each: -each.pk)
    has_gpus = any(worker.gpus for worker in workers)
    cores = {each.node_name: each.usage.get("per_core") for each in workers if each.state in LIVE}
    summaries = {summary.name: summary for summary in run.summaries.all()}
    context = {
        "run": run,
        "experiment": run.experiment,
        "controls": controls(request, run.experiment, itself, "run", run.label),
        "board_url": Board.url_of(run.experiment),
        "is_live": run.state in LIVE,
        "tiles": tiles(run),
        "curves": [summaries[name] for name in curve_names([run]) if name in summaries],
        "breakdown": breakdown(run),
        "events_after": max(0, run.last_seq - FIRST_EVENTS),
        "output_version": run.output.values_list("pk", flat=True).last(),
        "ranks": sorted({*range(run.settings["nodes"]), *(worker.rank for worker in workers)}),
        "workers": workers_table(run),
        "processes": processes_table(run),
        "monitor": monitor_table(itself),
        "gpus": gpus_table(itself),
        "cores": [(node, loads) for node, loads in cores.items() if loads],
        "resources": {key: each.title for key, each in RESOURCES.items() if has_gpus or "gpu" not in key},
        "samples_version": run.samples.values_list("pk", flat=True).last(),
        "attempts": _attempts(run),
        "lost_count": len(lost),
        "lost": [(each, last_lines(each.output.all(), LAST_WORDS)) for each in lost[:LOST_WORKERS]],
        "files": [(name, path.stat().st_size) for name, path in islice(output_files(run), LISTED_FILES)],
        "settings": _settings(run),
    }
    return render(request, "run/page.html", context)


@explains_refusals
def events(request: HttpRequest, label: str) -> HttpResponse:
    """The events just before `before`, as the live feed would send them."""
    run = JobRun.find(label)
    until = (whole_number(request, "before") or run.last_seq + 1) - 1
    batch = read_batch(run.pk, max(0, until - FIRST_EVENTS), until, full_at=math.inf)
    return HttpResponse(batch.text if batch else '{"events":[]}', content_type="application/json")


@explains_refusals
def output(request: HttpRequest, label: str) -> HttpResponse:
    pieces = JobRun.find(label).output.all()
    if (rank := whole_number(request, "rank")) is not None:
        pieces = pieces.filter(worker__rank=rank)
    lines = last_lines(pieces, OUTPUT_LINES + 1, request.GET.get("q", ""))
    return JsonResponse({"lines": lines[-OUTPUT_LINES:], "more": len(lines) > OUTPUT_LINES})


def _attempts(run: JobRun) -> list[Attempt]:
    if run.attempt <= 1 and run.state != State.PENDING:
        return []  # the head of the page says it all
    attempts: list[Attempt] = []
    for time, data in run.events.filter(kind=Kind.STATE).values_list("time", "data"):
        when, state = datetime.fromtimestamp(time, UTC), data["state"]
        if state in LIVE and (not attempts or attempts[-1].ended_at):
            attempts.append(Attempt(when, state, ""))
        if attempts and not attempts[-1].ended_at:
            attempts[-1].state, attempts[-1].message = state, data.get("message") or ""
            attempts[-1].ended_at = None if state in LIVE else when
    return attempts


def _settings(run: JobRun) -> dict[str, list[tuple[str, Any]]]:
    groups: dict[str, dict[str, Any]] = {"Parameters": run.params}
    hidden = ["Job"] if run.settings["backend"] == "vast" else ["Job", "Renting"]
    for name in Settings.model_fields:
        if Settings.group_of(name) not in hidden and run.settings.get(name) is not None:
            groups.setdefault(Settings.group_of(name), {})[name.replace("_", "-")] = run.settings[name]
    job = run.experiment.job
    code = {"job": job.entry, "hash": job.digest[:12], "commit": job.commit[:12], "branch": job.branch}
    for title, values in {"Code": code, "Environment": run.environment}.items():
        groups[title] = {name.replace("_", " "): value for name, value in values.items() if value}
    return {title: list(values.items()) for title, values in groups.items() if values}
