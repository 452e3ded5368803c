"""A script that is killed, or stopped and resumed, ends as if it had not been."""

import json

import pytest
import torch

from scheduler_app import actions
from scheduler_app.models import JobRun
from scheduler_app.reports.run.losses import losses_of
from tests.support import ROOT, run_python, until
from tests.training import exported, journal, resume, warnings

KILLING = """
    def kill_once(name, condition=True):
        if condition and "disturbed" in sys.argv and once(name):
            os.kill(os.getpid(), signal.SIGKILL)
"""

# Only `best` is given to keep. The average, the plateau scheduler and the function's variables are found.
BY_EPOCHS = """
    import copy, torch, roundhouse
    from torch import nn
    from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

    def main():
        torch.manual_seed(0)
        inputs = torch.randn(96, 4)
        whole = torch.utils.data.DataLoader(inputs, 4, shuffle=True)
        model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Linear(16, 1))
        average = copy.deepcopy(model)
        first, last = (torch.optim.Adam(layer.parameters(), 0.05) for layer in (model[0], model[2]))
        cosine = CosineAnnealingLR(last, 6 * len(whole))
        plateau = ReduceLROnPlateau(first, patience=0, threshold=0.9)
        run = roundhouse.join(model, first, last, cosine)
        loader, best = run.shard(whole), {"loss": 9.0}
        run.keep(best=best)
        history, waited = [], 0
        os.makedirs(out := f"runs/{time.time_ns()}")
        table = open(f"{out}/table.csv", "w")
        Path("log.txt").write_text("epoch\\n")
        for epoch in run.epochs(6):
            total = indices = 0
            model.train()
            for index, rows in enumerate(loader):
                kill_once("in an epoch", run.rank == 0 and run.step == 17)
                loss = (model(rows) - rows.sum(1, keepdim=True)).square().mean()
                first.zero_grad(), last.zero_grad(), loss.backward()
                first.step(), last.step(), cosine.step()
                total, indices = total + loss.item(), indices + index
                for ours, theirs in zip(average.parameters(), model.parameters()):
                    ours.data.lerp_(theirs.data, 0.1)
            model.eval()
            with torch.no_grad():
                score = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().item()
            print(epoch, file=table)
            with open("log.txt", "a") as log:
                print(epoch, file=log)
            Path(out, f"{epoch}.txt").touch()
            kill_once("in a validation", run.rank == 0 and epoch == 3)
            plateau.step(score)
            rates = [optimizer.param_groups[0]["lr"] for optimizer in (first, last)]
            waited = 0 if score < best["loss"] else waited + 1
            history.append(dict(total=total, indices=indices, score=score, rates=rates, waited=waited))
            if run.rank == 0:
                torch.save(model.state_dict(), f"epoch-{epoch}.pt")
                if score < best["loss"]:
                    torch.save(model.state_dict(), "best.pt")
            best["loss"] = min(score, best["loss"])
        kill_once("after the training", run.rank == 0)
        if run.rank == 0:
            torch.save(average.state_dict(), "average.pt")
            Path("history.json").write_text(json.dumps(history))
            note(loss=loss.item())

    main()
"""


def saved(run):
    return {path.name: torch.load(path) for path in run.files_folder.glob("*.pt")}


def test_worker_0_is_killed_three_times_and_the_files_rates_and_decisions_are_an_undisturbed_runs(
    script, tmp_path
):
    calm = script(KILLING, BY_EPOCHS, nodes=2, local_steps=4)
    run = script(KILLING, BY_EPOCHS, nodes=2, local_steps=4, args=["disturbed"])
    run_python(script.path, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, stderr=None).check_returncode()

    assert (run.state, run.message, str(run.extent)) == ("FINISHED", "", "72/72 steps")
    assert run.workers.filter(rank=0).count() == 4
    assert len(saved(run)) == 8
    torch.testing.assert_close(saved(run), saved(calm), rtol=0, atol=0)
    torch.testing.assert_close(saved(run)["epoch-5.pt"], exported(run), rtol=0, atol=0)
    history, undisturbed, alone = (
        json.loads((folder / "history.json").read_text())
        for folder in (run.files_folder, calm.files_folder, tmp_path)
    )
    assert history == undisturbed and journal(tmp_path)[0] == journal(tmp_path)[1]
    assert [epoch["rates"][1] for epoch in history] == pytest.approx([epoch["rates"][1] for epoch in alone])
    out = max(run.files_folder.glob("runs/*"))
    assert (out / "table.csv").read_text().split() == [*"012345"] and len(list(out.glob("*.txt"))) == 6
    assert (run.files_folder / "log.txt").read_text().split() == ["epoch", *"012345"]
    assert history[-1]["rates"][0] < 0.05 and history[-1]["rates"][1] == pytest.approx(0)


