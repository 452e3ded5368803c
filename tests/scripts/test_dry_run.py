"""`run --dry-run` cuts a script off after a few steps, and projects the rest."""

import pytest

from scheduler_app.history.runs import unrecorded
from scheduler_app.models import Ending, JobRun
from scheduler_app.models.history import Case
from tests.commands.conftest import command  # noqa: F401
from tests.scripts.test_extending import BESIDE_A_TRAINER, TRAINERS
from tests.training import source, tools

pytestmark = pytest.mark.django_db(transaction=True)

MODEL = """
    import torch, roundhouse
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    Path("mine.txt").write_text("spoilt")

    def step():
        model(torch.ones(3)).backward()
        optimizer.step()
"""
BY_EPOCHS = """
    run = roundhouse.join(model, optimizer)
    for epoch in run.epochs(10**6):
        for _ in run.shard(range(8)):
            step()
"""
BY_STEPS = """
    run = roundhouse.join(model, optimizer)
    for _ in range(run.step, int(sys.argv[1])):
        step()
"""
ENDLESS = """
    while True:
        step()
"""
WRAPPED = """
    torch.distributed.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(model)
"""


@pytest.fixture
def dry_run(command, tmp_path):  # noqa: F811
    def tried(*parts, words=("train.py",), flags=()):
        (tmp_path / "train.py").write_text(source(tools(tmp_path), *parts))
        (tmp_path / "mine.txt").write_text("mine")
        done = command("run", "--dry-run", "--json", "--nodes", 4, "--cpus", 0.1, *flags, *words)
        print(done.err)
        assert (done.status, (tmp_path / "mine.txt").read_text()) == (0, "mine")
        assert not (Case.objects.exists() or unrecorded().exists() or Ending.objects.exists())
        return done.document["dry_run"], done.err

    return tried


def steps_in(figures):
    return round(figures["best"]["spent"]["train"] / figures["measured"]["step_seconds"])


def test_workers_share_a_scripts_epochs(dry_run, command):  # noqa: F811
    figures, said = dry_run(MODEL, BY_EPOCHS)

    assert (steps_in(figures), figures["measured"]["parameters"]) == (2 * 10**6, 4)
    assert "2,000,000 steps on 4 workers, which share the epochs of 8,000,000 steps" in said
    assert "evaluations, saves and ending were not run" in said and "length" not in str(figures["unknown"])
    assert [merged.steps for merged in JobRun.objects.get().rounds.all()] == [5] * 3
    assert "is a dry run" in command("resume", JobRun.objects.get(), "--", "--more").err


@pytest.mark.parametrize("steps", [3, 5000])
def test_a_script_that_counts_steps_takes_them_on_each_worker(dry_run, steps):
    figures, _ = dry_run(MODEL, BY_STEPS, words=["train.py", "--", steps])

    assert (steps_in(figures), len(figures["unknown"])) == (steps, steps > 15)


def test_a_trainer_tells_its_length(dry_run):
    figures, _ = dry_run(BESIDE_A_TRAINER, TRAINERS["lightning"], words=["train.py", "--", 400])

    assert (figures["steps_on_one_worker"], steps_in(figures)) == (2000, 500)


def test_a_command_of_unknown_length_gets_figures_for_a_thousand_steps(dry_run):
    figures, said = dry_run(MODEL, WRAPPED, ENDLESS, words=["--", "python", "train.py"])

    assert (figures["steps_on_one_worker"], steps_in(figures)) == (None, 1000)
    assert "Each 1,000 steps" in said and "Whole run" not in said and "does not tell it" in said


def test_a_script_that_never_joins_is_timed_and_told_that_it_has_one_worker(dry_run):
    figures, said = dry_run(MODEL, ENDLESS)

    assert (figures["measured"]["parameters"], steps_in(figures)) == (4, 1000)
    assert "1,000 steps on 1 worker" in said and "would fail there" in said


def test_a_program_that_takes_no_steps_is_cut_off(dry_run):
    figures, said = dry_run("while True:\n    print(time.sleep(0.05))", flags=["--stall-timeout", 2])

    assert figures["measured"] is None and "raise stall-timeout" in said
