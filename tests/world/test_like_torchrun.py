"""Programs that know nothing of us, beside themselves under torchrun."""

import pytest
import torch

from scheduler_app.reports.figures import step_store
from tests.training import errors, exported, warnings

EXACT = {"local_steps": 1, "strategy": "average", "compress": "none", "overlap": "off"}


def assert_same_course(ours, theirs):
    """The rows, rates, stops and files."""
    assert ours.steps == theirs.steps
    assert ours.names == theirs.names


def assert_same_results(run, ours, theirs):
    assert (run.state, errors(run)) == ("FINISHED", [])
    assert_same_course(ours, theirs)
    torch.testing.assert_close(ours.weights, theirs.weights)
    assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-5)


def test_a_ddp_program_exactly_and_with_the_defaults(programs):
    theirs = programs.under_torchrun("ddp.py", 2)

    run, ours = programs.run(["ddp.py"], **EXACT)
    assert_same_results(run, ours, theirs)

    run, ours = programs.run(["ddp.py"])
    assert (run.state, warnings(run)) == ("FINISHED", [])
    assert_same_course(ours, theirs)
    torch.testing.assert_close(exported(run), ours.weights, rtol=0, atol=0)
    for name in ("train/loss", "lr/0"):
        assert step_store.mean(step_store.read(run, name))[0].tolist() == list(range(1, 37))
    assert step_store.read(run, "grad_norm")["low"].min() > 0
    assert sum(round.samples for round in run.rounds.all()) == 3 * 48


def test_two_processes_a_worker_that_a_shell_script_starts_after_its_own_steps(programs):
    theirs = programs.under_torchrun("ddp.py", 4)
    shell = 'export PYTHONPATH=.; echo >> "$SCRATCH/prepared"; python ddp.py'

    run, ours = programs.run(["sh", "-c", shell], procs=2, **EXACT)

    assert_same_results(run, ours, theirs)
    assert (ours.scratch / "prepared").read_text() == "\n\n"


@pytest.mark.parametrize("name", ["accelerated.py", "woven.py"])
def test_a_loop_of_a_frameworks(programs, name):
    theirs = programs.under_torchrun(name, 2)

    run, ours = programs.run([name], **EXACT)

    assert_same_results(run, ours, theirs)


@pytest.mark.parametrize("name", ["trainer.py", "lit.py"])
def test_a_trainer_that_stops_early_and_goes_back_to_its_best_although_it_loses_a_worker(programs, name):
    theirs = programs.under_torchrun(name, 2)

    run, ours = programs.run([name], "kill 1 at 17", min_nodes=2, keep_every=1, **EXACT)

    assert (run.state, len(errors(run))) == ("FINISHED", 1)
    assert any(text.startswith("All workers start again from step 1") for text in warnings(run))
    assert_same_course(ours, theirs)
    torch.testing.assert_close(ours.weights, theirs.weights)
    assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-5)
