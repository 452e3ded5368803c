import io
import zipfile

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from scheduler_app.models import Experiment, JobRun, Node
from tests.conftest import TINY_JOB
from tests.dashboard.people import person, with_session

PARAMETERS = """
import math

def make_model(hidden=8, scale=math.sqrt(2), shape=(2, 3), bias=True, tag="x ", text="a\\nb", n: int = None):
    pass
"""
HEADER = "# /// script\n# [tool.roundhouse]\n{}\n# ///\n"


def form_for(client, source):
    """Uploads a job. Returns the form's address, and what a browser would send of it untouched."""
    reply = client.post("/submit/", {"job": SimpleUploadedFile("tiny.py", source.encode())})
    return reply.url, untouched(client, reply.url)


def untouched(client, url):
    return {field.name: field.value().replace("\n", "\r\n") for field in client.get(url).context["form"]}


def test_an_untouched_form_leaves_every_parameter_to_the_job(staff):
    url, fields = form_for(staff, TINY_JOB + PARAMETERS)
    assert [fields[f"params.{name}"] for name in ("hidden", "scale", "shape", "bias")] == [
        "8",
        "",
        "[2, 3]",
        "true",
    ]
    reply = staff.post(url, fields)
    run = JobRun.objects.get()
    assert reply.url == f"/runs/{run}/"
    assert run.settings["params"] == {}


def test_only_changed_parameters_are_sent_each_in_its_type(staff):
    url, fields = form_for(staff, TINY_JOB + PARAMETERS)
    staff.post(url, fields | {"params.bias": "false", "params.tag": "", "params.n": "3", "compile": "true"})
    settings = JobRun.objects.get().settings
    assert settings["params"] == {"bias": False, "tag": "", "n": 3}
    assert settings["compile"] is True


def test_every_fault_stands_beside_its_field_and_nothing_typed_is_lost(staff):
    url, fields = form_for(staff, TINY_JOB)
    typed = {"nodes": "0", "outer_lr": "fast", "params.hidden": "1.5", "sweep": "lr 0.1", "name": "<mine>"}
    reply = staff.post(url, fields | typed)
    form = reply.context["form"]
    assert reply.status_code == 400 and not Experiment.objects.exists()
    assert form.errors.keys() == typed.keys() - {"name"}
    assert "nodes cannot be 0" in reply.text and 'value="&lt;mine&gt;"' in reply.text
    assert {name: form[name].value() for name in typed} == typed
    assert {group.title: group.open for group in form.groups}.items() >= {
        "Method": True,
        "Failures": False,
    }.items()


@pytest.mark.parametrize(
    ("typed", "field", "words"),
    [
        ({"min_nodes": "3"}, "min_nodes", "above nodes"),
        ({"backend": "inventory"}, "nodes", "room for 0 workers"),
        ({"sweep": "hiden = 1, 2"}, "sweep", "Did you mean hidden?"),
        ({"sweep": "lr = 1\nlr = 2"}, "sweep", "two lines"),
        ({"sweep": "seed = 1..5"}, "sweep", "1..5 by 1"),
        ({"init_from": "/etc/hostname"}, "init_from", "id of a run"),
        ({"name": "a\0b"}, "name", "Null characters"),
    ],
)
def test_a_refusal_names_its_field(staff, typed, field, words):
    url, fields = form_for(staff, TINY_JOB)
    assert words in staff.post(url, fields | typed).context["form"].errors[field][0]


def test_a_sweep_takes_lists_and_ranges_and_can_be_run_again_changed(staff):
    url, fields = form_for(staff, TINY_JOB + PARAMETERS)
    sweep = "lr = 0.1..0.3 by 0.1\r\n\r\nshape=[1, 2], [3]"
    reply = staff.post(url, fields | {"sweep": sweep, "params.hidden": "16"})
    first = Experiment.objects.get()
    assert reply.url == f"/experiments/{first}/"
    grid = [(run.params["lr"], run.params["shape"]) for run in first.runs.all()]
    assert grid == [(lr, shape) for lr in (0.1, 0.2, 0.3) for shape in ([1, 2], [3])]

    again = f"/submit/?from={first}"
    staff.post(again, untouched(staff, again) | {"rounds": "7"})
    assert Experiment.objects.first().settings == first.settings | {"rounds": 7}
    one = f"/submit/?from={first}.4"
    staff.post(one, untouched(staff, one))
    assert Experiment.objects.first().runs.get().settings == first.runs.get(number=4).settings


def test_the_form_shows_and_can_clear_what_the_header_sets(staff):
    header = HEADER.format('# rounds = 4\n# best = "accuracy:max"\n# sweep = {lr = [0.1, 0.2]}')
    url, fields = form_for(staff, header + TINY_JOB)
    assert (fields["rounds"], fields["sweep"]) == ("4", "lr = 0.1, 0.2")
    staff.post(url, fields | {"best": "", "sweep": ""})
    settings = JobRun.objects.get().settings
    assert (settings["rounds"], settings["best"], settings["lr"]) == (4, None, 0.01)


def test_a_zip_is_a_job_and_a_broken_file_is_explained(staff):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("job.py", TINY_JOB)
    reply = staff.post("/submit/", {"job": SimpleUploadedFile("mine.zip", packed.getvalue())}, follow=True)
    assert "params.hidden" in reply.text
    reply = staff.post("/submit/", {"job": SimpleUploadedFile("mine.py", b"def make_model(:\n")})
    assert reply.status_code == 400 and "mine.py, line 1" in reply.text


def test_a_member_is_offered_and_allowed_only_their_backends(transactional_db):
    Node.objects.create(name="box", ssh="ssh 127.0.0.1", slots=2)
    member = with_session(person("member", "member"))
    assert "Train the MNIST" not in member.get("/").text
    assert member.post("/submit/", {"example": "mnist", "start": ""}).status_code == 403
    url, fields = form_for(member, TINY_JOB)
    assert member.post(url, fields | {"backend": "local"}).status_code == 403
    member.post(url, fields)
    assert JobRun.objects.get().settings["backend"] == "inventory"
