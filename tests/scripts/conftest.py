import threading
from contextlib import contextmanager

import pytest
from django.db import connection

from scheduler_app import actions
from scheduler_app.models import Coordinator
from scheduler_app.runner.headless import run_to_end
from tests.training import source, tools


class Scripts:
    """Really runs a script, which has the tools of tests.training, with local workers."""

    def __init__(self, scratch):
        self.scratch, self.path = scratch, scratch / "code" / "train.py"
        self.path.parent.mkdir()

    def __call__(self, *parts, **settings):
        with self.started(*parts, **settings) as run:
            pass
        return run

    @contextmanager
    def started(self, *parts, args=(), **settings):
        """Leaving waits for the run's end, or on an error stops it."""
        self.path.write_text(source(tools(self.scratch), *parts))
        coordinator = Coordinator.for_this_process(takes_queue=False)
        given = {"args": list(args), "cpus": 0.1} | settings
        run = actions.submit(actions.snapshot(self.path, args), given, coordinator=coordinator).runs.first()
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
        print(run.message)  # for a test that fails


@pytest.fixture
def script(transactional_db, tmp_path):
    return Scripts(tmp_path)
