"""These need PostgreSQL and Redis, which `TEST_ON=postgresql pytest` starts."""

import os
import re

import pytest

from scheduler_app.models import Coordinator
from tests.notify.conftest import hook  # noqa: F401
from tests.support import ROOT, until

collect_ignore_glob = [] if os.environ["DATABASE_URL"] else ["test_*.py"]


def documented(first_line):
    """The block of docs/deploy.md that begins with this comment."""
    page = (ROOT / "docs/deploy.md").read_text()
    return re.search(rf"```\w+\n(# {re.escape(first_line)}\n.*?)```", page, re.DOTALL)[1]


@pytest.fixture
def start_schedulers(spawn):
    """Returns them by process id, once all have a lease. Their logs go to `capfd`."""

    def start(count, lease=20):
        env = {"ROUNDHOUSE_LEASE_SECONDS": str(lease)}
        started = {
            scheduler.pid: scheduler
            for scheduler in [spawn("scheduler", env=env, stderr=None) for _ in range(count)]
        }
        until(lambda: Coordinator.objects.filter(pid__in=started).count() == count)
        return started

    return start
