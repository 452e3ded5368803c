"""A live run's workers, rate and length are changed."""

import pytest

from scheduler_app import actions
from scheduler_app.backends.inventory import SeatedFleet
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from tests.engine.test_seeing import lines
from tests.support import until
from tests.training import errors, exported, in_background, journal, resume, source, tools, warnings

COUNTING = """
    def make_model():
        return nn.ParameterList([torch.zeros(32768)])

    def make_data():
        return torch.utils.data.TensorDataset(torch.arange(10**6))

    def compute_loss(model, batch, rank, lr, rh_run):
        note(rank=rank, pid=os.getpid(), row=batch[0].item(), lr=lr, step=rh_run.step)
        time.sleep(0.01)
        return -model[0].sum()

    def evaluate(): return {}
"""


@pytest.mark.parametrize("overlap", ["off", "on"])
def test_workers_come_and_go_and_the_rate_and_length_change_with_no_restart(
    transactional_db, write_job, tmp_path, overlap
):
    settings = {"nodes": 1, "rounds": 10**6, "local_steps": 8, "batch_size": 1, "lr": 1, "cpus": 0.1}
    with in_background(write_job(source(tools(tmp_path), COUNTING)), overlap=overlap, **settings) as run:
        runs = JobRun.named(run.label)
        until(run.rounds.exists)
        actions.steer(runs, {"nodes": 3})
        until(run.rounds.filter(survivors=3).exists)
        actions.steer(runs, {"nodes": 2, "lr": 0.25})
        until(lambda: run.seats.count() == 2 and journal(tmp_path)[-1]["lr"] == 0.25)
        with pytest.raises(BadInput, match="Give a higher total"):
            actions.steer(runs, {"rounds": 1})
        actions.steer(runs, {"rounds": (rounds := runs.get().rounds_done + 40)})

    entries = journal(tmp_path)
    assert (run.state, errors(run), run.attempt, run.rounds_done >= rounds) == ("FINISHED", [], 1, True)
    assert [worker.state for worker in run.workers.all()] == ["FINISHED"] * 3
    assert len({entry["pid"] for entry in entries}) == 3
    assert "Changed nodes from 3 to 2, lr from 1 to 0.25." in warnings(run)
    assert run.metrics.filter(name="train/lr").latest("round").value == pytest.approx(0.25)
    assert list(dict.fromkeys(lines(run, "lr/0")[0].values())) == [1, 0.25]
    if overlap == "off":
        assert len({entry["row"] for entry in entries}) == len(entries)
        assert exported(run)["0"][0] == pytest.approx(
            sum(entry["lr"] for entry in entries if not entry["rank"])
        )
    run = resume(run, rounds=run.rounds_done + 1)
    assert (journal(tmp_path)[-1]["lr"], run.rounds.last().workers) == (0.25, 2)


def test_a_run_that_is_made_longer_in_its_last_round_goes_on(transactional_db, write_job, tmp_path):
    code = source(tools(tmp_path), "def after_step(): once('stepped'), wait_for('go')")
    with in_background(write_job(code), nodes=1, rounds=1, local_steps=1) as run:
        until((tmp_path / "stepped").exists)
        actions.steer(JobRun.named(run.label), {"rounds": 2})
        (tmp_path / "go").touch()

    assert (run.state, run.rounds_done) == ("FINISHED", 2)
    with pytest.raises(BadInput, match="It has ended"):
        actions.steer(JobRun.named(run.label), {"rounds": 3})


def test_workers_that_are_asked_for_and_taken_back_within_a_round_hold_no_room(
    transactional_db, write_job, tmp_path, monkeypatch
):
    sizes, resize = [], SeatedFleet.resize
    monkeypatch.setattr(SeatedFleet, "resize", lambda self, nodes: sizes.append(nodes) or resize(self, nodes))
    code = source(tools(tmp_path), "def after_step(): once('stepped'), wait_for('go')")
    with in_background(write_job(code), nodes=1, rounds=1, local_steps=1, cpus=0.1) as run:
        until((tmp_path / "stepped").exists)
        runs = JobRun.named(run.label)
        actions.steer(runs, {"nodes": 3})
        until(lambda: sizes == [3])
        actions.steer(runs, {"nodes": 1})
        until(lambda: run.seats.count() == 1)
        (tmp_path / "go").touch()


def test_a_worker_that_joins_after_a_change_of_lr_has_the_same_rates(transactional_db, write_job):
    code = """
        def make_optimizer(model, lr):
            first, *rest = model.parameters()
            return torch.optim.SGD([{"params": [first], "lr": 0.01}, {"params": rest}], lr)
    """
    settings = {"nodes": 1, "rounds": 10**6, "cpus": 0.1, "sweep": {"lr": [0.1]}}
    with in_background(write_job(code), **settings) as run:
        until(run.rounds.exists)
        actions.steer(runs := JobRun.named(run.label), {"nodes": 2, "lr": 0.05})
        shared = until(run.rounds.filter(survivors=2).first)
        actions.stop(runs)

    assert run.metrics.get(name="train/lr", round=shared.number).value == pytest.approx(0.005)
    assert run.params["lr"] == 0.05


def test_nodes_cannot_go_below_min_nodes(transactional_db, write_job):
    given = {"nodes": 3, "min_nodes": 2}
    run = actions.submit(actions.snapshot(write_job(source())), given).runs.get()

    with pytest.raises(BadInput, match=r"needs 2 workers \(min-nodes\)"):
        actions.steer(JobRun.named(run.label), {"nodes": 1})
    [changed] = actions.steer(JobRun.named(run.label), {"nodes": 2})

    assert (changed.spec.nodes, changed.spec.min_nodes) == (2, 2)
