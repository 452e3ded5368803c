"""Change, Resume and the dry run show what is then rented."""

import asyncio
import dataclasses
import html
import io
import re
from pathlib import Path

import pytest

from scheduler_app import actions
from scheduler_app.backends.cloud.choice import find_offers
from scheduler_app.backends.cloud.torch_builds import torch_needs
from scheduler_app.backends.cloud.vast import offers
from scheduler_app.errors import BadInput
from scheduler_app.management import dry_run
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.models import Coordinator, Experiment, JobRun, Rental
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.stored import to_stored
from tests.backends.cloud.conftest import Attempt
from tests.reports.stored import store
from tests.reports.test_rental_options import MEASURED

pytestmark = pytest.mark.django_db(transaction=True)
GPU = {"backend": "vast", "budget": 50, "nodes": 1}


def claimed():
    return Attempt(Coordinator.for_this_process(takes_queue=True))


def rent(attempt, position=0):
    return asyncio.run(attempt.fleet.renter.rent(position, [].append))


def agree(client, url, changes):
    """Returns the quote that the page showed."""
    page = client.post(url, changes).text
    [price] = re.findall('name="shown_hourly" value="(.*?)"', page)
    assert client.post(url, changes | {"shown_hourly": price}).status_code == 302
    return html.unescape(re.search('id="quote">(.*?)<', page)[1])


def test_growing_is_quoted_with_the_machine_that_is_held_and_keeps_it(vast, write_job, admin_client):
    actions.submit(actions.snapshot(write_job()), GPU, shown_hourly=0.30)
    first = rent(attempt := claimed())
    for offer in vast.offers.values():
        offer["dph_base"] /= 10 if offer["gpu_name"] == "RTX 5090" else 1
    offers._cache.clear()

    quote = agree(admin_client, f"/runs/{attempt.run}/set/", {"nodes": "2"})
    attempt.fleet.rentals.resize(2)
    second = rent(attempt, 1)

    hourly = f"${first.hourly + second.hourly:.2f} an hour"
    assert f"1 machine with RTX 5090, beside the 1 machine with RTX 4090 that it has: {hourly}" in quote
    assert second.offer["gpu_name"] == "RTX 5090"
    # Even a total that was shown too low is no fault of a host that charges what it offered.
    Experiment.objects.update(shown_hourly=0.1)
    assert not any(map(attempt.fleet.rentals.is_above_shown_price, (first, second)))
    Rental.objects.filter(pk=second.pk).update(hourly=2 * second.hourly)
    blamed = filter(attempt.fleet.rentals.is_above_shown_price, Rental.objects.all())
    assert list(blamed) == [second]

    with pytest.raises(BadInput, match=r"budget is too low for 30 machines.*beside the 2"):
        actions.steer(JobRun.objects.all(), {"nodes": 32, "budget": 1})


def test_a_resume_is_quoted_with_what_is_left_of_the_budget(start_vast, write_job, admin_client):
    vast = start_vast(price_factor=10)
    experiment = actions.submit(actions.snapshot(write_job()), GPU)
    actions.stop(runs := JobRun.objects.all())
    Rental.objects.create(experiment=experiment, cost_usd=50, phase="GONE")

    with pytest.raises(BadInput, match=r"needs a budget of at least 50\.\d\d, as \$50\.00 is spent"):
        actions.resume(runs, {"budget": 50.05})
    vast.credit = 0
    with pytest.raises(BadInput, match="too little credit"):
        actions.resume(runs, {"budget": 60})
    vast.credit = 100

    quote = agree(admin_client, f"/experiments/{experiment}/resume/", {"budget": "50.6"})
    assert "1 machine with RTX 3090" in quote and "The $0.60 left of $50.60" in quote
    assert rent(claimed()).offer["gpu_name"] == "RTX 3090"


def test_a_resume_that_finds_its_machine_needs_no_offer(vast, write_job, admin_client):
    actions.submit(actions.snapshot(write_job()), GPU)
    rent(attempt := claimed())
    attempt.run.let_go("FAILED")
    vast.offers.clear()
    offers._cache.clear()
    assert "no more machines, beside the 1" in agree(admin_client, f"/runs/{attempt.run}/resume/", {})


def test_a_dry_runs_headline_is_the_tables_row_for_the_gpu_that_would_be_rented(vast, write_job, monkeypatch):
    wanted = Settings(**GPU, rounds=100, local_steps=400, overlap="on", compress="int8")
    experiment = actions.submit(actions.snapshot(write_job()), GPU)
    experiment.dry_run_of = {"settings": to_stored(wanted.model_dump()), "runs": 1}
    tried = find_offers(wanted.model_copy(update={"gpu_type": "3090"}), at_least=1)[0]
    run = experiment.runs.get()
    Rental.objects.create(run=run, offer=dataclasses.asdict(tried), fed_at=1, phase="GONE")
    monkeypatch.setattr(dry_run, "measure", lambda run: MEASURED)

    figures = dry_run.report_dry_run(run, Screen(printed := io.StringIO()), Path("job.py"), {})

    print(printed.getvalue())
    [row] = [
        row
        for row in figures["options"]
        if (row["gpu_name"], row["nodes"], row["gpus"]) == ("RTX 4090", 1, 1)
    ]
    assert (figures["worst"]["cost_usd"], figures["worst"]["seconds"]) == (row["cost_usd"], row["seconds"])
    assert "scaled from the RTX 3090" in printed.getvalue()