# Each step adds 1 to every weight, and to the weight of its row.
BY_STEPS = """
    import torch, roundhouse

    model = torch.nn.ParameterDict({"rows": torch.zeros(160), "w": torch.zeros(8, 4096)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    run = roundhouse.join(model, optimizer)
    batches = iter(run.shard(torch.utils.data.DataLoader(range(160), shuffle=True)))
    step = run.step
    saves = 0
    while True:
        if run.rank == 0 and step % 25 == 0:
            saves += 1
            torch.save(model.state_dict(), f"{step}.pt")
        if step == 80:
            break
        kill_once("worker 0", run.rank == 0 and step == 38)
        if step == 60:
            once(f"held-{run.rank}")
        while step >= 60 and not (SCRATCH / "go").exists() and step == 70:
            time.sleep(0.01)
        optimizer.zero_grad()
        (-model["w"].sum() - model["rows"][next(batches)].sum()).backward()
        optimizer.step()
        step += 1
    if run.rank == 0:
        torch.save(model.state_dict(), "last.pt")
        note(saves=saves)
"""


def test_with_overlap_every_save_has_its_own_steps_merge_through_a_kill_a_stop_and_a_resume(script, tmp_path):
    settings = {"nodes": 2, "local_steps": 16, "overlap": "on", "compress": "int8", "strategy": "average"}
    with script.started(KILLING, BY_STEPS, args=["disturbed"], **settings) as run:
        until((tmp_path / "held-0").exists)
        actions.stop(JobRun.named(run.label))
    (tmp_path / "go").touch()
    run = resume(run)

    assert (run.state, run.message, journal(tmp_path)) == ("FINISHED", "", [{"saves": 4}])
    steps = {name: (model["w"].min().item(), model["w"].max().item()) for name, model in saved(run).items()}
    expected = {f"{name}.pt": step for name, step in {0: 0, 25: 25, 50: 50, 75: 75, "last": 80}.items()}
    assert steps == {name: pytest.approx((step, step), abs=0.2) for name, step in expected.items()}
    torch.testing.assert_close(saved(run)["last.pt"], exported(run), rtol=0, atol=0)
    assert exported(run)["rows"].min() > 0


@pytest.mark.parametrize("procs", [1, 2])
def test_a_lent_average_is_not_merged_and_masked_weights_are(script, tmp_path, procs):
    loop = """
        import torch, roundhouse

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w, self.unused = (torch.nn.Parameter(torch.zeros(3)) for _ in range(2))

            def forward(self, half):
                return -2 * self.w[half] - self.w[2]

        model = wrapped = Model()
        if int(sys.argv[1]) > 1:
            torch.distributed.init_process_group("gloo")
            wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run = roundhouse.join(wrapped, optimizer)
        half = 2 * run.rank // run.world_size
        for epoch in run.epochs(2):
            for _ in range(7):
                optimizer.zero_grad(), wrapped(half).backward(), optimizer.step()
                if epoch:
                    model.w.data[2] = 0
            if run.rank == 0 and epoch == 0:
                own = model.w.detach().clone()
                model.w.data.fill_(-100)
                torch.save(model.state_dict(), "lent.pt")
                model.w.data.copy_(own)
            if run.rank == 0:
                torch.save(model.state_dict(), f"{epoch}.pt")
            else:
                note(epoch=epoch, w=model.state_dict()["w"][:2].tolist())
        run.rank or note(epoch=1, w=model.w[:2].tolist())
    """
    run = script(loop, local_steps=100, strategy="average", nodes=2, procs=procs, args=[str(procs)])

    weights = {name: model["w"][:2].tolist() for name, model in saved(run).items()}
    assert weights == {"lent.pt": [-100, -100], "0.pt": [7, 7], "1.pt": [14, 14]}
    assert {(seen["epoch"], *seen["w"]) for seen in journal(tmp_path)} == {(0, 7, 7), (1, 14, 14)}


