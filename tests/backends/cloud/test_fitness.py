"""What real hosts and images get wrong, and what is done about it before a worker trains."""

import pytest

from scheduler_app.backends import inventory
from scheduler_app.backends.cloud import fleet
from scheduler_app.backends.cloud.vast.standin import Fault
from scheduler_app.database import db
from scheduler_app.engine.machines import Environment
from scheduler_app.errors import MachineUnfit, RunFailed
from scheduler_app.models import Node, Rental
from tests.backends.cloud.conftest import rentals
from tests.support import eventually
from tests.vast import sent

ON_CPU = Environment(python="3", torch="2", device="cpu", device_name="CPU", threads=1)


async def in_a_login(script):
    return await inventory.machine_for(await db(Node.objects.latest, "pk")).run_script(script)


async def test_an_instance_admits_our_key_and_passes_on_its_variables_by_itself(vast, attempt):
    vast.faults.always(Fault.ATTACH_FAILS)
    async with attempt(Fault.KEY_FILE_UNSAFE) as run:
        await run.place()
        variables, instance = await in_a_login("env"), vast.instances[-1]
        assert (
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in variables and "/usr/local/nvidia/bin" in variables
        )
        assert instance.key not in variables
        assert instance.authorized_keys.read_text().count("ssh-") == 1


async def test_a_refused_key_is_reported_with_the_services_own_error(vast, attempt, monkeypatch):
    monkeypatch.setattr(fleet, "LOGIN_SECONDS", 1)
    vast.faults.always(Fault.ATTACH_FAILS)
    async with attempt(Fault.KEY_REFUSED) as run:
        with pytest.raises(MachineUnfit, match=r"refuses the SSH key.*Error adding SSH key"):
            await run.place()


async def test_a_machine_gets_a_compiler_for_compile_or_is_given_up(attempt):
    async with attempt(Fault.NO_PACKAGES, compile=True) as run:
        with pytest.raises(MachineUnfit, match=r"no compiler could be installed.*Unable to fetch"):
            await run.place()
        await run.place()
        assert "has one" in await in_a_login('[ -x "$CC" ] && echo has one')


async def test_a_machine_with_fewer_gpus_than_were_rented_is_given_up(attempt):
    async with attempt(Fault.MISSING_GPU, gpus=None, gpu_count=2) as run:
        with pytest.raises(MachineUnfit, match="shows 1 of its 2 GPUs"):
            await run.place()


async def test_gpus_that_hang_together_go_without_p2p_and_if_that_fails_are_given_up(vast, attempt):
    async with attempt(Fault.COLLECTIVES_HANG, gpus=2) as run:
        with pytest.raises(MachineUnfit, match="a collective hangs"):
            await run.place()
        vast.faults.arm(Fault.P2P_HANGS)
        assert len((await run.place()).gpus) == 2
        assert "NCCL_P2P_DISABLE=1" in await in_a_login("env")


async def test_neither_a_missed_heartbeat_nor_the_old_trainers_memory_costs_a_machine(vast, attempt):
    async with attempt(gpus=1) as run:
        first = await run.place()
        vast.instances[-1].image.set_gpu_state("full")
        vast.instances[-1].miss_heartbeat()
        await eventually(Rental.objects.filter(listed__actual_status="unknown").exists)
        assert (await run.place()).node == first.node and len(sent(vast, "create")) == 1


async def test_a_worker_on_the_cpu_costs_one_machine_and_then_the_run(vast, attempt, monkeypatch):
    async def passes(*arguments, **options):
        return None

    monkeypatch.setattr(fleet.fitness, "gpu_fault", passes)  # It would, and it takes seconds.
    vast.faults.always(Fault.GPU_UNUSED)
    async with attempt(gpus=None) as run:
        for _ in range(2):
            await eventually(lambda: not Rental.objects.wanted().exists())
            placement, record = await run.place(), run.recorder.worker(0)
            record.placed(placement)
            record.ready([1], ON_CPU)
        with pytest.raises(RunFailed, match="cannot use the GPU on a second machine"):
            await run.watch
        first, _ = await rentals()
        assert (first.reason, first.blamed) == ("its worker trains on the CPU", True)
