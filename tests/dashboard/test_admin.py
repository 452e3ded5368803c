"""Stopping and resuming runs from the admin's lists."""

import pytest
from django.contrib import admin
from django.db import transaction
from django.forms import modelform_factory

from scheduler_app import actions
from scheduler_app.actions import panic
from scheduler_app.actions.control import hand_back
from scheduler_app.admin.nodes import NodeForm
from scheduler_app.models import Coordinator, JobRun, Node, Rental
from tests.dashboard.people import person, queue, with_session, with_token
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


def test_a_name_that_was_made_from_an_address_follows_it_and_a_chosen_one_stays(db):
    @transaction.atomic
    def edited(name, ssh):
        node = Node.objects.create(name=name, ssh="ssh -p 2201 me@box")
        form = modelform_factory(Node, NodeForm, ["ssh", "name", "slots"])(
            {"name": name, "ssh": ssh}, instance=node
        )
        assert form.is_valid()
        admin.site.get_model_admin(Node).save_model(None, form.save(commit=False), form, change=True)
        stored = Node.objects.get().name
        transaction.set_rollback(True)  # so that the node is not checked
        return stored

    assert edited("box:2201", "ssh -p 2202 me@box") == "box:2202"
    assert edited("box:2201-2", "ssh me@other") == "other"
    assert edited("box:2201-2", "ssh -p 2201 you@box") == "box:2201-2"
    assert edited("big", "ssh -p 2202 me@box") == "big"


def test_workers_are_counted_on_a_machine_without_seats(db, write_job):
    node = Node.objects.create(name="rented", backend="vast")
    run = queue(write_job()).runs.get()
    JobRun.objects.update(state="RUNNING")
    run.workers.create(rank=0, attempt=1, node=node, state="RUNNING")
    assert admin.site.get_model_admin(Node).workers(node) == "1 of 1"
    nodes = with_token(person("ann", "staff")).get("/api/nodes").json()["nodes"]
    assert {node["name"]: node["slots_taken"] for node in nodes}["rented"] == 1


def test_owners_learn_that_everything_was_released(db, write_job):
    live, _ = (queue(write_job(), backend="vast", budget=1).runs.get() for _ in range(2))
    JobRun.objects.filter(pk=live.pk).update(state="RUNNING", attempt=1)
    actions.stop(JobRun.objects.all(), panic.RELEASED)
    hand_back(JobRun.objects.get(pk=live.pk), "")
    assert list(JobRun.objects.values_list("state", "message")) == [("KILLED", panic.RELEASED)] * 2

    JobRun.objects.filter(pk=live.pk).update(state="RUNNING", attempt=2)
    actions.stop(JobRun.objects.all())
    hand_back(JobRun.objects.get(pk=live.pk), "")
    assert JobRun.objects.get(pk=live.pk).message == "Stopped on request."
