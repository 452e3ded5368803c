from django.contrib.auth.models import User
from django.utils import timezone

from scheduler_app import actions
from scheduler_app.models import JobRun, Node, Schedule
from tests.reports.stored import store
from tests.support import run_command


def test_a_compare_link_shows_the_runs_that_outlive_a_deleted_one(staff):
    first, deleted, last = store(), store(), store()
    query = {"runs": f"{first},{deleted}.1,{last}"}
    actions.delete(deleted)

    page = staff.get("/compare/", query)

    assert page.status_code == 200
    assert page.context["labels"] == f"{first}.1,{last}.1"
    assert f"There is no experiment or run {query['runs'].split(',')[1]}." in page.text
    assert staff.get("/compare/curve/", query | {"metric": "train/loss"}).status_code == 200


def test_a_tick_of_another_set_stops_nothing(staff):
    own, other = store({}, {}, state="PENDING"), store(state="PENDING")

    reply = staff.post(f"/experiments/{own}/stop/", {"runs": [f"{own}.1", f"{other}.1"]})

    assert reply.status_code == 400 and f"{other}.1 is not a run of {own}" in reply.text
    assert {run.state for run in JobRun.objects.all()} == {"PENDING"}


def test_resume_offers_the_budget_that_the_failure_named(staff):
    settings = {"backend": "vast", "budget": 1}
    experiment = store(state="FAILED", reason="budget", settings=settings)
    experiment.runs.update(advised_budget=1.24)
    assert 'name="budget" value="1.24"' in staff.get(f"/runs/{experiment}.1/").text


def test_the_delete_command_says_what_a_schedule_will_count_as_spent(staff):
    nightly, submitted = store(name="nightly"), store()
    schedule = Schedule.objects.create(
        experiment=nightly, owner=User.objects.get(), cron="@daily", next_at=timezone.now(), total_budget=9
    )
    schedule.submissions.create(experiment=submitted, budget=2)

    said = run_command("delete", submitted, "--yes").stderr

    assert f"experiment {nightly} (nightly) will count its whole budget of $2.00 as spent" in said


def test_a_node_that_a_run_keeps_trying_to_reach_is_not_shown_as_busy(staff):
    run, node = store(state="STARTING").runs.get(), Node.objects.create(name="box", problem="It is off.")
    run.seats.create(rank=0, node=node, slot=0)
    worker = run.workers.create(rank=0, node=node, state="STARTING")
    assert "UNREACHABLE" in staff.get("/nodes/").text

    worker.state = "RUNNING"
    worker.save()
    assert "BUSY" in staff.get("/nodes/").text
