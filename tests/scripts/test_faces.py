"""A script in the form, and its run on the pages and in the commands."""

import csv
import zipfile

from django.core.files.uploadedfile import SimpleUploadedFile

from scheduler_app.management.terminal.summary import next_lines, summary_lines
from scheduler_app.models import Job, JobRun, State
from scheduler_app.reports.figures.timeline import newest_round
from scheduler_app.reports.run.breakdown import seconds_left
from scheduler_app.reports.text.gantt import gantt
from scheduler_app.spec.scripts import INAPPLICABLE
from tests.conftest import TINY_JOB
from tests.dashboard.pages.conftest import staff  # noqa: F401
from tests.dashboard.pages.test_submit import untouched
from tests.reports.stored import store_run


def upload(client, source, url="/submit/", **fields):
    return client.post(url, {"job": SimpleUploadedFile("mine.py", source.encode()), **fields})


def told(run):
    lines = [*summary_lines(run, None), *next_lines(run.experiment.runs.all(), exported=False)]
    return "\n".join("".join(text for text, _ in line) for line in [*lines, *gantt(run, 80)])


def test_the_form_takes_a_script_asks_for_its_placeholders_and_runs_it_again(staff):  # noqa: F811
    url = upload(staff, "print(1)", kind="script").url
    fields = untouched(staff, url)
    assert (fields["args"], fields["nodes"]) == ("", "1") and not fields.keys() & INAPPLICABLE.keys()

    assert staff.post(url, fields | {"args": "'open"}).context["form"].errors.keys() == {"args"}
    fields["args"] = "--lr {lr} 'two words'"
    assert "needs a value" in staff.post(url, fields).context["form"].errors["params.lr"][0]
    staff.post(url, fields | {"params.lr": "0.5", "nodes": "2"})
    again = untouched(staff, f"/submit/?from={JobRun.objects.get()}")
    replaced = upload(staff, "print(2)", url, **again).context
    assert replaced["job"].outline.is_script and replaced["form"]["params.lr"].value() == "0.5"
    staff.post(f"/submit/?from={JobRun.objects.get()}", again)

    first, second = (run.settings for run in JobRun.objects.all())
    assert first == second
    assert (first["args"], first["params"], first["nodes"]) == (["--lr", "{lr}", "two words"], {"lr": 0.5}, 2)
    assert staff.post("/submit/", {"script": "gan"}, follow=True).context["job"].outline.is_script


def test_an_upload_gets_no_module_from_the_servers_python_path(staff, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "private.py").write_text("KEY = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for kind, ending in (("job", ""), ("script", "make_model()")):
        upload(staff, f"import private\n{TINY_JOB}{ending}", kind=kind)
    names = [zipfile.ZipFile(job.bundle).namelist() for job in Job.objects.all()]
    assert names == [["mine.py"]] * 2


def test_what_a_script_does_not_tell_is_not_shown_and_nothing_refused_is_advised(script, staff):  # noqa: F811
    loop = """
        import torch, roundhouse
        model = torch.nn.Linear(1, 1)
        run = roundhouse.join(model, optimizer := torch.optim.SGD(model.parameters()))
        for _ in range(run.step, sum([8])):
            optimizer.step()
    """
    run = script(loop, local_steps=4, args=["--flag"])
    text, page = told(run), staff.get(f"/runs/{run}/")

    assert "Steps: 8 " in text and f"resume {run.experiment_id} -- ARGS" in text
    assert [
        word for word in ("samples/s", "--rounds", "--steps", "unfinished", "eval-every") if word in text
    ] == []
    assert newest_round(run) == 1 and "samples/s" not in page.text
    listed = {name: value for group in page.context["settings"].values() for name, value in group}
    assert listed["args"] == "--flag" and not listed.keys() & {"rounds", "lr", "batch-size"}
    compared = (
        staff.get(f"/compare/?runs={run},{store_run(settings={'lr': 0.5})}&csv=table").getvalue().decode()
    )
    assert "lr" not in csv.DictReader(compared.splitlines()).fieldnames

    run.state = State.RUNNING
    assert seconds_left(run) is None
    JobRun.objects.update(state=State.KILLED)
    controls = staff.get(f"/runs/{run}/").context["controls"]
    offered = [field["name"] for field in controls["resume_fields"]]
    assert controls["can_resume"] and offered == ["nodes", "args"]

    alone = script('open("result.txt", "w").write("1")')
    assert f"export {alone.experiment_id} --files DIR" in told(alone)
    assert not any(text in staff.get(f"/runs/{alone}/").text for text in ("Final |W|", 'id="resume"'))