@pytest.mark.parametrize("overlap", ["on", "off"])
def test_a_worker_that_is_ahead_of_a_save_counts_up_to_it_and_for_the_rest_later(script, overlap):
    loop = """
        import torch, roundhouse

        model = torch.nn.ParameterDict({"w": torch.zeros(4096, 2, 4)})
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run = roundhouse.join(model, optimizer)
        for epoch in run.epochs(4):
            for _ in range(5):
                optimizer.zero_grad(), (-model["w"][:, run.rank, epoch].sum()).backward(), optimizer.step()
                run.rank and run.step == 8 and once("ahead")
            if run.rank == 0:
                wait_for("ahead")
                torch.save(model.state_dict(), f"{epoch}.pt")
    """
    run = script(loop, nodes=2, local_steps=32, overlap=overlap, strategy="average")

    for epoch in range(4):
        by_worker = saved(run)[f"{epoch}.pt"]["w"].sum(2)
        torch.testing.assert_close(by_worker, torch.full([4096, 2], 2.5 * (epoch + 1)))
    torch.testing.assert_close(exported(run)["w"], torch.full([4096, 2, 4], 2.5))


@pytest.mark.parametrize("overlap", ["on", "off"])
def test_what_a_script_changes_between_a_look_and_its_save_stays(script, overlap):
    loop = """
        import torch, roundhouse
        from torch import nn

        inputs = torch.randn(64, 128) + 5
        model = nn.Sequential(nn.BatchNorm1d(128, momentum=0.01), nn.Linear(128, 256), nn.Linear(256, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run = roundhouse.join(model, optimizer)
        for epoch in run.epochs(1):
            for rows in inputs.split(8):
                optimizer.zero_grad(), model(rows).square().mean().backward(), optimizer.step()
            torch.optim.swa_utils.update_bn([inputs], model)
            model[2].weight.data[0, ::2] = 0
            run.rank or torch.save(model.state_dict(), "within.pt")
        run.rank or torch.save(model.state_dict(), "after.pt")
    """
    run = script(loop, nodes=2, compress="int8", overlap=overlap, local_steps=16)

    assert len(saved(run)) == 2
    for model in saved(run).values():
        assert model["0.running_mean"].mean() == pytest.approx(5, abs=0.1)
        assert (model["2.weight"] == 0).sum() == 128
    assert torch.equal(saved(run)["after.pt"]["1.weight"], exported(run)["1.weight"])


SHARES = """
    import torch, roundhouse

    model = torch.nn.ParameterDict({"rows": torch.zeros(2, 60)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2)
    run = roundhouse.join(model, optimizer)
    loader = run.shard(torch.utils.data.DataLoader(range(60)))
    for epoch in range(2):
        for rows in loader:
            disturb()
            optimizer.zero_grad()
            (-model["rows"][epoch, rows].sum()).backward()
            optimizer.step()
        by_epoch.step()
"""


def test_a_loop_over_its_own_epochs_is_told_the_line_and_goes_on_once_it_has_it(script, tmp_path):
    dying = """
        def disturb():
            kill_once("worker 1", run.rank == 1 and run.step == 12)
            if run.rank == 0 and run.step == 45:
                wait_for("saved")
                kill_once("worker 0")
    """
    line = "Write `for epoch in run.epochs(2)`"

    def can_go_on_at_step_40():
        return any(kept["steps"] == 40 and kept.get("state") for kept in JobRun.find(run.label).checkpoints)

    with script.started(KILLING, dying, SHARES, nodes=2, local_steps=10, args=["disturbed"]) as run:
        until(can_go_on_at_step_40)  # from an earlier checkpoint, worker 1's rows would be trained after all
        (tmp_path / "saved").touch()

    assert (run.state, run.workers.count(), run.steps_done) == ("FAILED", 2, 40)
    assert line in run.message and "resume --job" in run.message
    assert line in warnings(run)[0]
    run = resume(run)
    assert (run.state, run.reason) == ("FAILED", "job_error") and line in run.message

    script.path.write_text(script.path.read_text().replace("range(2)", "run.epochs(2)"))
    run = resume(run, job=actions.snapshot(script.path, []))

    first, second = exported(run)["rows"]
    missed = int((first == 0).sum() + (second == 0).sum())
    assert (run.state, run.steps_done) == ("FINISHED", 60) and run.message.startswith(
        f"{missed} rows were missed"
    )
    assert losses_of(run).untrained_rows == missed
    assert missed > 20 and (first + second).min() > 0 and second[-1] == 2 * first[0]


