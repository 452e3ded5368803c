"""Runs that merge on a node, over real OpenSSH. Where each weight has a constant gradient, a step that is
lost or counted twice shows in it.
"""

import asyncio

import torch

from scheduler_app.engine.depots.depot import Depot
from tests.scripts.conftest import script  # noqa: F401
from tests.support import until
from tests.training import errors, exported, in_background, printed, resume, source, tools, warnings

ON_NODE = {"backend": "inventory", "merge_on": "node", "cpus": 0.1}
VARIED_MODEL = """
    def make_model():
        first = nn.Linear(4, 16).requires_grad_(False)
        return nn.Sequential(first, nn.Linear(16, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 3))
"""
SLOPES = """
    SLOPES = torch.linspace(1, 2, 40_000)

    def make_model():
        return nn.ParameterList([torch.zeros(len(SLOPES)), nn.Parameter(torch.ones(3), False)])

    def compute_loss(model):
        return -(model[0] * SLOPES).sum()

    def evaluate(model):
        return {"first": model[0][0]}

    def after_step(rh_run):
        for step in HELD:
            if rh_run.step >= step:
                once(f"at {step}")
                wait_for(f"go on from {step}")
"""
COUNTING = {
    "lr": 1,
    "steps": 96,
    "local_steps": 8,
    "strategy": "average",
    "compress": "int8",
    "overlap": "on",
}


def assert_took(steps, weights):
    torch.testing.assert_close(weights, steps * torch.linspace(1, 2, len(weights)), rtol=0.002, atol=0)


def slow_home_line(monkeypatch, may_pass):
    """Each download waits for that, or for its depot's loss, and then a little longer."""

    async def download(self, *arguments, honest=Depot.download):
        while not (may_pass() or self.lost.is_set()):
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.5)
        return await honest(self, *arguments)

    monkeypatch.setattr(Depot, "download", download)


def said(run, words):
    return [text for text in warnings(run) if words in text]


def test_it_gives_what_the_coordinator_gives_and_leaves_nothing(machines, train):
    machines.add(2)
    method = {"compress": "int4", "overlap": "off", "strategy": "diloco", "best": "accuracy:max"}
    method |= {"keep_every": 2, "rounds": 5, "eval_every": 1}
    theirs = train(VARIED_MODEL, **method, cpus=0.1)

    run = train(VARIED_MODEL, **method, **ON_NODE)

    assert (run.state, errors(run), len(said(run, " merges: "))) == ("FINISHED", [], 1)
    for which in ({}, {"best": True}, {"round": 1}):
        torch.testing.assert_close(exported(run, **which), exported(theirs, **which), rtol=0, atol=0)
    assert run.result == theirs.result
    machines.assert_nothing_is_left()

    run, theirs = resume(run, rounds=7), resume(theirs, rounds=7)

    assert (run.state, len(said(run, "Sending the checkpoint to"))) == ("FINISHED", 1)
    torch.testing.assert_close(
        exported(run), exported(theirs), rtol=0, atol=2e-3
    )  # momentum comes home compressed


def test_each_step_counts_once_when_a_depot_and_then_a_merging_machine_is_lost(
    machines, write_job, tmp_path, monkeypatch
):
    slow_home_line(monkeypatch, lambda: (tmp_path / "at 61").exists())
    machines.add(3)
    job = write_job(source(tools(tmp_path), "HELD = (29, 61)", SLOPES))
    with in_background(job, nodes=3, **COUNTING, **ON_NODE) as run:
        until((tmp_path / "at 29").exists)
        _, depot = machines.merging()
        depot.suspend()  # so that it dies with updates that it has not merged
        [folder] = machines.depots()
        (tmp_path / "go on from 29").touch()
        until(lambda: len(list(folder.glob("in-*"))) > 3)
        depot.kill()
        folder.rename(tmp_path / "lost")  # Its doors may still be writing, so it cannot be removed.
        until((tmp_path / "at 61").exists)
        server, _ = machines.merging()
        server.stop()
        (tmp_path / "go on from 61").touch()

    assert (run.state, len(said(run, "has taken over")), run.attempt) == ("FINISHED", 2, 1), warnings(run)
    assert not said(run, "checkpoint of step")
    assert_took(96, exported(run)["0"])
    assert run.result["first"] == exported(run)["0"][0]
    assert exported(run)["1"].tolist() == [1, 1, 1]  # frozen, and not yet home when its depot was lost


def test_the_coordinator_takes_a_script_over_when_its_nodes_are_split(machines, script, settings):  # noqa: F811
    settings.ROUNDHOUSE_LINK_TIMEOUT = 20
    machines.add(2)
    code = """
        import roundhouse, torch

        model = torch.nn.ParameterList([torch.zeros(40_000)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        run = roundhouse.join(model, optimizer)
        print("starts at", run.step)
        while run.step < 64:
            optimizer.zero_grad()
            (-model[0] * torch.linspace(1, 2, 40_000)).sum().backward()
            optimizer.step()
            if run.step == 21:
                torch.save(model.state_dict(), "early.pt")
            if run.step == 37:
                once("at 37")
                wait_for("go on")
        run.finish()
    """
    method = {name: COUNTING[name] for name in ("local_steps", "strategy", "compress", "overlap")}
    with script.started(code, nodes=2, **method, **ON_NODE) as run:
        until((script.scratch / "at 37").exists)
        machines.split()
        (script.scratch / "go on").touch()

    [text] = said(run, "cannot reach")
    assert "(No route to host). The coordinator merges from here on" in text and "10.0.0.7" not in text
    assert (run.state, printed(run).count("starts at")) == ("FINISHED", 2)
    assert_took(64, exported(run)["0"])
    assert_took(21, torch.load(run.files_folder / "early.pt")["0"])
    machines.assert_nothing_is_left()


def test_the_coordinator_merges_where_nodes_cannot_reach_each_other(machines, train):
    machines.add(2)
    machines.split()

    run = train(**ON_NODE)

    assert (run.state, errors(run)) == ("FINISHED", [])
    assert said(run, "The coordinator merges, since no node can: worker")
    machines.assert_nothing_is_left()


def test_a_script_ends_with_its_checkpoint_home_although_worker_0_died_as_it_sent_a_state(
    machines,
    script,  # noqa: F811
    monkeypatch,
    settings,
):
    settings.ROUNDHOUSE_LINK_TIMEOUT = 600  # so that a wait for the rest of that state would outlast the test
    slow_home_line(monkeypatch, lambda: True)
    machines.add(2)
    code = """
        import roundhouse, torch

        def dying(name):
            yield b"x"
            os.kill(os.getpid(), signal.SIGKILL)

        model = torch.nn.ParameterList([torch.zeros(400)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        run = roundhouse.join(model, optimizer)
        if run.rank == 0 and once():
            run.states.contents = dying
        while run.step < 16:
            optimizer.zero_grad()
            (-model[0] * torch.linspace(1, 2, 400)).sum().backward()
            optimizer.step()
        run.finish()
    """
    run = script(code, nodes=2, local_steps=4, strategy="average", **ON_NODE)

    assert (run.state, len(errors(run)), said(run, "was lost")) == ("FINISHED", 1, [])
    assert_took(16, exported(run)["0"])
    assert run.checkpoints[0]["state"] and run.checkpoints[0]["steps"] == 16
