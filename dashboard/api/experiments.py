from typing import Any

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router, Status

from dashboard.accounts import rules
from dashboard.accounts.views import signed_in_user
from dashboard.api import bodies, schemas
from dashboard.api.schemas import or_refusal
from dashboard.uploads import uploaded_job
from dashboard.views.release import release_unneeded
from scheduler_app import actions, consumers
from scheduler_app.actions.control import CHANGEABLE_ON_RESUME, check_whole
from scheduler_app.actions.renting import end_waits, read_price
from scheduler_app.actions.steering import CHANGEABLE_WHILE_LIVE
from scheduler_app.actions.submission import Sent
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, JobRun, Rental
from scheduler_app.reports.exports.json_document import experiment_document, experiment_heading
from scheduler_app.reports.tables import Listing, find_experiments
from scheduler_app.spec.project import COMMAND
from scheduler_app.spec.settings import Settings

router = Router()

SETTINGS = Settings.model_json_schema()["properties"]
EXAMPLE = """curl -F job=@job.py -F 'settings={"rounds": 20}'"""
WORDS = {
    "anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "string"}],
    "description": "A command to run among the uploaded files, with no shell",
}
ROUND = {
    "type": "integer",
    "description": "Go back to the checkpoint of this round, and drop what came after",
}
SHOWN_HOURLY = {"type": "number", "description": "USD an hour. Renting for clearly more is refused."}


def _takes(media_type: str, properties: dict[str, Any], example: Any = None) -> dict[str, Any]:
    """Documents a body that the view reads itself, so that `Settings` alone judges it."""
    schema = {"type": "object", "properties": properties} | ({"example": example} if example else {})
    return {"requestBody": {"content": {media_type: {"schema": schema}}}}


def _price(given: Any) -> float | None:
    return None if given in (None, "") else read_price(str(given))


PARTS = {
    "job": {"type": "string", "format": "binary", "description": "A .py or .sh file, or a zip"},
    "settings": {
        "type": "object",
        "properties": SETTINGS | {"command": WORDS},
        "example": {"nodes": 2, "rounds": 20},
    },
    "shown_hourly": SHOWN_HOURLY,
    "secrets": {"type": "object", "description": "The values of the secrets that `env` names", "example": {}},
    "weights": {"type": "string", "format": "binary", "description": "The file that `init_from` names"},
    "dry_run": {"type": "boolean", "default": False},
    "bundle": {"type": "string", "example": "", "description": "Only roundhouse.Client sends it"},
}


@router.post(
    "", response=or_refusal(schemas.Experiment, 201), openapi_extra=_takes("multipart/form-data", PARTS)
)
def submit(request: HttpRequest, response: HttpResponse) -> Any:
    """Queues a job. `settings` has the names of the command line's flags. `args` makes it a script.

    With `command`, that is run among the files of `job`.
    The same submission with the same `Idempotency-Key` header gives the experiment that it started before.
    """
    user = signed_in_user(request)
    rules.check_member(user)
    if "job" not in request.FILES:
        raise BadInput(f"Send the job as a file in a multipart body: {EXAMPLE}", "job")
    if stray := sorted({*request.POST, *request.FILES} - PARTS.keys()):
        raise BadInput(f"The body has a part called {stray[0]}. Put it inside settings: {EXAMPLE}", stray[0])
    given = bodies.settings_from(bodies.text_of(request, "settings"))
    shown = _price(request.POST.get("shown_hourly"))
    if (dry_run := request.POST.get("dry_run") or "false") not in ("true", "false"):
        raise BadInput("dry_run is true or false.", "dry_run")
    sent = Sent(
        key=request.headers.get("Idempotency-Key", ""),
        secrets=bodies.secrets_from(bodies.text_of(request, "secrets")),
        weights=request.FILES.get("weights"),
    )
    label = bodies.label_from(bodies.text_of(request, "bundle"))
    entry = None if given.get("command") is None else COMMAND
    is_script = entry == COMMAND or given.get("args") is not None
    include = Settings.parse({"include": given.get("include", [])}).include
    with uploaded_job(request, label, is_script=is_script, entry=entry, include=include) as job:
        rules.check_submit(user, job, given)
        experiment = actions.submit(
            job, given, user=user, dry_run=dry_run == "true", shown_hourly=shown, sent=sent
        )
    consumers.nudge()
    response["Location"] = f"{request.path}/{experiment}"
    return Status(201, experiment_document(experiment))


