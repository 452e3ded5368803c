import itertools

import pytest

from scheduler_app.history.importing import import_logs
from tests.history.logs import third, write_batch
from tests.notify.conftest import hook, mail_server

__all__ = ["hook", "mail_server"]


@pytest.fixture
def load(transactional_db, tmp_path):
    """Imports one batch: the speed of one model, or files by name. Each has a later version by default."""
    numbers = itertools.count(1)

    def run(files, **facts):
        number = next(numbers)
        files = files if isinstance(files, dict) else {"toynet_speed_1gpus": third(files)}
        return import_logs(
            write_batch(tmp_path / f"batch{number}", files), {"framework": f"1.{number}"} | facts
        )

    return run
