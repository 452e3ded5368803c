import io
import json
import zipfile

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from scheduler_app import actions
from scheduler_app.models import Experiment, Job
from scheduler_app.reports.exports.json_document import experiment_document
from scheduler_app.spec import archive
from tests.conftest import TINY_JOB
from tests.dashboard.people import person, queue, with_session, with_token

JOB = TINY_JOB.encode()


def submit(client, settings="{}", job=JOB, name="tiny.py", **parts):
    text = json.dumps(settings) if isinstance(settings, dict) else settings
    return client.post("/api/experiments", {"job": SimpleUploadedFile(name, job), "settings": text} | parts)


def test_a_submission_is_queued_and_answered_with_its_document(api):
    reply = submit(api, {"local-steps": 3, "sweep": {"hidden": [4, 16]}, "project": "digits"})
    experiment = Experiment.objects.get()
    assert reply.status_code == 201
    assert reply.json() == api.get(reply["Location"]).json() == experiment_document(experiment)
    assert [(run["state"], run["params"]) for run in reply.json()["runs"]] == [
        ("PENDING", {"hidden": 4}),
        ("PENDING", {"hidden": 16}),
    ]
    assert (experiment.owner.username, experiment.name, experiment.spec.local_steps) == ("staff", "tiny", 3)


def test_a_job_may_be_a_zip_and_its_settings_a_file(api):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("job.py", TINY_JOB)
    settings = SimpleUploadedFile("settings.json", b'{"rounds": 7}')
    assert submit(api, settings, packed.getvalue(), "mine.ZIP").json()["settings"]["rounds"] == 7


def test_an_uploaded_example_finds_its_data(api):
    example = actions.examples()["mnist"]
    reply = submit(api, job=example.read_bytes(), name="mnist.py")
    assert reply.json()["job"]["digest"] == actions.snapshot(example).digest


@pytest.mark.parametrize("name", ["../../up.py", "<b>$(x)\x1b.py", "é" * 250 + ".py"])
def test_a_file_name_is_only_a_name(api, name):
    assert submit(api, name=name).json()["name"].replace("_", "").isalpha()


