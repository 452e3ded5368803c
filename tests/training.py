"""Helpers for tests that really train."""

import json
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
from django.db import connection
from safetensors.torch import load

from scheduler_app import actions
from scheduler_app.models import Coordinator, JobRun
from scheduler_app.runner.headless import run_to_end
from tests.conftest import TINY_JOB

# Job code that keeps a journal outside the run, and that can make something happen exactly once.
TOOLS = """
import json, os, signal, sys, time
from pathlib import Path

SCRATCH = Path({scratch!r})

def note(**entry):
    with open(SCRATCH / "journal", "a") as journal:
        journal.write(json.dumps(entry) + "\\n")

def once(name="fault"):
    try:
        (SCRATCH / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

def wait_for(name):
    while not (SCRATCH / name).exists():
        time.sleep(0.01)
"""

# Batches that depend on nothing but the rank, so that plain PyTorch can follow along.
OWN_BATCHES = """
def make_data(rank):
    generator = torch.Generator().manual_seed(100 + rank)
    while True:
        inputs = torch.randn(4 + 6 * rank, 4, generator=generator)
        yield inputs, inputs[:, :3].argmax(1)

def evaluate(model):
    return {}
"""


def tools(scratch):
    return TOOLS.format(scratch=str(scratch))


def source(*parts):
    return "\n".join(map(textwrap.dedent, parts))


def journal(scratch):
    path = scratch / "journal"
    *lines, _unfinished = (path.read_text() if path.exists() else "").split("\n")
    return [json.loads(line) for line in lines]


def functions_of(job_source=""):
    namespace = {}
    exec(TINY_JOB + textwrap.dedent(job_source), namespace)
    return namespace


def fresh_model(job, seed=0):
    torch.manual_seed(seed)
    return job["make_model"]()


def exported_bytes(run, **options):
    with tempfile.TemporaryDirectory() as folder:
        actions.export_model(run, Path(folder, "model"), **options)
        return Path(folder, "model").read_bytes()


def exported(run, **options):
    return load(exported_bytes(run, **options))


def assert_same_weights(run, model):
    torch.testing.assert_close(exported(run), dict(model.state_dict()), rtol=1e-5, atol=2e-6)


def errors(run):
    return [(event.round, event.rank, event.error) for event in run.events.exclude(error="")]


def warnings(run):
    return [event.data["text"] for event in run.events.filter(kind="note")]


def printed(run):
    return "".join(run.output.values_list("text", flat=True))


def resume(run, job=None, **changes):
    coordinator = Coordinator.for_this_process(takes_queue=False)
    actions.resume(JobRun.named(run.label), changes, job=job, coordinator=coordinator)
    run_to_end(coordinator)
    return JobRun.find(run.label)


@contextmanager
def in_background(job, **settings):
    """Yields a run that trains in another thread. Leaving waits for its end, or on an error stops it."""
    coordinator = Coordinator.for_this_process(takes_queue=False)
    run = actions.submit(actions.snapshot(job), settings, coordinator=coordinator).runs.first()
    thread = threading.Thread(target=lambda: (run_to_end(coordinator), connection.close()), daemon=True)
    thread.start()
    try:
        yield run
    except BaseException:
        actions.stop(run.experiment.runs.all())
        raise
    finally:
        thread.join()
    run.refresh_from_db()
