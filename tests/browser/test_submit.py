from playwright.sync_api import expect

from scheduler_app.models import Experiment
from tests.dashboard.people import queue


def test_run_again_takes_mended_code_and_keeps_what_was_set(sign_in, page, seen, write_job):
    broken = write_job("def make_model(hidden=8, depth=1, gone=0): raise ValueError")
    first = queue(broken, rounds=7, params={"hidden": 16, "gone": 3}, sweep={"lr": [0.1, 0.2]})
    page.goto(f"{sign_in('--no-scheduler').url}/experiments/{first}/")
    page.get_by_role("link", name="Run again").click()
    page.wait_for_load_state()  # a click does not wait for the next page's scripts
    page.fill("[name=seed]", "5")

    page.get_by_label("Replace the file").set_input_files(write_job("def make_model(:"))
    expect(page.locator("#problem")).to_contain_text("tiny.py, line")
    page.wait_for_load_state()
    assert "400" in seen.errors.pop()
    page.get_by_label("Replace the file").set_input_files(write_job("def make_model(hidden=8, depth=2): ..."))
    expect(page.locator("#replaced")).to_contain_text("It no longer takes gone=3.")
    assert Experiment.objects.count() == 1
    page.get_by_role("button", name="Start training").click()

    page.wait_for_url("**/experiments/*/")
    second = Experiment.objects.get(settings__seed=5)
    assert second.job.digest != first.job.digest and second.settings["rounds"] == 7
    assert [run.params for run in second.runs.all()] == [
        {"hidden": 16, "depth": 2, "lr": lr} for lr in (0.1, 0.2)
    ]


def test_after_back_the_same_file_can_be_chosen_again(sign_in, page, write_job):
    page.goto(f"{sign_in('--no-scheduler').url}/submit/")
    page.locator("#job").set_input_files(write_job())
    page.wait_for_url("**/?job=*")
    page.go_back()
    expect(page.locator("#upload #job")).to_have_value("")
    page.locator("#job").set_input_files(write_job("def make_model(mended=1): ..."))
    expect(page.get_by_label("mended")).to_be_visible()
