"""The watchdog, as the onstart script of a stand-in instance."""

import sys

import pytest

from scheduler_app.backends.cloud.vast import watchdog
from scheduler_app.backends.cloud.vast.standin import Fault
from tests.support import eventually, need
from tests.vast import vast_client


@pytest.mark.parametrize("tool", ["curl", "wget", "python3"])
async def test_a_watchdog_that_is_not_reset_destroys_its_instance_with_any_one_tool(vast, tmp_path, tool):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("touch", "date", "sleep", "rm", tool):
        (tools / name).symlink_to(sys.executable if name == "python3" else need(name))
    stranger = vast.rent_by_hand("stranger")
    vast.faults.arm(Fault.DESTROY_FAILS)

    onstart = f"PATH={tools}\n{watchdog.start_script(vast.url, 0.1, 'key')}"
    ours = vast.find(
        await vast_client().create(7001, image="img", disk=8, label="a", onstart=onstart, bid=None)
    )

    assert await eventually(lambda: ours.destroyed_by) == "itself"
    assert vast.instances == [stranger] and vast.faults.fired[Fault.DESTROY_FAILS] == 1


def test_traffic_is_read_from_every_interface_but_loopback():
    text = "Inter-| Receive\n face |bytes\n" + "".join(
        f"{name}:{down} 1 0 0 0 0 0 0 {up} 1 0 0 0 0 0 0\n"
        for name, down, up in (("   lo", 999, 999), (" eth0", 10, 3), ("eth1", 5, 4), ("bad", "1e9", -1))
    )
    assert watchdog.traffic(text) == (15, 7)
    assert watchdog.traffic("cat: no such file") is None
