"""Real training, driven from Chromium through a real server."""

import json
import re

from playwright.sync_api import expect
from safetensors.numpy import load_file

from scheduler_app.models import Experiment, JobRun
from tests.browser.looking import curve, drawn, expect_state, logged
from tests.support import until

ENDLESS = """
import time

def before_step(model, rank):
    print(f"hello from {rank}")
    time.sleep(0.02)
"""
LAST_STEP = "document.querySelector('#curves .js-plotly-plot')?.data?.at(-1)?.x.at(-1)"


def upload(page, server, path, **fields):
    page.goto(f"{server.url}/submit/")
    page.get_by_label("Upload your code").set_input_files(path)
    for name, text in fields.items():
        page.locator(f"[name='{name}']").fill(text)
    page.get_by_role("button", name="Start training").click()


def test_mnist_trains_from_one_click_and_its_model_downloads(page, sign_in, seen):
    server = sign_in()
    page.get_by_role("button", name="Train the MNIST example").click()
    expect(page).to_have_url(re.compile(r"/runs/\d+\.1/$"))
    page.evaluate("window.neverReloaded = true")
    expect_state(page, "FINISHED")

    run = JobRun.objects.get()
    assert logged(page, run) == list(range(1, run.last_seq + 1))
    events = [event for frame in seen.frames for event in json.loads(frame)["events"]]
    assert [event["round"] for event in events if event["kind"] == "round_end"] == list(range(20))
    expect(page.locator("#tiles dd").first).to_have_text("20")
    expect(page.locator("#timeline")).to_contain_text("round 19 [2/2]")
    until(lambda: page.evaluate(LAST_STEP) == run.steps_done)
    assert [trace["name"] for trace in curve(page, "train/loss")] == ["worker 0", "worker 1", "mean"]
    assert run.result["accuracy"] > 0.9

    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    assert load_file(download.value.path())["1.weight"].shape == (128, 784)
    assert page.evaluate("window.neverReloaded")
    assert all(f"127.0.0.1:{server.port}/" in url for url in seen.requests)


def test_a_sweep_is_ranked_compared_and_deleted(page, sign_in, write_job):
    server = sign_in()
    upload(page, server, write_job(), rounds="3", sweep="lr = 0, 0.5\nhidden = 4..8 by 4", concurrency="2")
    expect_state(page, "FINISHED")
    expect(page.locator("#runs [data-state=FINISHED]")).to_have_count(4)

    runs = list(JobRun.objects.all())
    best = max(runs, key=lambda run: run.result["accuracy"])
    assert best.params["lr"] == 0.5
    expect(page.locator("#best a")).to_have_text(best.label)
    page.reload()
    lines = drawn(page, "#ranking")
    assert {label for trace in lines for label in trace["customdata"]} == {run.label for run in runs}
    assert set(lines[-1]["customdata"]) == {best.label}

    chosen = [run for run in runs if run.params["hidden"] == 4]
    for run in chosen:
        page.get_by_label(f"Compare {run}").check()
    page.get_by_role("button", name="Compare").click()
    headings = page.locator("#differences th")
    expect(headings.nth(2)).to_have_text("lr")
    assert "hidden" not in headings.all_inner_texts()
    assert [trace["name"] for trace in curve(page, "train/loss")] == [run.label for run in chosen]
    assert curve(page, "train/loss")[0]["x"] == list(range(1, 151))
    page.get_by_label("Level").fill("0.3")
    page.get_by_label("Metric").select_option("train/loss")
    expect(page.locator("#race h2")).to_contain_text("train/loss ≤")
    expect(page.get_by_label("Level")).to_have_value("")
    page.get_by_label("Horizontal axis").select_option("samples")
    page.wait_for_url(re.compile("x=samples"))
    assert curve(page, "train/loss")[0]["x"] == [3200, 6400, 9600]

    page.goto(f"{server.url}/experiments/{best.experiment}/")
    page.wait_for_load_state("networkidle")  # a figure that is fetched during the deletion would be a 404
    page.get_by_role("button", name="Delete", exact=True).click()
    page.get_by_role("button", name="Delete for good").click()
    expect(page.get_by_text("No experiments yet")).to_be_visible()
    assert not Experiment.objects.exists() and not best.folder.exists()


def test_a_run_outlives_a_restart_of_the_server_and_then_stops_and_resumes(
    page, sign_in, serve, seen, write_job, capfd
):
    server = sign_in()
    upload(page, server, write_job(ENDLESS), rounds="100000", local_steps="25")
    expect(page.locator("event-log")).to_contain_text("round 1 end")
    run = JobRun.objects.get()
    page.get_by_label("Search the output").fill("FROM 1")
    expect(page.locator("worker-output mark").first).to_have_text("from 1")
    expect(page.locator("worker-output")).not_to_contain_text("from 0")

    seen.outage = True
    assert (server.stop(), capfd.readouterr().err) == (0, "")
    expect(page.locator("#connection")).to_be_visible()
    serve("--port", server.port)
    expect(page.locator("#connection")).to_be_hidden()
    expect(page.locator("#attempts tbody tr").nth(1)).to_contain_text("RUNNING")
    expect(page.get_by_label("Search the output")).to_have_value("FROM 1")

    page.get_by_role("button", name="Stop").click()
    expect_state(page, "KILLED")
    page.wait_for_load_state()  # the dialog opens by a script
    run.refresh_from_db()
    page.get_by_role("button", name="Resume").click()
    page.get_by_role("dialog").get_by_label("rounds").fill(str(run.rounds_done + 1))
    page.keyboard.press("Enter")
    expect_state(page, "FINISHED")
    assert JobRun.objects.get().rounds_done == run.rounds_done + 1
    expect(page.locator("#attempts tbody tr")).to_have_count(3)
