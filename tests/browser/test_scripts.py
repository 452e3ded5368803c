from playwright.sync_api import expect

from scheduler_app.models import Experiment, Schedule
from tests.dashboard.people import queue


def test_an_uploaded_script_is_named_takes_pasted_arguments_and_is_found_by_them(sign_in, page, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import argparse\nargparse.ArgumentParser().parse_args()\n")
    url = sign_in().url
    page.goto(f"{url}/submit/")
    page.get_by_label("A script").check()
    page.locator("#job").set_input_files(script)
    page.fill("[name=args]", "--arch resnet18 \\\n    --epoch 3")
    page.get_by_role("button", name="Start training").click()

    complaint = "unrecognized arguments: --arch resnet18 --epoch 3"
    expect(page.locator("#message pre")).to_have_text(f"The arguments were refused: {complaint}")
    expect(page.locator("h1")).to_have_text(f"train {Experiment.objects.get()}.1")
    expect(page.locator("#arguments dd")).to_have_text("--arch resnet18 --epoch 3")
    page.goto(f"{url}/?text=epoch=3")
    expect(page.locator("tbody tr")).to_contain_text("--arch resnet18 --epoch 3")


def test_the_schedule_page_updates_and_keeps_what_is_typed(sign_in, page, write_job):
    experiment, submitted = queue(write_job()), queue(write_job())
    page.goto(f"{sign_in('--no-scheduler').url}/experiments/{experiment}/schedule/")
    page.fill("[name=cron]", "0 3 * * 1")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#next")).to_be_visible()
    page.fill("[name=cron]", "0 4")

    Schedule.objects.get().submissions.create(experiment=submitted)
    Schedule.objects.update(problem="The budget is spent.")
    expect(page.locator("#submissions")).to_contain_text("PENDING")
    expect(page.get_by_text("The budget is spent.")).to_be_visible()
    expect(page.locator("[name=cron]")).to_have_value("0 4")
    expect(page.locator("[name=cron]")).to_be_focused()
