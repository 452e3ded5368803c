"""`selftest` passes what works, fails what is broken, and owns up to what it did not try."""

from dataclasses import replace

import pytest
import torch

from scheduler_app.backends import local
from scheduler_app.engine import driver
from scheduler_app.history.runs import unrecorded
from scheduler_app.merging import merger
from scheduler_app.models import Experiment, Rental
from scheduler_app.reports.text.selftest_checks import checks_of
from scheduler_app.spec.selftest import CASES

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def selftest(command):
    def run(*arguments):
        done = command("selftest", *arguments, "--cpus", 0.1, "--json")
        assert (done.status == 0) == done.document["ok"], done
        done.states = {check["name"]: check["state"] for check in done.document["checks"]}
        done.details = {check["name"]: check["detail"] for check in done.document["checks"]}
        return done

    return run


def test_paths_that_work_pass_and_stay_out_of_the_history(selftest):
    names = ["cpu/bf16", "cpu/int4", "cpu/overlap-int8", "cpu/group", "merge", "link"]
    done = selftest(*names, "gpu/fp32", "--gpus", 0)

    assert done.status == 0 and done.states == dict.fromkeys(names, "passed") | {"gpu/fp32": "skipped"}
    assert "--gpus 1" in done.details["gpu/fp32"] and "Mbit/s" in done.details["link"]
    assert f"torch {torch.__version__}" in done.err and "6 passed, 0 failed, 1 skipped." in done.err
    assert not unrecorded().exists() and not Experiment.objects.filter(runs__endings__isnull=False).exists()


def test_a_merge_that_is_slightly_off_and_paths_that_are_passed_by_fail(selftest, monkeypatch):
    merge, setup_for = merger.merge_fragment, driver.setup_for

    def slightly_off(weights, fragment, updates, blend, outer):
        factors = {rank: 0.999 * factor for rank, factor in blend.factors.items()}
        return merge(weights, fragment, updates, replace(blend, factors=factors), outer)

    def plain(*arguments, **options):
        setup = setup_for(*arguments, **options)
        setup.training.update(precision="fp32", compile=False)
        return setup

    monkeypatch.setattr(merger, "merge_fragment", slightly_off)
    monkeypatch.setattr(driver, "setup_for", plain)
    done = selftest("cpu/fp32", "cpu/bf16", "cpu/compile")

    assert (done.status, set(done.states.values())) == (1, {"failed"})
    assert "from the CPU reference" in done.details["cpu/fp32"]
    assert "32 bits, not in bf16" in done.details["cpu/bf16"]
    assert "was not compiled" in done.details["cpu/compile"]


def test_nothing_tried_is_not_ok_and_bad_input_is_refused(selftest, command):
    done = selftest("gpu", "--gpus", 0)
    assert (done.status, set(done.states.values())) == (1, {"skipped"})
    for arguments, cause in [
        ("compil", "Did you mean compile?"),
        ("--backend vast", "needs a budget"),
        ("--backend inventory", "room for 0 workers"),
    ]:
        refused = command("selftest", *arguments.split())
        assert refused.status == 2 and cause in refused.err
    assert not Experiment.objects.exists()


@pytest.mark.cold
def test_on_vast_one_machine_serves_every_check_and_is_confirmed_gone(selftest, vast):
    done = selftest("cpu/int8", "gpu/bf16", "gpu/group", "merge", "--backend", "vast", "--budget", 1)

    steps = [f"vast/{name}" for name in ("create", "login", "watchdog", "destroy", "listing")]
    untried = ["gpu/bf16", "gpu/group", "merge", "vast/gpu-check"]
    assert done.states == dict.fromkeys(["cpu/int8", *steps], "passed") | dict.fromkeys(untried, "skipped")
    assert "stand-in" in done.details["gpu/bf16"] and "--gpu-count 2" in done.details["merge"]
    assert (done.status, len(vast.history), vast.instances) == (0, 1, [])
    assert vast.key not in done.out + done.err and "127.0.0.1" not in done.out

    Rental.objects.update(phase="RELEASING", destroyed_at=None, watched=False)
    failed = [check.name for check in checks_of([], Experiment.objects.get(), {}) if check.state == "failed"]
    assert failed == steps[2:]


def test_a_machine_that_never_boots_ends_it_without_renting_for_each_check(selftest, vast, monkeypatch):
    monkeypatch.setattr("scheduler_app.backends.cloud.fleet.BOOT_SHARE", 0)
    monkeypatch.setattr("scheduler_app.actions.selftest.RENTAL_RESTARTS", 0)
    vast.faults.arm("never_boots", 100)
    done = selftest("cpu", "--backend", "vast", "--budget", 1)

    assert "passed" not in [state for name, state in done.states.items() if name.startswith("cpu/")]
    assert [done.states[f"vast/{name}"] for name in ("login", "watchdog", "listing")] == [
        "failed",
        "skipped",
        "passed",
    ]
    assert (done.status, done.states["cpu/speed"], vast.instances) == (1, "skipped", [])


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [case.name for case in CASES if case.needs_gpu])
def test_on_this_machines_gpu(selftest, name):
    if not (local.local_facts().gpus or torch.backends.mps.is_available()):
        pytest.skip("there is no GPU")
    done = selftest(name)
    if done.states[name] == "skipped":
        pytest.skip(done.details[name])
    assert done.states[name] == "passed", done.details[name]
