"""What a run leaves behind, as files."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse

from dashboard.downloads import (
    NOTE_HEADER,
    Download,
    csv_download,
    file_download,
    model_download,
    text_download,
    written_download,
)
from dashboard.views.common import explains_refusals, whole_number
from scheduler_app.actions.exports import zip_files
from scheduler_app.models import JobRun, Metric
from scheduler_app.reports.exports.html_report import render_html
from scheduler_app.reports.exports.step_lines import steps_csv
from scheduler_app.reports.formats import plain
from scheduler_app.reports.run.files import files_in, folder_of
from scheduler_app.reports.run.samples import read_sample
from scheduler_app.reports.tables import csv_lines, summary_table, workers_table
from scheduler_app.reports.text.event_log import log_lines


@explains_refusals
def model(request: HttpRequest, label: str) -> Download:
    best = "best" in request.GET
    extras = "extras" in request.GET
    round = whole_number(request, "round")
    response = model_download(JobRun.find(label), best=best, extras=extras, round=round)
    if note := response.get(NOTE_HEADER):
        messages.warning(request, note)
    return response


@explains_refusals
def report(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    return text_download([render_html(run)], f"run-{run}.html")


@explains_refusals
def metrics(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    if request.GET.get("by") == "step":
        return text_download(steps_csv([run]), f"run-{run}-steps.csv")
    return metrics_download([run], f"run-{run}-metrics.csv")


@explains_refusals
def rounds(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    return csv_download(summary_table(run), f"run-{run}-rounds")


@explains_refusals
def workers(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    return csv_download(workers_table(run), f"run-{run}-workers")


@explains_refusals
def event_log(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    return text_download((f"{line}\n" for line in log_lines(run)), f"run-{run}-events.log")


@explains_refusals
def output_log(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    rank = whole_number(request, "rank")
    chosen = run.workers.all() if rank is None else run.workers.filter(rank=rank)

    def pieces() -> Iterator[str]:
        for worker in chosen:
            yield plain(f"──── worker {worker.label} on {worker.node_name}, attempt {worker.attempt} ────\n")
            yield from map(plain, worker.output.values_list("text", flat=True).iterator(100))
            yield "\n"

    return text_download(pieces(), f"run-{run}-output.log")


@explains_refusals
def one_file(request: HttpRequest, label: str, name: str) -> Download:
    return file_download(JobRun.find(label), name, versions="versions" in request.GET)


@explains_refusals
def sample(request: HttpRequest, label: str, name: str) -> HttpResponse:
    if not (found := read_sample(JobRun.find(label), name)):
        raise Http404("The run has no such image or text.")
    content, kind = found
    headers = {"Content-Security-Policy": "default-src 'none'; sandbox", "ETag": f'"{zlib.crc32(content):x}"'}
    return HttpResponse(content, content_type=kind, headers=headers)


@explains_refusals
def all_files(request: HttpRequest, label: str) -> Download:
    run = JobRun.find(label)
    folder = folder_of(run, versions="versions" in request.GET)
    write_zip = partial(zip_files, folder, files_in(folder))
    return written_download(write_zip, f"run-{run}-{folder.name}.zip")


def metrics_download(runs: Sequence[JobRun], name: str) -> Download:
    labels = {run.pk: run.label for run in runs}
    points = Metric.objects.filter(run__in=runs).order_by("run_id", "name", "round")
    columns = ("run", "name", "round", "samples", "time", "value")
    rows = (
        (labels[run], *middle, math.nan if value is None else value)
        for run, *middle, value in points.values_list(*columns).iterator()
    )
    return text_download(csv_lines(chain([columns], rows)), name)