def test_the_others_go_on_while_a_replacement_starts_which_then_has_their_rate(script, tmp_path):
    dying = """
        def disturb():
            kill_once("worker 1", run.rank == 1 and run.step == 12)
            if run.rank == 0 and run.step == 35:
                once("far")
                wait_for("joining")
            note(rank=run.rank, step=run.step, lr=optimizer.param_groups[0]["lr"])

        if (SCRATCH / "worker 1").exists():
            wait_for("far")
            import torch
            from scheduler_app.worker.scripts.hook import ScriptSync

            def await_restore(self, honest=ScriptSync.await_restore):
                self.leader.drain()
                import threading; threading.Timer(1, once, ["joining"]).start()
                return honest(self)

            ScriptSync.await_restore = await_restore
    """
    run = script(
        KILLING,
        dying,
        SHARES.replace("range(2)", "run.epochs(2)"),
        nodes=2,
        local_steps=5,
        args=["disturbed"],
    )

    theirs = [(entry["step"], entry["lr"]) for entry in journal(tmp_path) if entry["rank"]]
    back_at = 60 - len(theirs[12:])
    assert back_at >= 35 and theirs[12:] == [(step, 2) for step in range(back_at, 60)]
    missed = int((exported(run)["rows"] == 0).sum())
    assert (run.workers.count(), missed) == (3, back_at - 10) and run.message.startswith(
        f"{missed} rows were missed"
    )


def test_init_from_reaches_copies_and_a_model_that_changes_just_before_the_end_keeps_its_weights(script):
    loop = """
        import copy, torch, roundhouse

        torch.manual_seed(int(sys.argv[1]))
        model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
        average = torch.optim.swa_utils.AveragedModel(model)
        shadows = [weight.detach().clone() for weight in model.parameters()]
        model[0].requires_grad_(sys.argv[1] == "2")
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.0)
        run = roundhouse.join(model, optimizer)
        torch.save([average.module.state_dict(), dict(zip(model.state_dict(), shadows))], "copies.pt")
        for step in range(run.step, 31):
            if step == 12:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            model(torch.randn(4, 128)).sum().backward()
            optimizer.step()
    """
    first = script(loop, args=["1"], overlap="on", local_steps=16)
    second = script(loop, args=["2"], init_from=first.label)

    for run in (first, second):
        torch.testing.assert_close([dict(copy) for copy in saved(run)["copies.pt"]], [exported(first)] * 2)


def test_both_workers_are_killed_after_the_training_and_only_worker_0_runs_its_ending_again(script, tmp_path):
    loop = """
        import torch, roundhouse

        model = torch.nn.ParameterList([torch.zeros(4)])
        average = {"w": torch.zeros(4)}
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run = roundhouse.join(model, optimizer)
        for step in range(run.step, 10):
            note(step=step)
            optimizer.zero_grad(), (-model[0].sum()).backward(), optimizer.step()
            average["w"] = 0.5 * (average["w"] + model[0].detach())
        run.finish()
        if run.rank == 0:
            wait_for("worker 1")
        kill_once(f"worker {run.rank}")
        torch.save([model[0].data, average["w"]], "both.pt")
    """
    run = script(KILLING, loop, nodes=2, min_nodes=2, args=["disturbed"])

    assert (run.state, run.message, len(journal(tmp_path))) == ("FINISHED", "", 20)
    assert [tensor[0].item() for tensor in saved(run)["both.pt"]] == [10, 9 + 2**-10]
