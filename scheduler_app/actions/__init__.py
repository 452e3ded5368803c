"""The only ways in which a face (pages, API, admin, commands) changes a run."""

from scheduler_app.actions.control import delete, release_abandoned, resume, stop
from scheduler_app.actions.exports import export_model
from scheduler_app.actions.jobs import snapshot, tentative_snapshot
from scheduler_app.actions.steering import steer
from scheduler_app.actions.submission import submit
from scheduler_app.spec.sources import examples, script_examples

__all__ = [
    "delete",
    "examples",
    "export_model",
    "release_abandoned",
    "resume",
    "script_examples",
    "snapshot",
    "steer",
    "stop",
    "submit",
    "tentative_snapshot",
]
