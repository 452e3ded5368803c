"""The page of one run, and the text that it asks for as it goes."""

import json
import math
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Max
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from dashboard.output import last_lines
from dashboard.views.common import explains_refusals, whole_number
from dashboard.views.control import controls
from scheduler_app.models import LIVE, Board, Experiment, JobRun, Reason, State, Worker
from scheduler_app.reports.exports.event_batches import read_batch
from scheduler_app.reports.figures.resources import RESOURCES
from scheduler_app.reports.figures.step_curves import shown_curves
from scheduler_app.reports.run.breakdown import breakdown
from scheduler_app.reports.run.clock import attempts_of
from scheduler_app.reports.run.files import folder_of, listing
from scheduler_app.reports.run.losses import losses_of
from scheduler_app.reports.run.results import best_model_text, model_caveat, model_round, result_text
from scheduler_app.reports.run.safekeeping import safekeeping_facts
from scheduler_app.reports.run.samples import sample_series
from scheduler_app.reports.run.settings import settings_of
from scheduler_app.reports.run.tiles import tiles
from scheduler_app.reports.tables import gpus_table, monitor_table, processes_table, workers_table
from scheduler_app.units import counted

FIRST_EVENTS = 1000
OUTPUT_LINES = 1000
FAILED_WORKERS, LAST_WORDS = 20, 12
FAULTS_OF_THE_JOB = ("job_error", "wrong_model", "too_large", "not_finite")  # a worker's reasons
LISTED_FILES = 100
SHOWN_SERIES = 24
CURVES_A_PAGE = 300
LISTED_CHECKPOINTS = 200


@explains_refusals
def run_page(request: HttpRequest, label: str) -> HttpResponse:
    if "." not in label and Experiment.find(label).is_set:
        return redirect(reverse("experiment", args=[label], query=request.GET))
    run = JobRun.find(label)
    itself = JobRun.objects.filter(pk=run.pk)
    workers = list(run.workers.all())
    failed = [worker for worker in workers if worker.state == State.FAILED]
    failed.sort(key=lambda worker: worker.pk, reverse=True)
    has_gpus = any(worker.gpus for worker in workers)
    cores = {worker.node_name: worker.usage.get("per_core") for worker in workers if worker.state in LIVE}
    steps_version = run.curve_pieces.aggregate(newest=Max("pk"))["newest"]
    samples = sample_series(run)
    by_round = request.GET.get("by") == "round"
    curves = Paginator(shown_curves(run, by_step=not by_round), CURVES_A_PAGE)
    context = {
        "run": run,
        "experiment": run.experiment,
        "controls": controls(request, run.experiment, itself, "run", run.label),
        "board_url": Board.url_of(run.experiment),
        "is_live": run.state in LIVE,
        "result": result_text(run, most=400),
        "safekeeping": safekeeping_facts(run),
        "model_round": model_round(run),
        "model_caveat": model_caveat(run) if run.ended else "",
        "best_model": best_model_text(run) if run.settings["best"] else "",
        "tiles": tiles(run),
        "curves": curves.get_page(request.GET.get("curves")),
        "curves_by": ("round" if by_round else "step") if steps_version else None,
        "x": "step" if steps_version and not by_round else "round",
        "steps_version": steps_version,
        "samples": [(series, json.dumps(series.files)) for series in samples[:SHOWN_SERIES]],
        "samples_left_out": len(samples[SHOWN_SERIES:]),
        "checkpoints": _checkpoints(run) if run.settings["keep_every"] else [],
        "breakdown": breakdown(run),
        "events_after": max(0, run.last_seq - FIRST_EVENTS),
        "output_version": run.output.values_list("pk", flat=True).last(),
        "ranks": sorted({*range(run.settings["nodes"]), *(worker.rank for worker in workers)}),
        "workers": workers_table(run),
        "processes": processes_table(run),
        "monitor": monitor_table(itself),
        "gpus": gpus_table(itself),
        "cores": [(node, loads) for node, loads in cores.items() if loads],
        "resources": {
            key: resource.title for key, resource in RESOURCES.items() if has_gpus or "gpu" not in key
        },
        "samples_version": run.samples.values_list("pk", flat=True).last(),
        # Of a first attempt, the head of the page says it all.
        "attempts": attempts_of(run) if run.attempt > 1 or run.state == State.PENDING else [],
        "failure_notice": _failure_notice(run, failed),
        "losses": losses_of(run),
        "failed_count": len(failed),
        "failed": [
            (worker, last_lines(worker.output.all(), LAST_WORDS)) for worker in failed[:FAILED_WORKERS]
        ],
        "files": listing(run.files_folder, LISTED_FILES),
        "versions": listing(folder_of(run, versions=True), LISTED_FILES),
        "settings": settings_of(run),
    }
    return render(request, "run/page.html", context)


def _checkpoints(run: JobRun) -> list[dict[str, Any]]:
    steps = {pointer["rounds"] - 1: pointer["steps"] for pointer in run.checkpoints}
    rounds = run.kept_rounds[::-1][:LISTED_CHECKPOINTS]
    losses = dict(run.rounds.filter(number__in=rounds).values_list("number", "loss"))
    return [{"round": round, "step": steps[round], "loss": losses.get(round)} for round in rounds]


def _failure_notice(run: JobRun, failed: list[Worker]) -> str:
    """A worker that the job's own fault ended was not lost, and a run that it ended says so already."""
    faults = [worker for worker in failed if worker.reason in FAULTS_OF_THE_JOB]
    sentences = []
    if lost := len(failed) - len(faults):
        sentences.append(f"{counted(lost, 'worker')} {'was' if lost == 1 else 'were'} lost.")
    is_told = run.reason == Reason.DIVERGED or any(worker.message == run.message for worker in faults)
    if faults and not is_told:
        sentences.append(f"The job failed on {counted(len(faults), 'worker')}.")
    return " ".join(sentences)


@explains_refusals
def events(request: HttpRequest, label: str) -> HttpResponse:
    """The events just before `before`, as the websocket would send them."""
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
