"""Ranks that give up or trade their seats, on this machine and on real OpenSSH."""

import asyncio

import pytest

from scheduler_app import actions
from scheduler_app.actions.control import hand_back
from scheduler_app.backends import inventory
from scheduler_app.backends.ray import fleet as ray_fleet
from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.database import db
from scheduler_app.errors import MachineUnfit, NodeError
from scheduler_app.models import Coordinator, JobRun, Node, Seat
from scheduler_app.runner.claims import claim_next
from tests.sshd import add_node
from tests.training import resume

pytestmark = pytest.mark.django_db(transaction=True)


def claim():
    lease = claim_next(Coordinator.for_this_process(takes_queue=True))
    return inventory.SeatedFleet(JobRun.objects.get(pk=lease.run_id), lease)


def start(job, **settings):
    actions.submit(actions.snapshot(job), settings)
    return claim()


def take_over(fleet):
    with fleet.lease.writing() as run:
        run.workers.create(rank=0)
        hand_back(run, "Killed.")
    return claim()


async def visit(fleet, rank):
    placement = await fleet.place(rank, print)
    await placement.stream.close()
    return placement


async def test_traded_seats_outlast_a_takeover_and_a_released_one_is_free(write_job):
    fleet = await db(start, write_job(), nodes=3)
    first, last = await visit(fleet, 0), await visit(fleet, 2)
    await fleet.trade(0, 2)
    fleet = await db(take_over, fleet)
    assert [(await visit(fleet, rank)).seat for rank in (0, 2)] == [last.seat, first.seat]

    await fleet.release(2)
    await db(actions.steer, JobRun.objects.all(), {"rounds": 99})
    assert await db(lambda: set(Seat.objects.values_list("rank", flat=True))) == {0, 1}
    assert (await visit(fleet, 2)).seat == first.seat


async def test_a_rank_whose_node_is_gone_gets_the_node_of_another(start_sshd, write_job):
    servers = {"a": start_sshd(), "b": start_sshd()}
    for name, sshd in servers.items():
        assert not await inventory.check(await db(Node.objects.create, name=name, ssh=sshd.line))
    fleet = await db(start, write_job(), backend="inventory", nodes=2)
    servers["a"].stop()
    with pytest.raises(NodeError):
        await visit(fleet, 0)

    await fleet.trade(0, 1)
    assert (await visit(fleet, 0)).node == "b"
    with pytest.raises(NodeError):
        await visit(fleet, 1)

    await fleet.release(0)
    assert (await visit(fleet, 1)).node == "b"
    await fleet.close()


async def test_after_a_trade_ray_is_asked_for_rank_0_first(write_job, monkeypatch):
    async def start_worker(machine):
        machine.on_wait("asked")

    monkeypatch.setattr(ray_fleet, "start_worker", start_worker)
    run = await db(lambda: actions.submit(actions.snapshot(write_job()), {"nodes": 2}).runs.get())
    fleet, asked = await db(ray_fleet.RayFleet, run, 1), []
    await fleet.trade(0, 1)
    await asyncio.gather(*(fleet.place(rank, lambda _, rank=rank: asked.append(rank)) for rank in (1, 0)))
    assert asked == [0, 1]


@pytest.mark.parametrize(
    ("key", "fix"), [("host_key", "nodes check b --forget-host-key"), ("key", "authorized_keys")]
)
async def test_a_refused_key_uses_up_a_restart_unless_another_node_is_free(start_sshd, write_job, key, fix):
    servers = {"a": start_sshd(), "b": start_sshd()}
    for name, sshd in servers.items():
        assert not await inventory.check(await db(Node.objects.create, name=name, ssh=sshd.line))
        sshd.stop()
        accepted = sshd.authorized_keys.read_text()
        write_key(getattr(sshd, key))
        sshd.start()
        sshd.authorized_keys.write_text(accepted)
    fleet = await db(start, write_job(), backend="inventory", nodes=1)

    with pytest.raises(NodeError, match="No login to a") as first:
        await visit(fleet, 0)
    assert not isinstance(first.value, MachineUnfit)
    with pytest.raises(MachineUnfit, match=f"No login to b.*{fix}"):
        await visit(fleet, 0)


def test_a_run_that_has_trained_ends_once_its_nodes_host_key_has_changed(train, sshd):
    add_node(sshd.line, name="box")
    run = train(backend="inventory", nodes=1, rounds=1, local_steps=1, max_restarts=1)
    sshd.stop()
    write_key(sshd.host_key)
    sshd.start()

    run = resume(run, rounds=2)

    assert (run.state, run.workers.filter(attempt=2).count()) == ("FAILED", 2)
    assert "its host key has changed" in run.message and "nodes check box --forget-host-key" in run.message
