import pytest

from scheduler_app import actions
from scheduler_app.backends.cloud.budget import advised_total
from scheduler_app.database import db
from scheduler_app.errors import BadInput, RunFailed
from scheduler_app.management.terminal.summary import next_lines
from scheduler_app.models import JobRun, Rental, State
from tests.backends.cloud.conftest import Attempt, nothing_open, reconcile_until
from tests.reports.stored import store

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_budget_that_is_spent_already_is_refused_and_the_old_one_stays():
    experiment = store({}, {}, state="KILLED", settings={"backend": "vast", "budget": 20})
    Rental.objects.create(experiment=experiment, cost_usd=5, phase="GONE", instance_id=1, down_price=0.1)
    first, second = JobRun.named(f"{experiment}.1"), JobRun.named(f"{experiment}.2")

    with pytest.raises(BadInput, match=r"has spent \$5\.00.*\$4\.00 leaves nothing.*\$6\.00 or more"):
        actions.resume(first, {"budget": 4})
    experiment.refresh_from_db()
    assert (experiment.spec.budget, first.get().spec.budget, first.get().state) == (20, 20, "KILLED")

    # The runs of a set share the budget, so the second is judged by the one that the first was given.
    actions.resume(first, {"budget": 40})
    Rental.objects.update(cost_usd=30)
    actions.resume(second, {})
    assert second.get().spec.budget == 40


async def test_a_run_goes_on_with_the_total_that_its_failure_names(vast, submit):
    coordinator = await db(submit, budget=1)
    async with await db(Attempt, coordinator) as attempt:
        await attempt.place()
        vast.instances[0].count("down", 600 * 10**9)  # $1.20
        with pytest.raises(RunFailed) as failure:
            await attempt.watch
    await reconcile_until(nothing_open)
    runs = JobRun.objects.all()
    run = await db(runs.get)
    await db(run.let_go, State.FAILED, str(failure.value), failure.value.reason)

    total = advised_total([run])
    assert 1.2 < float(total) < 1.5
    assert f"--budget {total}" in await db(lambda: str(list(next_lines(runs, exported=False))))
    await db(actions.resume, runs, {"budget": total}, coordinator=coordinator)
    async with await db(Attempt, coordinator) as attempt:
        await attempt.place()
        assert len(vast.instances) == 1
    await reconcile_until(nothing_open)
