from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.utils import timezone

from dashboard.accounts import rules
from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.history.schedules import fire_due, next_time, spent
from scheduler_app.models import Experiment, Message, Result, Schedule, State
from tests.dashboard.people import person, queue
from tests.support import run_command, until

pytestmark = pytest.mark.django_db(transaction=True)

MONDAY = datetime(2026, 1, 5, 3, tzinfo=UTC)
DAY = timedelta(days=1)


@pytest.fixture
def plan(write_job):
    """A member's daily schedule of an experiment that has ended."""

    def make(given=None, **fields):
        owner = person("owner", "member", run_local=True, rent=True)
        experiment = queue(write_job(), owner, **given or {})
        actions.stop(experiment.runs.all())
        fields = {"cron": "0 3 * * *", "next_at": MONDAY} | fields
        return Schedule.objects.create(experiment=experiment, owner=owner, **fields)

    return make


def fire(schedule, now):
    """The experiment submitted, if one was."""
    before = Experiment.objects.first()
    fire_due(now)
    schedule.refresh_from_db()
    return latest if (latest := Experiment.objects.first()) != before else None


def test_it_submits_the_same_experiment_when_its_time_comes(plan):
    schedule = plan({"sweep": {"hidden": [4, 8], "lr": "0.1,0.2"}, "project": "nightly"})
    assert fire(schedule, MONDAY - timedelta(seconds=1)) is None
    again, first = fire(schedule, MONDAY), schedule.experiment
    assert (again.job, again.settings, again.owner) == (first.job, first.settings, schedule.owner)
    assert [run.params for run in again.runs.all()] == [run.params for run in first.runs.all()]
    assert schedule.next_at == MONDAY + DAY


def test_after_downtime_it_submits_once(plan):
    schedule, now = plan(), MONDAY + 30.5 * DAY
    actions.stop(fire(schedule, now).runs.all())
    assert fire(schedule, now) is None and schedule.next_at == MONDAY + 31 * DAY


def test_never_two_at_once(plan, hook):
    schedule = plan()
    going = fire(schedule, MONDAY)
    assert fire(schedule, MONDAY + DAY) is None and fire(schedule, MONDAY + 2 * DAY) is None
    assert schedule.problem == f"Experiment {going} had not ended."
    assert Message.objects.get().data["reason"] == schedule.problem
    actions.stop(going.runs.all())
    assert fire(schedule, MONDAY + 3 * DAY) and not schedule.problem


def test_rival_schedulers_submit_once(plan):
    schedule = plan()

    def rival(_):
        fire_due(MONDAY)
        connection.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rival, range(4)))
    schedule.refresh_from_db()
    assert Experiment.objects.count() == 2 and not schedule.problem


def test_each_submission_has_its_own_budget_until_the_total_is_reached(plan, vast):
    schedule = plan({"backend": "vast", "budget": 10}, budget=2, total_budget=5)
    schedule.experiment.runs.update(cost_usd=10)
    for day in range(2):
        submitted = fire(schedule, MONDAY + day * DAY)
        assert submitted.spec.budget == submitted.runs.get().spec.budget == 2
        actions.stop(submitted.runs.all())
        submitted.runs.update(cost_usd=1.75)
    assert fire(schedule, MONDAY + 2 * DAY) is None and "spent $3.50 of" in schedule.problem
    actions.delete(submitted)
    assert spent(schedule) == 3.75


@pytest.mark.parametrize(
    ("role", "active", "words"),
    [
        ("member", True, "may not run jobs on the server"),
        ("viewer", True, "Viewers"),
        ("staff", False, "switched off"),
    ],
)
def test_it_has_its_owners_permissions_as_they_are_now(plan, role, active, words):
    schedule = plan()
    schedule.owner.is_active = active
    rules.assign(schedule.owner, role)
    assert fire(schedule, MONDAY) is None and words in schedule.problem
    schedule.owner.is_active = True
    rules.assign(schedule.owner, "member", run_local=True)
    assert fire(schedule, MONDAY + DAY)


def test_a_paused_schedule_submits_nothing(plan):
    assert fire(plan(enabled=False), MONDAY) is None


def test_the_panic_button_switches_off_the_schedules_that_rent(plan, vast, write_job):
    renting = plan({"backend": "vast", "budget": 10})
    local = Schedule.objects.create(
        experiment=queue(write_job(), renting.owner), owner=renting.owner, cron="@daily", next_at=MONDAY
    )
    actions.stop(local.experiment.runs.all())
    done = run_command("nodes", "release", "--all")
    assert done.returncode == 0 and "Switched off 1 schedule," in done.stdout
    fire_due(MONDAY)
    assert (renting.submissions.count(), local.submissions.count()) == (0, 1)


def test_a_scheduler_fires_it_and_a_train_does_not(plan, train, spawn):
    schedule = plan({"nodes": 1, "rounds": 2}, cron="0 0 29 2 *", next_at=timezone.now())
    train(nodes=1)
    assert not schedule.submissions.exists()
    spawn("scheduler")
    submitted = until(schedule.submissions.first).experiment
    until(Result.objects.filter(case__run__experiment=submitted).exists)
    assert submitted.runs.get().state == State.FINISHED


@pytest.mark.parametrize(
    "start", [datetime(2026, 3, 27, 12, tzinfo=UTC), datetime(2026, 10, 23, 12, tzinfo=UTC)]
)
def test_a_daily_time_comes_once_a_day_when_the_clocks_change(start):
    days, now = [], start
    for _ in range(4):
        now = next_time("30 2 * * *", "Europe/Berlin", now)
        days.append((now.date() - start.date()).days)
    assert days == [1, 2, 3, 4]
    assert now.hour == (0 if start.month == 3 else 1)


@pytest.mark.parametrize(
    ("cron", "zone", "words"),
    [
        ("* * * * * *", "UTC", "five parts"),
        ("every monday", "UTC", "five parts"),
        ("61 * * * *", "UTC", "not a cron"),
        ("@sometimes", "UTC", "not a cron"),
        ("0 0 30 2 *", "UTC", "never comes"),
        ("@daily", "Mars/Olympus", "no time zone"),
        ("@daily", "../etc", "no time zone"),
        ("@daily", "Europe", "no time zone"),
    ],
)
def test_a_bad_time_is_refused(cron, zone, words):
    with pytest.raises(BadInput, match=words):
        next_time(cron, zone, MONDAY)