@pytest.mark.parametrize(
    ("arguments", "status", "field", "words"),
    [
        ({"settings": {"nodes": 0}}, 400, "nodes", "nodes cannot be 0"),
        ({"settings": {"round": 3}}, 400, "round", "Did you mean rounds?"),
        ({"settings": {"params": {"hiden": 3}}}, 400, "params", "Did you mean hidden?"),
        ({"settings": {"init_from": "/etc/hostname"}}, 400, "init_from", "takes the id of a run"),
        ({"settings": {"env": ["PATH"]}}, 400, "env", "may not pass PATH"),
        ({"settings": {"backend": ["local"]}}, 400, "backend", "backend cannot be"),
        ({"settings": '{"name": "\\ud800"}'}, 400, "name", "name cannot be"),
        ({"settings": '{"lr": 1e999}'}, 400, "lr", "finite"),
        ({"settings": '{"lr": NaN}'}, 400, "settings", "NaN is not a number"),
        ({"settings": "{rounds: 3}"}, 400, "settings", "not JSON"),
        ({"settings": "[]"}, 400, "settings", "must be a JSON object"),
        ({"settings": '{"params":' + "[" * 32 + "]" * 32 + "}"}, 400, "settings", "32 levels"),
        ({"settings": "[" * 100_000}, 400, "settings", "32 levels"),
        ({"settings": " " * (2**20 + 1)}, 413, "settings", "1 MiB"),
        ({"settings": " " * 2**22}, 413, "settings", "1 MiB"),
        ({"rounds": 3}, 400, "rounds", "Put it inside settings"),
        ({"job": b"def make_model(:"}, 400, "job", "tiny.py, line 1"),
        ({"job": b""}, 400, "job", "has no make_model"),
        ({"name": "notes.txt"}, 400, "job", "is not a job"),
        ({"name": "job.zip"}, 400, "job", "cannot be unpacked"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named_and_nothing_is_queued(api, arguments, status, field, words):
    reply = submit(api, **arguments)
    assert (reply.status_code, reply.json()["field"]) == (status, field)
    assert words in reply.json()["detail"]
    assert not Experiment.objects.exists()


def test_a_body_without_a_file_is_shown_how(api):
    reply = api.post("/api/experiments", {"job": "mnist"}, content_type="application/json")
    assert reply.status_code == 400
    assert "curl -F job=@" in reply.json()["detail"]


def test_a_job_over_the_limit_is_refused(api, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 100)
    assert "over the limit" in submit(api).json()["detail"]


def test_submitting_needs_the_role_and_the_backends_permission(db, client):
    assert submit(client).status_code == 401
    assert submit(with_token(person("viewer", "viewer"))).status_code == 403
    assert not Job.objects.exists()
    refused = submit(with_token(person("member", "member")))
    assert refused.status_code == 403 and "on the server itself" in refused.json()["detail"]
    assert submit(with_token(person("trusted", "member", run_local=True))).status_code == 201


def test_a_session_needs_its_csrf_token(db):
    client = with_session(person("staff", "staff"), enforce_csrf_checks=True)
    refused = submit(client)
    assert refused.status_code == 403 and "X-CSRFToken" in refused.json()["detail"]
    client.get("/api/docs")
    client.defaults["HTTP_X_CSRFTOKEN"] = client.cookies["csrftoken"].value
    assert submit(client).status_code == 201


def test_stop_resume_and_delete(api, write_job):
    experiment = queue(write_job(), sweep={"lr": [0.1, 0.2]})
    url = f"/api/experiments/{experiment}"

    def states(reply):
        return [run["state"] for run in reply.json()["runs"]]

    assert states(api.post(f"{url}.2/stop")) == ["PENDING", "KILLED"]
    assert states(api.post(f"{url}/stop")) == ["KILLED", "KILLED"]
    assert "cannot change seed" in api.post(f"{url}/resume", {"seed": 1}, "application/json").json()["detail"]
    assert states(api.post(f"{url}.1/resume", {"rounds": 40}, "application/json")) == ["PENDING", "KILLED"]
    assert states(api.post(f"{url}/resume")) == ["PENDING", "PENDING"]
    assert [run.spec.rounds for run in experiment.runs.all()] == [40, 10]
    assert api.post(f"{url}/resume").status_code == 400

    assert api.delete(f"{url}.1").status_code == 400
    assert api.delete(url).status_code == 204
    assert api.get(url).status_code == 404


def test_a_resume_needs_the_backends_permission_too(db, write_job):
    owner = person("owner", "member")
    experiment, client = queue(write_job(), owner), with_token(owner)
    assert client.post(f"/api/experiments/{experiment}/stop").status_code == 200
    assert client.post(f"/api/experiments/{experiment}/resume").status_code == 403


def test_the_list_is_filtered_and_paged_in_a_constant_number_of_queries(
    api, write_job, django_assert_max_num_queries
):
    made = [str(queue(write_job(), project=["even", "odd"][number % 2])) for number in range(15)]

    def ids(**query):
        return [experiment["id"] for experiment in api.get("/api/experiments", query).json()["experiments"]]

    assert [ids(per_page=10, page=page) for page in (1, 2, 3)] == [made[:4:-1], made[4::-1], []]
    assert ids(project="odd") == made[1::2][::-1]
    assert ids(state="finished") == []
    with django_assert_max_num_queries(6):
        ids()


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("/api/experiments?page=0", 400, "page: it must be greater"),
        ("/api/experiments?state=asleep", 400, "state cannot be"),
        ("/api/experiments?sort=colour", 400, "Cannot sort by colour"),
        ("/api/experiments/99999", 404, "no experiment or run 99999"),
        (f"/api/experiments/{'9' * 30}", 404, "no experiment or run"),
        ("/api/runs/x/events", 404, "no experiment or run x"),
        ("/api/experiments/", 404, "/api/docs lists them"),
    ],
)
def test_a_bad_address_is_explained(api, url, status, words):
    reply = api.get(url)
    assert reply.status_code == status
    assert words in reply.json()["detail"]


def test_the_openapi_document_has_every_operation_and_setting(api):
    paths = api.get("/api/openapi.json").json()["paths"]
    assert {"/api/experiments/{id}/resume", "/api/runs/{id}/model", "/api/train/v2/runs"} < paths.keys()
    assert "local_steps" in json.dumps(paths["/api/experiments"]["post"]["requestBody"])
