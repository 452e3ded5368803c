import math
from functools import partial
from typing import Any

from django.http import HttpRequest
from ninja import Query, Router

from dashboard.api import schemas
from dashboard.api.schemas import or_refusal
from dashboard.downloads import file_download, model_download, written_download
from scheduler_app.engine.events import strict_json
from scheduler_app.errors import BadInput, suggestion
from scheduler_app.models import JobRun
from scheduler_app.protocol.messages import storable
from scheduler_app.reports.exports.step_lines import line_names, lines_of
from scheduler_app.reports.exports.tensorboard_file import EventFile
from scheduler_app.reports.run.axes import Axes
from scheduler_app.reports.run.files import files_in, folder_of

router = Router()

AFTER = Query(0, ge=0, lt=2**63, description="The `cursor` of the reply before")
LIMIT = Query(1000, ge=1, le=10_000)
VERSIONS = Query(False, description="Those from before restarts, and unfinished ones, instead")
A_FILE: dict[str, Any] = {"responses": {200: {"content": {"application/octet-stream": {}}}}}


@router.get("/{id}/events", response=or_refusal(schemas.Events))
def events(request: HttpRequest, id: str, after: int = AFTER, limit: int = LIMIT) -> Any:
    """What happened, in order. `seq` counts from 1 with no gaps, and is also the cursor."""
    run = JobRun.find(id)
    found = list(run.events.filter(seq__gt=after).values(*schemas.Event.model_fields)[: limit + 1])
    page = found[:limit]
    cursor = page[-1]["seq"] if page else after
    return {"events": page, "state": run.state, "cursor": cursor, "more": len(found) > limit}


@router.get("/{id}/metrics", response=or_refusal(schemas.Metrics))
def metrics(
    request: HttpRequest,
    id: str,
    name: str = Query("", description="Such as `train/loss`. Give one to follow a live run"),
    after: str = Query("", pattern=r"^([0-9]{1,18}:[\s\S]*)?$", description=AFTER.description),
    limit: int = Query(10_000, ge=1, le=100_000),
) -> Any:
    """Every point, by name and then by round."""
    run = JobRun.find(id)
    points = run.metrics.order_by("name", "round").values(*schemas.Point.model_fields)
    if name:
        _check_metric(run, name)
        points = points.filter(name=storable(name))
    last_round, _, last_name = storable(after).partition(":")
    # Two seeks in the index: one query with OR would scan all the points before the cursor.
    found = list(points.filter(name=last_name, round__gt=int(last_round))[: limit + 1]) if after else []
    found += points.filter(name__gt=last_name)[: limit + 1 - len(found)]
    page = [point | {"value": _figure(point["value"])} for point in found[:limit]]
    cursor = f"{page[-1]['round']}:{page[-1]['name']}" if page else after
    return {"metrics": page, "state": run.state, "cursor": cursor, "more": len(found) > limit}


@router.get("/{id}/output", response=or_refusal(schemas.Output))
def output(request: HttpRequest, id: str, after: int = AFTER, limit: int = Query(100, ge=1, le=1000)) -> Any:
    """What the workers printed, in pieces that need not end with a line."""
    run = JobRun.find(id)
    later = run.output.filter(pk__gt=after)
    found = list(later.values_list("pk", "worker__rank", "time", "text", named=True)[: limit + 1])
    rows = found[:limit]
    page = [{"rank": row.worker__rank, "time": row.time, "text": row.text} for row in rows]
    cursor = rows[-1].pk if rows else after
    return {"output": page, "state": run.state, "cursor": cursor, "more": len(found) > limit}


@router.get("/{id}/model", response=or_refusal(None), openapi_extra=A_FILE)
def model(
    request: HttpRequest, id: str, best: bool = False, extras: bool = False, round: int | None = None
) -> Any:
    """The latest or the best weights, or those of a kept round, as a safetensors file."""
    return model_download(JobRun.find(id), best=best, extras=extras, round=round)


@router.get("/{id}/curves", response=or_refusal(schemas.Curves))
def curves(request: HttpRequest, id: str, name: str = Query("", description="Such as `train/loss`")) -> Any:
    """The names of the curves by step, and the named one's lines: each worker's, and last the run's."""
    run = JobRun.find(id)
    names = line_names(run)
    lines = lines_of(Axes(run), storable(name))
    if name and not lines:
        raise BadInput(f"Run {run} has no curve {name:.200}.{suggestion(name, names)}", "name")
    return {"names": names, "lines": [strict_json(vars(line)) for line in lines]}


@router.get("/{id}/checkpoints", response=or_refusal(schemas.Checkpoints))
def checkpoints(request: HttpRequest, id: str) -> Any:
    """The rounds that can be exported, or gone back to."""
    return {"rounds": JobRun.find(id).kept_rounds}


@router.get("/{id}/files", response=or_refusal(schemas.Files))
def files(request: HttpRequest, id: str, versions: bool = VERSIONS) -> Any:
    """What the job wrote to its output_dir."""
    found = files_in(folder_of(JobRun.find(id), versions=versions))
    return {"files": [vars(entry) | {"name": name, "bytes": entry.size} for name, entry in found.items()]}


@router.get("/{id}/files/{path:name}", response=or_refusal(None), openapi_extra=A_FILE)
def one_file(request: HttpRequest, id: str, name: str, versions: bool = VERSIONS) -> Any:
    return file_download(JobRun.find(id), name, versions=versions)


@router.get("/{id}/tensorboard", response=or_refusal(None), openapi_extra=A_FILE)
def tensorboard(request: HttpRequest, id: str) -> Any:
    """The metrics as a TensorBoard event file. The server needs the `tensorboard` extra."""
    run = JobRun.find(id)
    event_file = EventFile(run)
    return written_download(partial(event_file.append_news, run), event_file.name)


def _check_metric(run: JobRun, name: str) -> None:
    if not name.startswith(("train/", "eval/")):
        hint = suggestion(name, run.summaries.values_list("name", flat=True))
        raise BadInput(f"A metric's name begins with train/ or eval/.{hint}", "name")


def _figure(stored: float | None) -> Any:
    return strict_json(math.nan if stored is None else stored)
