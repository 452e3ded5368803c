import asyncio
from pathlib import Path

import httpx
import pytest

from scheduler_app.backends.cloud import provider
from scheduler_app.backends.cloud.vast.client import Client, account_key
from scheduler_app.backends.cloud.vast.rows import InstanceRow
from scheduler_app.backends.cloud.vast.standin import Fault
from tests.vast import sent, vast_client


@pytest.fixture
def vast(start_vast):
    return start_vast(boot_seconds=3600)


def create(offer=7001, **changes):
    request = {"image": "img", "disk": 10, "label": "ours", "onstart": "", "bid": None}
    return vast_client().create(offer, **request | changes)


def test_tests_cannot_reach_the_real_service_or_key(settings):
    assert settings.VAST_URL == "http://127.0.0.1:0"
    assert account_key() == ("no-key-in-tests", "VAST_API_KEY")


def test_the_key_is_found_where_the_official_client_keeps_it(ssh_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("VAST_API_KEY")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    with pytest.raises(provider.AccountError, match="export it as VAST_API_KEY"):
        vast_client()
    for key, path in enumerate([Path.home() / ".vast_api_key", Path.home() / ".config/vastai/vast_api_key"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f" key{key}\r\n")
        assert account_key()[0] == f"key{key}"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert account_key()[0] == "key0"
    monkeypatch.setenv("VAST_API_KEY", "two\nlines")
    with pytest.raises(provider.AccountError, match="not one word") as refusal:
        account_key()
    assert "lines" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fault", "error", "made"),
    [
        (Fault.OFFER_GONE, provider.NotFound, 0),
        (Fault.OFFER_GONE_404, provider.NotFound, 0),
        (Fault.OFFER_GONE_410, provider.NotFound, 0),
        (Fault.BID_TOO_LOW, provider.LeftStopped, 1),
        (Fault.NO_CREDIT, provider.NoCredit, 0),
        (Fault.SPEND_LIMIT, provider.NoCredit, 0),
        (Fault.BAD_INPUT, provider.ProviderError, 0),
        (Fault.CREATE_REPLY_LOST, provider.Unanswered, 1),
        (Fault.CREATE_502, provider.Unanswered, 1),
        (Fault.CREATE_LOST, provider.Unanswered, 0),
    ],
)
async def test_a_failed_create_is_told_apart_and_never_sent_again(vast, fault, error, made):
    vast.faults.arm(fault)
    with pytest.raises(provider.ProviderError) as failure:
        await create(bid=1.0)
    assert type(failure.value) is error
    assert (len(sent(vast, "create")), len(vast.instances)) == (1, made)


async def test_creates_side_by_side_and_every_form_of_429_get_through(vast):
    vast.faults.arm(Fault.RATE_LIMITED, 3)
    made = await asyncio.gather(*map(create, (7001, 7002, 7003)))
    assert sorted(made) == [instance.id for instance in vast.instances]
    assert vast.faults.fired[Fault.RATE_LIMITED] == 3


async def test_a_create_that_arrives_late_does_not_make_the_next_too_soon(vast, monkeypatch):
    async def send(*request):
        await asyncio.sleep(delays.pop())  # the time on the way
        return await really_send(*request)

    really_send, delays = Client._send, [0, 0, 0, 0, 0, vast.pace * 3]
    monkeypatch.setattr(Client, "_send", send)
    await create(7001), await create(7002)
    assert [request.status for request in vast.requests] == [200, 200]


async def test_searches_keep_within_ten_a_minute(vast):
    await asyncio.gather(*(vast_client().search({"limit": 1}) for _ in range(12)))
    assert [request.status for request in vast.requests] == [200] * 12


async def test_a_listing_is_whole_or_an_error_and_holds_no_secret(vast):
    for number in range(30):
        vast.rent_by_hand(f"stranger-{number}")
    listed = await vast_client().instances()
    assert len(listed) == 30 and "jupyter-" not in repr(listed)
    assert vast.key not in repr(await vast_client().account())
    for fault in (Fault.LIST_FAILS, Fault.LIST_PARTIAL):
        vast.faults.arm(fault)
        with pytest.raises(provider.Unavailable):
            await vast_client().instances()


async def test_the_retired_list_route_is_never_used(vast):
    await vast_client().instances()
    assert not sent(vast, "retired_list")
    retired = httpx.get(
        f"{vast.url}/api/v0/instances/", headers={"Authorization": f"Bearer {vast.key}"}, trust_env=False
    )
    assert (retired.status_code, retired.json()["error"]) == (410, "deprecated_endpoint")


async def test_only_the_services_own_word_makes_an_instance_gone(vast, monkeypatch):
    instance_id = await create()
    for absent in (1, 2):  # one for each way that it says so
        await vast_client().destroy(absent)
    monkeypatch.setenv("VAST_API_KEY", "a-wrong-key-of-some-length")
    with pytest.raises(provider.AccountError, match="refused the key in VAST_API_KEY") as refusal:
        await vast_client().destroy(instance_id)  # this is a 404 too
    assert "a-wrong-key" not in str(refusal.value)


@pytest.mark.parametrize(
    ("row", "direct", "proxy"),
    [
        ({"ports": {"22/tcp": [{"HostPort": "40022"}]}}, ("203.0.113.5", 40022), ("ssh4.example", 100)),
        ({"ports": None, "image_runtype": "jupyter_direc ssh_direc"}, None, ("ssh4.example", 101)),
        ({"ports": [22], "ssh_host": "-oProxyCommand=x"}, None, None),
    ],
)
def test_addresses_are_read_in_pairs(row, direct, proxy):
    listed = InstanceRow.model_validate(
        {"id": 1, "public_ipaddr": "203.0.113.5\n", "ssh_host": "ssh4.example", "ssh_port": 100} | row
    )
    assert (listed.direct, listed.proxy) == (direct, proxy)


@pytest.mark.parametrize(
    ("row", "hopeless"),
    [
        *(
            ({"actual_status": status}, False)
            for status in (None, "loading", "rebooting", "unknown", "brand-new")
        ),
        *(({"actual_status": status}, True) for status in ("stopped", "frozen", "exited", "offline")),
        (dict.fromkeys(("cur_state", "next_state", "intended_status"), "stopped"), True),
        ({"actual_status": "loading", "status_msg": "write: no space left on device"}, True),
        ({"actual_status": "running", "status_msg": "earlier: unexpected EOF"}, False),
    ],
)
def test_which_states_are_hopeless(row, hopeless):
    assert bool(InstanceRow.model_validate({"id": 1} | row).hopeless()) == hopeless
