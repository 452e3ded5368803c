"""`Client()` with no server chosen."""

import psutil
import pytest

import roundhouse
from dashboard.accounts.models import Token
from roundhouse.client import ServerError
from scheduler_app.models import Coordinator, JobRun
from tests.support import is_alive, until

pytestmark = pytest.mark.django_db(transaction=True)


def test_it_trains_on_this_machine_and_its_server_ends_after_the_last_run(write_job):
    before = set(psutil.Process().children())
    with roundhouse.Client() as client:
        [server] = set(psutil.Process().children()) - before
        assert list(client.experiments()) == [] and not Coordinator.objects.exists()
        experiment = client.submit(write_job(), nodes=1, rounds=2, local_steps=1)
        assert experiment.state != "FINISHED"

    until(lambda: not is_alive(server.pid))
    run = JobRun.objects.get()
    assert (run.state, run.rounds_done) == ("FINISHED", 2)
    assert not Token.objects.exists() and not Coordinator.objects.exists()


def test_it_says_why_it_cannot_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROUNDHOUSE_HOME", str(tmp_path / "file"))
    with pytest.raises(ServerError, match=r"Cannot keep data in .*: it is a file"):
        roundhouse.Client()
