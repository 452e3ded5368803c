"""Against the real TensorBoard."""

import math
import signal

import httpx
import psutil
import pytest
from django.conf import settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dashboard import boards
from scheduler_app.engine.events import Kind
from scheduler_app.models import Board, Event
from scheduler_app.reports.exports import tensorboard_file
from scheduler_app.reports.figures import step_store
from tests.dashboard.people import person, queue, with_session, with_token
from tests.support import PATIENCE, is_alive, run_command, run_python, until


@pytest.fixture
def run(transactional_db, write_job):
    run = queue(write_job(), sweep={"lr": [0.1, 0.2]}, local_steps=10).runs.first()
    record(run, {0: 3.0, 1: 2.0, 2: 1.0})
    yield run
    helpers = Board.serving()
    Board.objects.all().delete()
    until(lambda: not any(is_alive(board.pid) for board in helpers))


def record(run, losses):
    for number, loss in losses.items():
        run.metrics.create(name="train/loss", round=number, samples=0, time=1e9 + number, value=loss)
    run.rounds_done = max(losses) + 1
    run.append_event(Kind.ROUND_END)


def curve(url, run):
    query = {"run": f"{run} lr=0.1", "tag": "train/loss"}
    reply = httpx.get(f"{url}data/plugin/scalars/scalars", params=query, timeout=PATIENCE, trust_env=False)
    return reply.is_success and {step: value for _, step, value in reply.json()}


def stored_curve(folder, name="train/loss"):
    return [(scalar.step, scalar.value) for scalar in EventAccumulator(str(folder)).Reload().Scalars(name)]


def test_a_helper_follows_a_run_through_a_rewind_until_it_is_stopped(run):
    client, page = with_session(person("staff", "staff")), f"/experiments/{run.experiment}/"
    assert "OFFLINE" in client.get(page).text
    for _ in range(2):
        assert client.post(f"{page}tensorboard/start/").url == page
    board = Board.objects.get()
    assert "SERVING" in client.get(page).text and f'href="{board.url}"' in client.get(page).text
    assert board.url in run_command("status", run.experiment).stdout

    until(lambda: curve(board.url, run) == {10: 3, 20: 2, 30: 1})
    listening = [
        connection.laddr
        for connection in psutil.Process(board.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert [address.ip for address in listening] == ["127.0.0.1"]
    assert not curve(f"http://127.0.0.1:{listening[0].port}/", run)

    run.metrics.filter(round__gte=1).delete()
    run.last_seq += 1
    Event.objects.create(run=run, seq=run.last_seq, kind=Kind.REWIND, round=1, time=0)
    record(run, {1: 2.5})
    until(lambda: curve(board.url, run) == {10: 3, 20: 2.5})

    client.post(f"{page}tensorboard/stop/")
    assert "OFFLINE" in client.get(page).text
    until(lambda: not is_alive(board.pid))
    assert not list(settings.ROUNDHOUSE_HOME.glob("tensorboard-*"))


def test_a_helper_ends_with_a_server_that_is_killed(run):
    server = f"""
import django, os, signal
django.setup()
from dashboard import boards
boards.start(boards.Experiment.find("{run.experiment}"))
print(boards.Board.objects.get().pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = run_python("-c", server)
    assert done.returncode == -signal.SIGKILL, done.stderr
    until(lambda: not is_alive(int(done.stdout)))
    assert not Board.objects.exists()


def test_a_helper_that_died_shows_as_offline(run):
    Board.for_this_process(run.experiment, "http://127.0.0.1:1/")
    Board.objects.update(process_start="another process")
    assert Board.url_of(run.experiment) is None


@pytest.mark.parametrize(
    ("module", "name", "value", "words"),
    [
        (tensorboard_file, "find_spec", lambda name: None, "pip install tensorboard"),
        (boards, "MOST_BOARDS", 0, "Stop one of those first"),
        (boards, "START_SECONDS", 0, "TensorBoard did not start"),
    ],
)
def test_a_helper_that_cannot_start_says_why(run, monkeypatch, module, name, value, words):
    monkeypatch.setattr(module, name, value)
    client = with_session(person("staff", "staff"))
    assert words in client.post(f"/experiments/{run.experiment}/tensorboard/start/", follow=True).text
    assert not Board.serving()


def test_tensorboard_file_come_from_the_api_and_the_command(run, tmp_path):
    record(run, {3: None})
    step_store.append(run, [(rank, {"grad_norm": [(1, rank), (2, 5)]}) for rank in (0, 1)])
    reply = with_token(person("viewer", "viewer")).get(f"/api/runs/{run}/tensorboard")
    (tmp_path / "download").mkdir()
    (tmp_path / "download" / reply.filename).write_bytes(reply.getvalue())
    for _ in range(2):
        assert run_command("tensorboard", run, "--output", tmp_path / "logs").returncode == 0
    for folder in (tmp_path / "download", tmp_path / "logs" / f"{run} lr=0.1"):
        *finite, last = stored_curve(folder)
        assert finite == [(10, 3), (20, 2), (30, 1)]
        assert last[0] == 40 and math.isnan(last[1])
        assert stored_curve(folder, "grad_norm") == [(1, 0.5), (2, 5)]
