"""Merging on one of the stand-in's machines, from behind a home line."""

import pytest

from scheduler_app import actions
from scheduler_app.backends.cloud.budget import headroom
from scheduler_app.models import Experiment, JobRun, Rental
from scheduler_app.reports.run.breakdown import breakdown
from scheduler_app.reports.tables import run_heading
from scheduler_app.reports.text.selftest_checks import checks_of
from scheduler_app.spec.selftest import cases_named
from tests.commands.conftest import command  # noqa: F401
from tests.commands.test_selftest import selftest  # noqa: F401
from tests.depots.home_line import HomeLine
from tests.depots.test_merging import SLOPES, assert_took, said
from tests.support import PATIENCE, until
from tests.training import exported, in_background, source, tools, warnings
from tests.vast import RENTING

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.timeout(300)]
ENDLESS = {"nodes": 2, "lr": 1, "rounds": 10**6, "local_steps": 4, "strategy": "average", "overlap": "off"}


@pytest.mark.parametrize("ending", ["stop", "budget"])
def test_auto_takes_a_node_and_the_last_checkpoint_is_home_before_a_machine_is_destroyed(
    start_vast, write_job, tmp_path, monkeypatch, ending
):
    vast = start_vast(price_factor=200)
    line = HomeLine(monkeypatch, bytes_a_second=500_000)
    saved_at_destroys = []
    job = write_job(source(tools(tmp_path), "HELD = ()", SLOPES.replace("40_000", "250_000")))

    def saved_rounds():
        return JobRun.objects.get().rounds_saved

    with in_background(job, **RENTING | ENDLESS | {"budget": 1000, "compress": "none"}) as run:
        until(run.rounds.filter(number__gte=8).exists, timeout=2 * PATIENCE)
        until(lambda: JobRun.objects.get().rounds_saved)
        heading = run_heading(JobRun.objects.get())
        host = heading["Merged on"].text
        # Each round brings the other machine's update to the host, and takes the merge there.
        moved = run.rounds.count() * 1_000_000
        metered = Rental.objects.filter(bytes_down__gt=moved, bytes_up__gt=moved)
        until(lambda: host in map(str, metered.all()), timeout=2 * PATIENCE)
        # On busy cores a machine may have been given up as it booted. Its share of the budget is freed late.
        until(lambda: Rental.objects.open().count() == 2)
        vast.before = lambda request: request.route == "destroy" and saved_at_destroys.append(saved_rounds())
        if ending == "stop":
            actions.stop(run.experiment.runs.all())
        else:
            budget = 1000 - headroom(run.experiment_id) + 0.01
            Experiment.objects.update(settings=run.experiment.settings | {"budget": budget})

    assert (run.state, run.reason) == (("KILLED", "") if ending == "stop" else ("FAILED", "budget"))
    assert said(run, f"{host} merges: ") and heading["Checkpoint"].text.endswith("s old"), warnings(run)
    assert not vast.instances and set(saved_at_destroys) == {run.rounds_done}, warnings(run)
    assert not Rental.objects.filter(reason_code="slow").exists()
    assert_took(4 * run.rounds_done, exported(run)["0"])
    assert breakdown(run).bytes["checkpoints sent home"] >= 1_000_000
    assert run.rounds_done * 1_000_000 > 2 * line.bytes_up
    assert vast.spent() <= run.cost_usd


def test_the_selftest_rents_a_second_machine_for_the_way_between_nodes_if_asked(selftest, vast):  # noqa: F811
    done = selftest("between-nodes", "--backend", "vast", "--budget", 1)
    assert "--merge-on node" in done.details["between-nodes"] and not vast.history

    done = selftest("cpu/fp32", "between-nodes", "--backend", "vast", "--budget", 1, "--merge-on", "node")

    assert (done.status, done.states["between-nodes"]) == (0, "passed"), done.details
    assert (len(vast.history), vast.instances) == (2, [])

    JobRun.objects.update(account={"merged_on": ""})
    check, *_ = checks_of(cases_named(["between-nodes"]), Experiment.objects.get(), {})
    assert check.state == "failed" and "merged by the coordinator" in check.detail
