import gc
import os
import textwrap

import pytest
from django.core.management.color import no_style
from django.db import connection
from django.test import TransactionTestCase

from scheduler_app import actions
from tests.services import Postgres, Redis
from tests.serving import Server
from tests.support import need, start_command
from tests.warm import pythons

pytest_plugins = ["tests.full_disk", "tests.sshd", "tests.vast"]

TINY_JOB = """
import torch
from torch import nn

def make_model(hidden=8):
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 3))

def make_data():
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))

def evaluate(model, device):
    inputs, targets = make_data().tensors
    return {"accuracy": (model(inputs.to(device)).argmax(1).cpu() == targets).float().mean()}
"""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports stays for good, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure():
    pythons.warm_local_workers()
    TransactionTestCase._fixture_teardown = empty_the_tables


def empty_the_tables(_):
    """Django would also empty two tables that no test changes, and spend most of its time refilling them."""
    tables = set(connection.introspection.django_table_names()) - {"auth_permission", "django_content_type"}
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), sorted(tables)))


@pytest.fixture(autouse=True)
def start_cold_if_marked(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("cold"):
            patch.setenv(pythons.COLD, "1")
        yield


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request):
    """Keeps the database's name, under which the commands that tests start look for it."""
    if os.environ["DATABASE_URL"]:
        request.getfixturevalue("postgres")
        request.getfixturevalue("redis")


@pytest.fixture(scope="session")
def django_db_keepdb():
    """It goes with its folder. Threads that tests started are still connected to it."""
    return True


@pytest.fixture(scope="session")
def postgres():
    with Postgres(need("pg_ctl"), os.environ["DATABASE_URL"]) as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis(need("redis-server"), os.environ["REDIS_URL"]) as server:
        yield server


@pytest.fixture
def write_job(tmp_path):
    """Writes a tiny classifier job. `source` comes after it, so its functions replace the job's."""

    def write(source="", name="tiny.py"):
        path = tmp_path / name
        path.write_text(TINY_JOB + textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def train(transactional_db, write_job):
    """Really trains the tiny job, in this process with local workers, and returns its first run."""
    from scheduler_app.models import Coordinator
    from scheduler_app.runner.headless import run_to_end

    def run(source="", **settings):
        coordinator = Coordinator.for_this_process(takes_queue=False)
        given = {"rounds": 3, "local_steps": 2} | settings
        experiment = actions.submit(actions.snapshot(write_job(source)), given, coordinator=coordinator)
        run_to_end(coordinator)
        return experiment.runs.first()

    return run


@pytest.fixture
def spawn(transactional_db):
    """Starts `manage.py` commands, and ends those that outlive the test."""
    processes = []

    def start(*arguments, **options):
        processes.append(start_command(*arguments, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:  # closes its pipes and waits
            process.kill()


@pytest.fixture
def serve(spawn):
    """Starts a real `serve` on a free port, and returns once it listens. Its log goes to `capfd`."""
    return lambda *arguments: Server.of(spawn("serve", "--port", 0, *arguments, stderr=None))
