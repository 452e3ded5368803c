"""Programs whose workers are lost, and programs that cannot span machines."""

import pytest
import torch

from tests.training import errors, exported, journal, printed, resume, warnings

WRAPPED = """
    import torch, torch.distributed as dist

    dist.init_process_group("nccl")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def step():
        optimizer.zero_grad()
        (-model(torch.ones(2, 1) + torch.tensor([[rank], [-rank]])).mean()).backward()
        optimizer.step()
"""
AVERAGED = {"nodes": 2, "local_steps": 4, "strategy": "average"}


def rows_by_epoch(steps, epochs, length):
    rows = [[] for _ in range(epochs)]
    for (_, step), entry in steps.items():
        rows[step // length] += entry["rows"]
    return [sorted(epoch) for epoch in rows]


def test_the_others_go_on_to_the_end_and_collectives_answer_for_the_lost_rank(programs):
    run, ours = programs.run(["ddp.py"], "kill 1 at 17", local_steps=4)

    assert (run.state, len(errors(run)), run.workers.count()) == ("FINISHED", 1, 2)
    assert run.message == (
        "40 rows were missed, from the share of workers that were lost or late. "
        "In collectives, another rank stood in for each that was lost or had ended."
    )
    assert max(step for rank, step in ours.steps if rank == 0) == 35
    torch.testing.assert_close(exported(run), ours.weights, rtol=0, atol=0)


def test_a_program_that_resumes_starts_again_on_all_from_its_own_checkpoint(programs):
    settings = {"local_steps": 1, "strategy": "average", "resumes": True}
    _, undisturbed = programs.run(["ddp.py", "resume"], **settings)

    run, ours = programs.run(["ddp.py", "resume"], "kill 1 at 17", min_nodes=2, **settings)

    assert (run.state, run.message, run.steps_done) == ("FINISHED", "", 36)
    assert "All workers start again from step 12." in warnings(run)
    assert ours.steps == undisturbed.steps
    torch.testing.assert_close(ours.weights, undisturbed.weights)


def test_a_command_that_resumes_keeps_the_save_before_a_kill_and_may_have_nothing_left_to_do(programs):
    run, ours = programs.run(["python", "resuming.py"], "kill 0 at 3", local_steps=2, resumes=True)

    starts = [entry["step"] for entry in journal(ours.scratch) if entry["rank"] == 1 and not entry["rows"]]
    assert (run.state, run.message, starts) == ("FINISHED", "", [0, 2])

    run, _ = programs.run(["resuming.py", "0"], resumes=True)
    assert (run.state, run.message) == ("FINISHED", "")


def test_a_trainer_goes_on_until_the_replacement_is_ready_and_loses_no_step_nor_its_optimizer(programs):
    run, ours = programs.run(["trainer.py"], "adam", "kill 1 at 3", "is replaced", local_steps=2)

    taken = [entry for entry in journal(ours.scratch) if entry["rank"] == 0]
    assert run.state == "FINISHED"
    assert [entry["step"] for entry in taken] == [entry["counted"] for entry in taken] == list(range(36))
    assert ours.metrics["steps"] == 36
    assert (1, 35) in ours.steps and "rows were missed" in run.message


@pytest.mark.parametrize("name", ["trainer.py", "lit.py"])
def test_a_trainer_is_resumed_with_fewer_nodes_and_trains_on_each_row_once(programs, name):
    settings = {"local_steps": 2, "keep_every": 1, "max_restarts": 0}  # each round ends in a restore point
    failed, ours = programs.run([name], "adam", "kill 0 at 17", "kill 1 at 17", **settings)
    before = journal(ours.scratch)
    run = resume(failed, nodes=1)

    after = journal(ours.scratch)[len(before) :]
    done = after[0]["counted"]
    rows = [
        row
        for entry in [*(entry for entry in before if entry["step"] < done), *after]
        for row in entry["rows"]
    ]
    assert (failed.reason, run.state) == ("nodes_lost", "FINISHED")
    assert 12 < done <= 17
    assert sorted(rows) == sorted([*range(48)] * 3)


def test_collectives_of_every_kind_and_size_and_the_files_of_other_machines(script):
    checks = """
        def gathered(tensor):
            tensors = [torch.empty_like(tensor) for _ in range(2)]
            dist.all_gather(tensors, tensor)
            return torch.stack(tensors)

        def reduced(values, operation):
            tensor = torch.tensor(values)
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), async_op=True).wait()
            return tensor.tolist()

        assert (dist.get_backend(), dist.get_world_size()) == ("gloo", 2)
        step()
        results = [reduced([rank + 2.0], operation) for operation in ("SUM", "AVG", "PRODUCT", "MIN", "MAX")]
        assert results == [[5], [2.5], [6], [2], [3]]
        large = torch.arange(3_000_000.0)
        assert torch.equal(gathered(large + rank), torch.stack([large, large + 1]))
        part = torch.zeros(1)
        dist.scatter(part, [torch.ones(1), 2 * torch.ones(1)] if rank else None, src=1)
        assert part == rank + 1
        dist.reduce_scatter(part, [part, 10 * part])
        assert part == [3, 30][rank]
        wholes, shares = [torch.zeros(2), torch.zeros(4)], [torch.zeros(1), torch.zeros(2)]
        with dist._coalescing_manager():
            for whole in wholes:
                dist.all_gather_into_tensor(whole, torch.full((len(whole) // 2,), rank + 1.0))
        with dist._coalescing_manager():
            for share, whole in zip(shares, wholes):
                dist.reduce_scatter_tensor(share, whole)
        by_rank = [[torch.zeros(1), torch.zeros(2)] for _ in range(2)]
        dist.all_gather_coalesced(by_rank, shares)
        assert [torch.cat(tensors).tolist() for tensors in by_rank] == [[2, 2, 2], [4, 4, 4]]
        dist.monitored_barrier()
        things = [None, None] if rank else None
        dist.gather_object({"rank": rank}, things, dst=1, group=dist.new_group([0, 1]))
        assert things == ([{"rank": 0}, {"rank": 1}] if rank else None)
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        assert dist.get_world_size(mesh.get_group()) == 2
        alone = [dist.new_group([one]) for one in range(2)][rank]
        dist.all_reduce(part, group=alone)
        assert part == [3, 30][rank]

        for turn in range(2):
            step()
            if rank == 0:
                torch.save({"turn": turn, "large": large}, "shared.pt")
            os.makedirs("parts", exist_ok=True)
            Path(f"parts/{rank}.txt").write_text(str(turn))
            dist.barrier()
            assert torch.load("shared.pt")["turn"] == turn
            assert [path.read_text() for path in Path("parts").glob("*")] == [str(turn)] * 2
            dist.barrier()
    """
    run = script(WRAPPED, checks, **AVERAGED)

    assert (run.state, errors(run), run.steps_done) == ("FINISHED", [], 3)


def test_groups_are_made_and_destroyed_again_and_again(script):
    again = """
        for turn in range(4):
            machine = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
            everyone = dist.new_group()
            for group, expected in ((machine, [1, 5][rank // 2]), (everyone, 6)):
                dist.all_reduce(total := torch.tensor(rank), group=group)
                assert total == expected
                dist.destroy_process_group(group)
            time.sleep(0.2 * (rank % 2 == turn % 2))  # so one finds the last group's addresses
            step()
    """
    run = script("import time", WRAPPED, again, procs=2, **AVERAGED)

    assert (run.state, errors(run), run.steps_done) == ("FINISHED", [], 4)


def test_files_that_ranks_replace_move_or_link_and_a_later_step_reads(programs):
    shell = "python sharing.py && python -c 'import torch; print(torch.load(\"v1/w.pt\"))' && cat only-0.txt"

    run, ours = programs.run(["sh", "-c", shell])

    assert (run.state, errors(run), printed(run).count("the weights")) == ("FINISHED", [], 2)
    assert warnings(run) == ["After the training, the command ended with status 1. Worker 0's counts."]
    assert (ours.files / "stale-1.txt").read_text() == "new 1"


def test_ranks_whose_loops_differ_wait_for_neither_a_merge_nor_each_other(script):
    uneven = """
        start = model.module.weight.item()
        for _ in range(3 + 6 * rank):
            step()
        dist.barrier()
        if rank == 0:
            print("moved", round(start, 3))
            torch.save(model.module.state_dict(), "model.pt")
            dist.barrier()  # which the other never comes to
    """
    run = script(WRAPPED, uneven, **AVERAGED)

    start = float(printed(run).split("moved ")[1].split()[0])
    assert run.state == "FINISHED" and "stood in for each that was lost or had ended" in run.message
    assert exported(run)["weight"].item() == pytest.approx(start + 9, abs=1e-3)
    assert torch.load(run.files_folder / "model.pt")["weight"].item() >= start + 7.99


def test_a_program_that_dies_as_it_exits_is_not_trained_again(script):
    dying = """
        import atexit
        atexit.register(os.kill, os.getpid(), signal.SIGKILL)
        print("trains")
        step()
    """
    run = script(WRAPPED, dying, nodes=1)

    assert (run.state, run.reason, printed(run).count("trains")) == ("FAILED", "nodes_lost", 1)
    assert "`export` has the model" in run.message and run.steps_done == 1


def test_curves_come_from_backward_and_from_tensorboard(script):
    logging = """
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter("runs") if rank == 0 else None
        for count in range(1, 5):
            step()
            if writer:
                writer.add_scalar("train/accuracy", count / 10, count)
        if writer:
            writer.add_scalar("Loss/val", 0.25, 4)
    """
    run = script(WRAPPED, logging, **AVERAGED)

    from scheduler_app.reports.figures import step_store

    steps, accuracy = step_store.mean(step_store.read(run, "train/accuracy"))
    _, loss = step_store.mean(step_store.read(run, "train/loss"))
    assert (steps.tolist(), accuracy.tolist()) == ([1, 2, 3, 4], pytest.approx([0.1, 0.2, 0.3, 0.4]))
    assert (loss[1:] - loss[:-1]).tolist() == pytest.approx([-1] * 3)
    assert run.result == {"loss": 0.25}


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("dist.all_reduce(torch.zeros(17 << 20))", "over the limit of 64 MiB between machines"),
        ("dist.barrier() if rank else dist.all_reduce(torch.zeros(1))", "same collectives in the same order"),
        ("dist.isend(torch.zeros(1), 1 - rank)", "from rank to rank"),
        (
            "from torch.distributed.fsdp import fully_shard; fully_shard(model.module)",
            "FSDP talks to every rank",
        ),
        (
            "step(); torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()",
            "an optimizer now steps on another",
        ),
        (
            "step(); head = type(model)(torch.nn.Linear(1, 1)); "
            "torch.optim.SGD([*model.parameters(), *head.parameters()]).step()",
            "Wrap every model in DDP before then",
        ),
        (
            "del optimizer\nfor _ in range(3): model(torch.ones(1)).backward(); model.module.weight.data "
            "-= 1",
            "trained without an optimizer",
        ),
        (
            "os.wait() if os.fork() else torch.optim.SGD([torch.zeros(1)]).step()",
            "An optimizer took a step before the script joined",
        ),
        (
            "import subprocess; subprocess.run([sys.executable, '-c', "
            "'import torch; torch.optim.SGD([torch.zeros(1)]).step()'])",
            "An optimizer took a step before the script joined",
        ),
    ],
)
def test_what_cannot_span_machines_ends_the_run_at_once_with_the_fix(script, code, complaint):
    run = script(WRAPPED, code, **AVERAGED)

    assert (run.state, run.reason) == ("FAILED", "job_error")
    assert complaint in run.message
    assert run.workers.count() == 2
