"""The buttons of a set and of a run."""

from django.contrib.auth.models import User
from django.utils import timezone
from playwright.sync_api import expect

from scheduler_app.models import Schedule
from tests.reports.stored import store


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def states(experiment):
    return [run.state for run in experiment.runs.all()]


def test_stop_and_resume_take_the_ticked_runs_and_stopping_all_asks_first(page, sign_in):
    experiment = store({}, {}, {}, state="PENDING")
    page.goto(f"{sign_in('--no-scheduler').url}/experiments/{experiment}/")

    page.locator(f"[name=runs][value='{experiment}.2']").check()
    button(page, "Stop ticked").click()
    expect(page.locator("#messages")).to_have_text("Stopping 1 ticked run.")
    assert states(experiment) == ["PENDING", "KILLED", "PENDING"]

    page.wait_for_load_state()  # a click does not wait for the next page's scripts
    button(page, "Stop all").click()
    expect(page.get_by_role("dialog")).to_contain_text("2 running or waiting runs")
    assert states(experiment) == ["PENDING", "KILLED", "PENDING"]
    button(page, "Stop 2 runs").click()
    expect(page.locator("#state")).to_contain_text("KILLED")

    page.wait_for_load_state()
    page.locator(f"[name=runs][value='{experiment}.3']").check()
    button(page, "Resume ticked").click()
    page.get_by_role("dialog").get_by_role("button", name="Resume").click()
    expect(page.locator("#messages")).to_have_text("Resumed 1 run.")
    assert states(experiment) == ["KILLED", "KILLED", "PENDING"]


def test_delete_names_the_schedules_that_depend_on_it_and_ends_on_the_list(page, sign_in, seen):
    server, experiment = sign_in("--no-scheduler"), store()
    tuning = store(name="tuning", settings={"init_from": f"{experiment}.1"})
    unrelated = store(name="unrelated", settings={"init_from": f"{experiment}1.1"})
    for listed in (experiment, tuning, unrelated):
        Schedule.objects.create(
            experiment=listed, owner=User.objects.get(), cron="@daily", next_at=timezone.now()
        )

    def reply_late(route):
        """Only once the page has asked for itself again, and been told that it is gone."""
        reply = route.fetch(max_redirects=0)
        page.wait_for_event("console", lambda message: message.text == "told 404")
        route.fulfill(response=reply)

    page.route("**/delete/", reply_late)
    page.add_init_script("""
        const plain = fetch;
        fetch = async (...all) => {
            const reply = await plain(...all);
            if (reply.status === 404) setTimeout(() => console.log("told 404"));
            return reply;
        };""")
    page.goto(f"{server.url}/runs/{experiment}.1/")

    button(page, "Delete").click()
    expect(page.locator("dialog[open] .notice")).to_have_text(
        [
            "Its schedule (@daily) is deleted too.",
            f"The schedule of experiment {tuning} (tuning) starts from its weights (init-from), "
            "and will submit nothing more.",
        ]
    )
    button(page, "Delete for good").click()

    page.wait_for_url(f"{server.url}/")
    expect(page.locator("#messages")).to_contain_text(f"Deleted experiment {experiment}")
    seen.errors[:] = [error for error in seen.errors if "404" not in error]


def test_reconnecting_stays_in_sight_on_a_scrolled_page(page, sign_in, seen):
    server, seen.outage = sign_in("--no-scheduler"), True
    page.set_viewport_size({"width": 1280, "height": 300})
    page.goto(f"{server.url}/nodes/")
    page.locator("#gpus").scroll_into_view_if_needed()
    expect(page.locator(".brand")).not_to_be_in_viewport()

    server.stop()

    expect(page.get_by_text("Reconnecting…")).to_be_in_viewport(ratio=1)
