"""Stopping and resuming runs from the admin's lists."""

import pytest

from scheduler_app import actions
from scheduler_app.models import Coordinator, JobRun, Rental
from tests.dashboard.people import person, queue, with_session
from tests.reports.stored import store, store_run

pytestmark = pytest.mark.django_db(transaction=True)


def act(client, model, action, *rows, query=""):
    form = {"action": action, "_selected_action": [row.pk for row in rows]}
    return client.post(f"/admin/scheduler_app/{model}/{query}", form, follow=True)


def said(reply):
    return [str(message) for message in reply.context["messages"]]


def states():
    return list(JobRun.objects.values_list("state", "stop_requested"))


def test_only_the_selected_runs_are_stopped_and_only_by_staff(admin_client):
    owner = Coordinator.for_this_process(takes_queue=True)
    waiting, live, _ = store(
        {"state": "PENDING"}, {"state": "RUNNING", "owner": owner}, {"state": "PENDING"}
    ).runs.all()
    assert act(with_session(person("member", "member")), "jobrun", "stop", waiting).status_code == 403
    assert said(act(admin_client, "jobrun", "stop", waiting, live)) == ["Stopping 2 runs."]
    assert states() == [("KILLED", False), ("RUNNING", True), ("PENDING", False)]


def test_a_refused_resume_says_why_and_holds_up_no_other(admin_client, write_job):
    finished, stopped = store_run(rounds_done=10).experiment, queue(write_job(), sweep={"seed": [1, 2]})
    act(admin_client, "experiment", "stop", stopped, query="?state__exact=PENDING")
    refused, resumed = said(act(admin_client, "experiment", "resume", finished, stopped))
    assert refused.startswith("Did not resume") and "give a higher total" in refused
    assert resumed.startswith("Resumed 2 runs") and f"/experiments/{stopped}/" in resumed
    assert [state for state, _ in states()] == ["FINISHED", "PENDING", "PENDING"]


def test_nothing_is_rented_at_a_price_that_was_not_shown(vast, admin_client, write_job):
    experiment = queue(write_job(), backend="vast", budget=5, nodes=1)
    actions.stop(experiment.runs.all())
    (warning,) = said(act(admin_client, "experiment", "resume", experiment))
    assert "on its page" in warning
    assert states() == [("KILLED", False)] and not Rental.objects.exists()
