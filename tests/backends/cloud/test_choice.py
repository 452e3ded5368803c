"""Which machines are rented: by speed for the dollar, with what the job needs."""

import asyncio
import dataclasses
import itertools
import random

import pytest

from scheduler_app import actions
from scheduler_app.actions import renting
from scheduler_app.actions.submission import warnings_of
from scheduler_app.backends.cloud import job_needs
from scheduler_app.backends.cloud.choice import choose
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.database import db
from scheduler_app.models import Experiment, JobRun, Rental
from scheduler_app.spec.project import COMMAND
from scheduler_app.spec.settings import Settings
from tests.backends.cloud.conftest import Attempt, nothing_open, reconcile_until, reconciling

pytestmark = pytest.mark.django_db(transaction=True)


def offer(speed, price):
    blank = dict.fromkeys((field.name for field in dataclasses.fields(Offer)), 0)
    return Offer(**blank | {"speed": speed, "all_in": price})


def worth(machines):
    return min(machine.speed for machine in machines) / sum(machine.all_in for machine in machines)


def test_the_choice_is_the_best_of_all_combinations():
    draw = random.Random(0).uniform
    for held in [0, 1] * 20:
        offers, beside = ([offer(draw(10, 99), draw(0.1, 1)) for _ in range(count)] for count in (8, held))
        best = max(worth([*trio, *beside]) for trio in itertools.combinations(offers, 3))
        assert worth(choose(offers, Settings(), 3, beside=beside) + beside) == pytest.approx(best)


def test_a_better_buy_that_cannot_be_paid_for_is_passed_over():
    cheap, fair, best = offer(10, 0.1), offer(40, 0.2), offer(400, 1)
    for limit, chosen in ((1, best), (0.5, fair), (0, cheap)):
        can_pay = lambda offers, limit=limit: offers[0].all_in <= limit  # noqa: E731
        assert choose([cheap, fair, best], Settings(), 1, can_pay=can_pay) == [chosen]


def test_without_a_gpu_type_the_memory_of_an_earlier_run_is_asked_for(vast, submit):
    submit(gpus=1, batch_size=64)
    run = JobRun.objects.get()
    run.workers.create(rank=0, environment={"device": "cuda"}, peak_memory=35 << 30)

    def rented(**given):
        return renting.search(Settings(nodes=1, **given), job=run.experiment.job)[1].chosen[0].gpus

    assert (rented(batch_size=64), rented(batch_size=8)) == ("H100 SXM", "RTX 4090")
    asyncio.run(Attempt(run.owner).fleet.renter.rent(0, [].append))
    assert Rental.objects.get().offer["gpu_name"] == "H100 SXM"


async def test_a_sweep_of_gpu_types_is_priced_by_its_dearest_and_keeps_no_machine_of_another(vast, submit):
    coordinator = await db(submit, sweep={"gpu-type": [3060, "T4"]})
    runs = await db(lambda: [run.spec for run in JobRun.objects.all()])
    assert [offer.gpus for offer in (await db(renting.search, *runs))[1].chosen] == ["Tesla T4"]
    async with reconciling():
        for _ in runs:
            async with await db(Attempt, coordinator) as run:
                await run.place()
    await reconcile_until(nothing_open)
    assert [instance.offer["gpu_name"] for instance in vast.history] == ["RTX 3060", "Tesla T4"]


def test_paths_that_only_this_machine_has_are_warned_of(vast, write_job, tmp_path, admin_user):
    code = f"""
        def prepare(more="data/x.csv"):
            open({str(tmp_path)!r}), open("/Users/ann/train.csv"), open("/dev/null"), "/".join("/scratch/out")
            torch.compile(more)
    """
    job = actions.snapshot(write_job(code))
    given = {"backend": "vast", "budget": 5, "params": {"more": "../more.csv"}}

    def warned(given, **who):
        return [
            text.partition(", which no rented")[0] for text in warnings_of(actions.submit(job, given, **who))
        ]

    settings, here, personal = warned(given)
    assert (settings, here) == ("The settings name ../more.csv", f"tiny.py, line 17 names {tmp_path}")
    # A user of the server learns nothing of its disk.
    assert warned(given, user=admin_user) == [settings, personal]
    assert not warned({"params": given["params"]})
    of_script = Settings(args=["--out", "../models"])
    assert len(job_needs.path_warnings(job, of_script, may_look=False)) == 1
    assert job_needs.may_compile(job) and not job_needs.may_compile(actions.snapshot(write_job()))
    assert Experiment.objects.count() == 3


@pytest.mark.parametrize(("args", "entry"), [([], None), (["python", "src/train.py"], COMMAND)])
def test_paths_in_far_corners_of_a_project_are_not_warned_of(tmp_path, monkeypatch, args, entry):
    project = tmp_path / "project"
    for name in ("src/train.py", "src/config.py", "tests/test_io.py"):
        (project / name).parent.mkdir(exist_ok=True, parents=True)
        (project / name).write_text(f"print('/home/ann/{name}')")
    (project / "pyproject.toml").write_text("")
    monkeypatch.chdir(project)
    job = actions.snapshot(project if entry == COMMAND else project / "src/train.py", args, entry=entry)

    warned = job_needs.path_warnings(job, Settings(args=args), may_look=False)

    assert sorted(text.partition(",")[0] for text in warned) == ["src/config.py", "src/train.py"]
