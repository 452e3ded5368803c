"""Sends a job to a server with all that it needs from this machine, for `train`, `run` and Client."""

import json
import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from roundhouse.client.connection import Connection
from roundhouse.client.errors import BadInput, Unreachable
from roundhouse.client.snapshots import Upload
from roundhouse.client.uploads import uploaded
from scheduler_app.spec.bundle import Label
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.sources import opened_weights, packed, requested
from scheduler_app.spec.survey import OnTask, unseen
from scheduler_app.spec.yaml_file import RUN_ID


def submit(
    connection: Connection,
    source: Path,
    flags: Mapping[str, Any],
    *,
    values: Mapping[str, str] = os.environ,
    dry_run: bool = False,
    shown_hourly: float | None = None,
    key: str | None = None,
    on_task: OnTask = unseen,
) -> dict[str, Any]:
    """Gives the experiment's document. `values` is where the secrets that `env` names are looked up."""
    with requested(source, flags) as request, ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        target = scratch / "snapshot.zip"
        bundle = packed(
            request.path, request.args, target, request.data, include=request.include, entry=request.entry
        )
        given = request.settings(bundle.outline)
        settings = make_plan(bundle.outline, given).settings  # Most mistakes show here, before any upload.
        if settings.data:
            given = {**given, "data": uploaded(connection, settings.data, on_task)}
        parts = {
            "settings": json.dumps(given, default=str),
            "secrets": json.dumps({name: values[name] for name in settings.secret_names if name in values}),
            "dry_run": json.dumps(dry_run),
            "shown_hourly": "" if shown_hourly is None else str(shown_hourly),
        }
        upload = Upload(target, Label.of(bundle), connection.server.url)
        inputs = _inputs(settings, stack)
        # With the key, a try whose reply was lost and the try after it start one experiment.
        headers = {"Idempotency-Key": key or secrets.token_urlsafe(16)}

        def post(*, whole: bool) -> dict[str, Any]:
            label = upload.write(scratch / "job.zip", whole=whole)
            with (scratch / "job.zip").open("rb") as job:
                data = parts | {"bundle": label.model_dump_json()}
                return _post(connection, data=data, files={"job": job, **inputs}, headers=headers)

        try:
            document = post(whole=False)
        except BadInput as error:
            if error.field != "base":
                raise
            document = post(whole=True)
        upload.remember(document["job"]["digest"])
        return document


def _post(connection: Connection, **request: Any) -> dict[str, Any]:
    try:
        return connection.json("POST", "experiments", **request)
    except Unreachable as error:
        raise Unreachable(f"{error} The job may have arrived, so see `status` before you retry.") from None


def _inputs(settings: Settings, stack: ExitStack) -> dict[str, IO[bytes]]:
    """The files on this machine that the settings name, by their part of the request.

    The server never opens such a name.
    """
    if settings.init_from and not RUN_ID.fullmatch(settings.init_from):
        return {"weights": stack.enter_context(opened_weights(settings.init_from))}
    return {}
