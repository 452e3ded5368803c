import csv
import io
import zipfile
from html import unescape

from safetensors.numpy import load

from scheduler_app.reports.run.files import files_in
from tests.dashboard.people import person, queue, with_session
from tests.reports.stored import store_run

DIES_ONCE = """
import os, pathlib

def before_step(model, rank):
    mark = pathlib.Path({mark!r})
    if rank == 1 and not mark.exists():
        mark.touch()
        print("my last words", flush=True)
        os._exit(7)
"""
WRITES_A_FILE = """
import pathlib

def evaluate(model, device, output_dir):
    print("evaluating")
    pathlib.Path(output_dir, "sample #1.html").write_text("<p>hello")
    return {"accuracy": 0.5, "odd": float("nan")}
"""


def body(reply):
    assert reply.status_code == 200 and reply["Content-Disposition"].startswith("attachment")
    return reply.getvalue()


def test_a_failed_run_shows_the_users_traceback(staff, train):
    run = train("def compute_loss(model, batch):\n    raise ValueError('<my mistake>')")
    text = staff.get(f"/runs/{run}/").text
    assert "ValueError: &lt;my mistake&gt;" in text
    assert 'tiny.py", line' in unescape(text) and "Failed: job_error" in text
    assert 'id="lost-notice"' not in text and "Lost workers" not in text


def test_a_lost_worker_is_shown_with_when_why_and_its_last_output(staff, train, tmp_path):
    run = train(DIES_ONCE.format(mark=str(tmp_path / "died")))
    lost = run.workers.get(state="FAILED")
    section = staff.get(f"/runs/{run}/").text.partition('id="lost"')[2].partition("</section>")[0]
    assert lost.exit_code == 7 and "1 worker was lost." in staff.get(f"/runs/{run}/").text
    for fact in ("Worker 1", lost.ended_at.isoformat(), lost.reason, lost.message, "my last words"):
        assert fact and fact in unescape(section)
    traces = staff.get(f"/runs/{run}/timeline/").json()["data"]
    assert [trace["y"] for trace in traces if trace.get("name") == "failed"] == [[1]]


def test_an_error_that_a_run_got_over_is_the_jobs_and_no_loss(staff):
    run = store_run()
    for rank, reason in enumerate(["job_error", "not_finite", "died"]):
        run.workers.create(rank=rank, attempt=1, state="FAILED", reason=reason, message="why")
    assert "1 worker was lost. The job failed on 2 workers. <a" in staff.get(f"/runs/{run}/").text


def test_everything_that_a_run_leaves_downloads(staff, train):
    run = train(WRITES_A_FILE, best="accuracy:max")
    url = f"/runs/{run}"
    latest, best = (load(body(staff.get(f"{url}/model/{query}"))) for query in ("", "?best"))
    assert latest.keys() == best.keys() and (latest["0.weight"] != best["0.weight"]).any()

    points = list(csv.DictReader(body(staff.get(f"{url}/metrics.csv")).decode().splitlines()))
    assert len(points) == run.metrics.count()
    assert {point["value"] for point in points if point["name"] == "eval/odd"} == {"NaN"}
    assert b"round 2 end" in body(staff.get(f"{url}/events.log"))
    assert b"evaluating" in body(staff.get(f"{url}/output.log"))
    assert b"<title>Training Run Report</title>" in body(staff.get(f"{url}/report.html"))

    assert f"{url}/files/sample%20%231.html" in staff.get(f"{url}/").text
    file = staff.get(f"{url}/files/sample%20%231.html")
    assert body(file) == b"<p>hello" and file["Content-Type"] == "application/octet-stream"
    assert zipfile.ZipFile(io.BytesIO(body(staff.get(f"{url}/files.zip")))).namelist() == ["sample #1.html"]


def test_only_the_runs_own_files_are_served(staff):
    run = store_run()
    run.files_folder.mkdir(parents=True)
    (run.folder / "private").write_text("secret")
    (run.files_folder / "link").symlink_to(run.folder / "private")
    for name in ("../private", "link", str(run.folder / "private")):
        assert staff.get(f"/runs/{run}/files/{name}").status_code == 404


def test_one_run_of_a_set_stops_and_resumes_alone(staff, write_job):
    experiment = queue(write_job(), sweep={"rounds": [3, 4]})

    def states():
        return [(run.state, run.settings["rounds"]) for run in experiment.runs.all()]

    staff.post(f"/runs/{experiment}.2/stop/")
    assert states() == [("PENDING", 3), ("KILLED", 4)]
    assert (
        "rounds cannot be x" in staff.post(f"/runs/{experiment}.2/resume/", {"rounds": "x"}, follow=True).text
    )
    assert staff.post(f"/experiments/{experiment}.2/delete/").status_code == 400
    staff.post(f"/experiments/{experiment}/stop/")
    staff.post(f"/experiments/{experiment}/resume/", {"rounds": "", "nodes": ""})
    assert states() == [("PENDING", 3), ("PENDING", 4)]

    assert "Resumed 2 runs" not in staff.get("/", headers={"X-Refresh": "1"}).text
    assert "Resumed 2 runs" in staff.get("/").text


def test_a_viewer_is_offered_no_buttons(staff, write_job):
    url = f"/runs/{queue(write_job())}.1/"
    assert f"{url}stop/" in staff.get(url).text
    viewer = with_session(person("viewer", "viewer"))
    assert f"{url}stop/" not in viewer.get(url).text
    refusal = viewer.post(f"{url}stop/")
    assert refusal.status_code == 403 and "Viewers can only look" in refusal.text


def test_files_are_listed_with_their_numbers_in_order(tmp_path):
    names = ["2/epoch_2.pt", "2/epoch_10.pt", "10/epoch_1.pt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    assert list(files_in(tmp_path)) == names


def test_a_long_list_of_files_says_that_it_is_cut_and_still_has_the_model(staff):
    run = store_run()
    for name in ["z/model.pt", *(f"samples/{number}.raw" for number in range(120))]:
        (run.files_folder / name).parent.mkdir(parents=True, exist_ok=True)
        (run.files_folder / name).touch()

    page = staff.get(f"/runs/{run}/").text
    assert "100 of 121 files" in page and "z/model.pt" in page