def test_a_dry_run_names_one_machine_that_beats_those_that_were_asked_for(vast, write_job, monkeypatch):
    wanted = Settings(**GPU | {"nodes": 4}, rounds=2, local_steps=400, overlap="on", compress="int8")
    experiment = actions.submit(actions.snapshot(write_job()), GPU)
    experiment.dry_run_of = {"settings": to_stored(wanted.model_dump()), "runs": 1}
    run = experiment.runs.get()
    tried = find_offers(wanted, at_least=1)[0]
    Rental.objects.create(run=run, offer=dataclasses.asdict(tried), fed_at=1, phase="GONE")
    monkeypatch.setattr(dry_run, "measure", lambda run: MEASURED)

    figures = dry_run.report_dry_run(run, Screen(printed := io.StringIO()), Path("job.py"), {})

    assert figures["better_buy"]["machines"] == 1 and figures["better_buy"]["command"] in printed.getvalue()
    assert "One machine is" in printed.getvalue() and "measured on a small transformer" in printed.getvalue()


@pytest.mark.parametrize(
    ("dependencies", "image", "runs_on"),
    [
        ([], None, "V100 4090 5090 new-driver"),
        (["torch>=2.3", "numpy<2"], None, "V100 4090 5090 new-driver"),
        (["torch>=2.9"], None, "V100 4090 5090 new-driver"),
        (["torch==2.4.1"], None, "V100 4090"),
        (["Torch<2.8"], None, "V100 4090"),
        (["torch", "torchvision~=0.19.0"], None, "V100 4090"),
        (["torch==2.7.1+cu128"], None, "V100 4090 5090 new-driver"),
        (["torch==2.2.2; sys_platform == 'darwin'"], None, "V100 4090 5090 new-driver"),
        (["torch>=2.11"], None, "new-driver"),
        ([], "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel", "V100 4090"),
        (["torch>=2.8"], "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel", "V100 4090 5090 new-driver"),
    ],
)
def test_which_machines_a_torch_runs_on(dependencies, image, runs_on):
    machines = {"V100": (7.0, 12.8), "4090": (8.9, 12.8), "5090": (12.0, 12.8), "new-driver": (12.0, 13.0)}
    needs = torch_needs(Outline(dependencies=dependencies), Settings(**{"image": image} if image else {}))
    assert [name for name, machine in machines.items() if needs.runs_on(*machine)] == runs_on.split()


def test_a_pinned_torch_is_not_given_a_machine_that_cannot_run_it(vast, tmp_path):
    def submit(pin, **given):
        (script := tmp_path / "train.py").write_text(f'# /// script\n# dependencies = ["{pin}"]\n# ///\n')
        coordinator = Coordinator.for_this_process(takes_queue=False)
        actions.submit(actions.snapshot(script, []), GPU | given, coordinator=coordinator)
        return Attempt(coordinator)

    with pytest.raises(BadInput, match=r"torch==2\.4\.0 has no kernels for GPUs above"):
        submit("torch==2.4.0", gpu_type="5090")
    assert rent(submit("torch==2.4.0", gpu_type="5090,3060")).offer["gpu_name"] == "RTX 3060"
    assert rent(submit("torch>=2.11")).offer["cuda"] == 13.0


def test_a_refused_change_keeps_what_was_typed_and_a_rate_comes_back_from_0(write_job, admin_client):
    run = actions.submit(actions.snapshot(write_job()), {"nodes": 1}).runs.get()
    page = admin_client.post(f"/runs/{run}/set/", {"rounds": "many", "lr": "0.5"}).text
    assert re.search('name="rounds" value="many".*aria-invalid', page) and 'name="lr" value="0.5"' in page

    for rate in (0, 0.5):
        admin_client.post(f"/runs/{run}/set/", {"lr": rate})
        assert JobRun.objects.get().spec.lr == rate


def test_a_refused_resume_keeps_what_was_typed_and_ticked(admin_client):
    experiment = store({}, {}, state="KILLED")
    given = {"nodes": "<b>", "lr": "0.5", "runs": f"{experiment}.2"}
    page = admin_client.post(f"/experiments/{experiment}/resume/", given).text
    assert 'name="nodes" value="&lt;b&gt;"' in page and 'name="lr" value="0.5"' in page
    assert f'name="runs" value="{experiment}.2"' in page
