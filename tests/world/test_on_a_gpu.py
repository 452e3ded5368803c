"""The same programs with NCCL, on two workers that share one real GPU, beside torchrun on CPUs."""

import pytest
import torch

from tests.training import errors, exported, warnings
from tests.worker.test_cuda import needs_gpu
from tests.world.test_like_torchrun import EXACT, assert_same_course

pytestmark = [pytest.mark.gpu, pytest.mark.cold, needs_gpu]
PROGRAMS = ["ddp.py", "accelerated.py", "woven.py", "trainer.py", "lit.py"]


def run_on_the_gpu(programs, name, *flags, **settings):
    return programs.run([name], "gpu", *flags, variables=["CUDA_VISIBLE_DEVICES=0"], **settings)


def assert_same_numbers(ours, theirs):
    assert_same_course(ours, theirs)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-3, atol=1e-4)
    assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-3)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_what_torchrun_gives(programs, name):
    theirs = programs.under_torchrun(name, 2)

    run, ours = run_on_the_gpu(programs, name, **EXACT)

    assert (run.state, errors(run)) == ("FINISHED", [])
    assert_same_numbers(ours, theirs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_takes_the_same_course_with_overlap_and_compression(programs, name):
    theirs = programs.under_torchrun(name, 2)

    run, ours = run_on_the_gpu(programs, name, overlap="on", compress="int8", local_steps=4)

    assert (run.state, errors(run), warnings(run)) == ("FINISHED", [], [])
    assert_same_course(ours, theirs)
    if name == "ddp.py":
        torch.testing.assert_close(exported(run), ours.weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["trainer.py", "lit.py"])
def test_a_trainer_that_loses_a_worker_gives_the_same(programs, name):
    theirs = programs.under_torchrun(name, 2)

    run, ours = run_on_the_gpu(programs, name, "kill 1 at 17", min_nodes=2, keep_every=1, **EXACT)

    assert (run.state, len(errors(run))) == ("FINISHED", 1)
    assert_same_numbers(ours, theirs)
