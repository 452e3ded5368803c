import json
import math

import pytest
import safetensors.torch
import torch

from scheduler_app import actions
from scheduler_app.models import JobRun, Node
from tests.dashboard.people import queue


@pytest.fixture
def run(db, write_job):
    return queue(write_job()).runs.get()


def read_all(api, url, key, **query):
    found, more = [], True
    while more:
        reply = json.loads(api.get(url, query).content, parse_constant=pytest.fail)
        found += reply[key]
        query["after"], more = reply["cursor"], reply["more"]
    return found, query["after"]


def test_a_real_run_is_read_in_pages_and_its_model_downloaded(api, train, tmp_path):
    run = train("print('hello from the job')")
    url = f"/api/runs/{run}"

    events, cursor = read_all(api, f"{url}/events", "events", limit=7)
    assert [event["seq"] for event in events] == list(range(1, run.last_seq + 1))
    assert [event["round"] for event in events if event["kind"] == "round_end"] == [0, 1, 2]
    assert read_all(api, f"{url}/events", "events", after=cursor) == ([], cursor)

    points, _ = read_all(api, f"{url}/metrics", "metrics", limit=2)
    assert points == list(
        run.metrics.order_by("name", "round").values("name", "round", "samples", "time", "value")
    )
    output, _ = read_all(api, f"{url}/output", "output", limit=1)
    assert "hello from the job" in "".join(piece["text"] for piece in output if piece["rank"] == 1)
    assert len(api.get(f"/api/experiments/{run}").json()["runs"][0]["rounds"]) == 3

    reply = api.get(f"{url}/model")
    actions.export_model(run, tmp_path / "model.safetensors")
    assert reply["Content-Disposition"] == f'attachment; filename="tiny-{run}.safetensors"'
    torch.testing.assert_close(
        safetensors.torch.load(reply.getvalue()), safetensors.torch.load_file(tmp_path / "model.safetensors")
    )
    assert "no best model" in api.get(f"{url}/model?best=true").json()["detail"]


def test_figures_that_are_not_finite_stay_strict_json(api, run):
    for number, value in enumerate([1.5, None, math.inf, -math.inf]):
        run.metrics.create(name="eval/a:b", round=number, samples=0, time=0, value=value)
    run.metrics.create(name="train/loss", round=0, samples=0, time=0, value=2)
    points, cursor = read_all(api, f"/api/runs/{run}/metrics", "metrics", name="eval/a:b", limit=3)
    assert [point["value"] for point in points] == [1.5, "NaN", "Infinity", "-Infinity"]

    run.metrics.create(name="eval/a:b", round=4, samples=0, time=0, value=7)
    news, _ = read_all(api, f"/api/runs/{run}/metrics", "metrics", name="eval/a:b", after=cursor)
    assert [point["value"] for point in news] == [7]

    JobRun.objects.update(result={"a:b": "NaN"})
    assert api.get(f"/api/experiments/{run}").json()["runs"][0]["result"] == {"a:b": "NaN"}


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("events?after=-1", "after: it must be greater"),
        (f"events?after={2**70}", "after: it must be less"),
        ("events?limit=many", "limit: it must be a valid integer"),
        ("metrics?after=x", "after: "),
        ("metrics?name=loss", "begins with train/ or eval/"),
        ("model", "has no model yet"),
    ],
)
def test_a_bad_request_is_explained(api, run, path, words):
    reply = api.get(f"/api/runs/{run}/{path}")
    assert reply.status_code == 400
    assert words in reply.json()["detail"]


def test_nodes_are_listed_without_how_to_reach_them(api, run):
    Node.objects.create(name="spare", ssh="ssh -i /keys/secret root@spare", enabled=False, slots=2)
    reply = api.get("/api/nodes")
    local, spare = reply.json()["nodes"]
    assert (local["backend"], local["state"]) == ("local", "READY") and local["facts"]["cpus"] > 0
    assert (spare["name"], spare["state"], spare["slots"], spare["facts"]) == ("spare", "DISABLED", 2, None)
    assert "/keys/secret" not in reply.text