@router.get("", response=or_refusal(schemas.ExperimentPage))
def list_experiments(
    request: HttpRequest,
    project: str = "",
    state: str = "",
    user: str = "",
    text: str = "",
    sort: str = Query("", description="Such as `age`, or `-highest:eval/accuracy`"),
    page: int = Query(1, ge=1),
    per_page: int = Query(50, ge=1, le=1000),
) -> Any:
    """Newest first."""
    filters = {"project": project, "state": state, "user": user, "text": text}
    listing = Listing.parse(filters | {"sort": sort, "page": page, "per_page": per_page})
    found, paging = find_experiments(listing)
    # Past the end a page shows its last rows again, on which a program's loop would never stop.
    headings = [experiment_heading(experiment) for experiment in found] if page <= paging.pages else []
    return {"experiments": headings, "page": page, "pages": paging.pages, "total": paging.total}


@router.get("/{id}", response=or_refusal(schemas.Experiment))
def get_experiment(request: HttpRequest, id: str) -> Any:
    return experiment_document(Experiment.find(id))


@router.delete("/{id}", response=or_refusal(None, 204))
def delete(request: HttpRequest, id: str) -> Any:
    """Deletes an experiment that is not running, with its files."""
    experiment = Experiment.find(id)
    rules.check_change(request.user, experiment)
    check_whole(experiment, id)
    actions.delete(experiment)
    release_unneeded()
    return Status(204, None)


@router.post("/{id}/stop", response=or_refusal(schemas.Experiment))
def stop(request: HttpRequest, id: str) -> Any:
    """Stops all runs of `7`, or only `7.2`. A live run checkpoints first, and ends a little later."""
    experiment = Experiment.find(id)
    rules.check_change(request.user, experiment)
    actions.stop(JobRun.named(id))
    release_unneeded()
    return experiment_document(experiment)


@router.post("/{id}/release", response=or_refusal(schemas.Experiment))
def release(request: HttpRequest, id: str) -> Any:
    """Destroys the experiment's rented machines that wait for a next run."""
    experiment = Experiment.find(id)
    rules.check_change(request.user, experiment)
    end_waits(Rental.objects.filter(experiment=experiment))
    release_unneeded()
    return experiment_document(experiment)


@router.post(
    "/{id}/resume",
    response=or_refusal(schemas.Experiment),
    openapi_extra=_takes(
        "application/json",
        {name: SETTINGS[name] for name in CHANGEABLE_ON_RESUME}
        | {"round": ROUND, "shown_hourly": SHOWN_HOURLY},
        {"rounds": 40},
    ),
)
def resume(request: HttpRequest, id: str) -> Any:
    """Queues the runs of `7`, or only `7.2`, to go on from their checkpoints. A length is the new total."""
    experiment = Experiment.find(id)
    rules.check_resume(request.user, experiment)
    is_form = request.content_type == "multipart/form-data"
    changes = request.POST.dict() if is_form else bodies.settings_from(request.body)
    shown = _price(changes.pop("shown_hourly", None))
    actions.resume(JobRun.named(id), changes, shown_hourly=shown)
    consumers.nudge()
    return experiment_document(experiment)


@router.patch(
    "/{id}",
    response=or_refusal(schemas.Experiment),
    openapi_extra=_takes(
        "application/json",
        {name: SETTINGS[name] for name in CHANGEABLE_WHILE_LIVE} | {"shown_hourly": SHOWN_HOURLY},
        {"nodes": 4},
    ),
)
def steer(request: HttpRequest, id: str) -> Any:
    """Changes the runs of `7` that have not ended, or only `7.2`, from their next round on."""
    check_growth = rules.check_steer(request.user, Experiment.find(id))
    changes = bodies.settings_from(request.body)
    shown = _price(changes.pop("shown_hourly", None))
    actions.steer(JobRun.named(id), changes, shown_hourly=shown, check_growth=check_growth)
    return experiment_document(Experiment.find(id))
