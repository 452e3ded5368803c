"""The values of the secrets that `env` names. They are never in the database.

Those that came with a submission are in a private file of the data folder, since a run needs them again at
each resume, and after each restart of the server. The file goes when its experiment is deleted.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from django.conf import settings as django_settings

from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment
from scheduler_app.spec.settings import Settings

MAX_LENGTH = 65_536


def secrets_for(settings: Settings, *, queued: bool, sent: Mapping[str, str] = {}) -> dict[str, str]:
    """Those that were not `sent` come from this process's environment."""
    for name in (name for name in settings.secret_names if name not in sent):
        if queued and name not in django_settings.ROUNDHOUSE_ALLOWED_ENV:
            raise BadInput(
                f"The server may not pass {name}. Export it where you submit from, "
                "or add it to the server's ROUNDHOUSE_ALLOWED_ENV.",
                "env",
            )
        if name not in os.environ:
            where = "the server's environment" if queued else "this shell"
            raise BadInput(f"env names {name}, which is not set. Export it in {where}.", "env")
    return {name: sent[name] if name in sent else os.environ[name] for name in settings.secret_names}


def check(settings: Settings, sent: Mapping[str, object]) -> None:
    """No refusal repeats what was sent."""
    if sent.keys() - settings.secret_names:
        raise BadInput("A secret was sent that env does not name. Add its name to env.", "secrets")
    for name, value in sent.items():
        if not isinstance(value, str) or "\0" in value or len(value) > MAX_LENGTH:
            raise BadInput(f"The secret {name} must be text of at most {MAX_LENGTH:,} characters.", "secrets")


def keep(experiment: Experiment, sent: Mapping[str, str]) -> None:
    """Also drops what a submission that failed at its last step may have left under this id."""
    (path := file_of(experiment)).unlink(missing_ok=True)
    if sent:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        with path.open("w") as file:
            json.dump(sent, file)
            file.flush()
            os.fsync(file.fileno())


def sent_with(experiment: Experiment) -> dict[str, str]:
    path = file_of(experiment)
    return json.loads(path.read_text()) if path.exists() else {}


def file_of(experiment: Experiment) -> Path:
    return Path(django_settings.ROUNDHOUSE_HOME, "secrets", f"{experiment.pk}.json")
