"""The official `vastai` client against the stand-in. `scripts/test` installs it without its dependencies,
which are large and pinned: these commands need only packages that we have anyway."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from scheduler_app.backends.cloud.vast.offers import query_for
from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.spec.settings import Settings
from tests.support import PATIENCE
from tests.vast import sent, vast_client

INSTALLED = Path(sys.prefix, "vastai")
MAIN = "from vastai.cli.main import main; main()"


@pytest.fixture
def vastai(vast, tmp_path):
    # Without VAST_URL it would ask the real service for GPU names, whatever --url says.
    env = {
        "VAST_URL": vast.url,
        "VAST_API_KEY": vast.key,
        "VASTAI_NO_UPDATE_CHECK": "1",
        "HOME": str(tmp_path),
    }

    if program := os.environ.get("VASTAI_CLI"):  # to try another release of it
        client = [program]
    elif INSTALLED.exists():
        client, env["PYTHONPATH"] = [sys.executable, "-c", MAIN], str(INSTALLED)
    else:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("scripts/test installs vastai")

    def run(line):
        command = [*client, *shlex.split(line)]
        return subprocess.check_output(command, env=env, text=True, timeout=PATIENCE)

    return run


def as_numbers(value):
    if isinstance(value, dict):
        return {key: as_numbers(inner) for key, inner in value.items()}
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def test_our_search_means_what_its_search_means(vast, vastai):
    filters = (
        "gpu_name in [RTX_4090] num_gpus=1 gpu_ram>=24 reliability>=0.98 dph<=0.5 duration>=1 rented=false "
        "geolocation in [US,CA] inet_up>=100 inet_down>=100 cuda_max_good>=12.8 disk_space>=40 "
        "compute_cap>=700 direct_port_count>=1"
    )
    theirs = json.loads(vastai(f"search offers '{filters}' -o dlperf_usd- --limit 256 --storage 40 --raw"))
    given = {"gpu_type": "RTX_4090", "gpu_memory": 24, "max_price": 0.5, "country": "US,CA", "disk": 40}
    ours = asyncio.run(vast_client().search(query_for(Settings.parse(given))))

    assert theirs and [row["id"] for row in theirs] == [offer.id for offer in ours]
    their_request, our_request = sent(vast, "search")
    assert as_numbers(our_request.given) == as_numbers(their_request.given)


def test_it_creates_lists_attaches_and_destroys_with_the_requests_that_we_send(vast, vastai, tmp_path):
    key, client = write_key(tmp_path / "key"), vast_client()
    for number in range(26):
        vast.rent_by_hand(f"stranger-{number}")
    terms = (
        "--image img:1 --disk 40 --ssh --direct --label L --onstart-cmd true --cancel-unavail --bid_price 0.3"
    )

    theirs = vast.find(json.loads(vastai(f"create instance 7001 {terms} --raw"))["new_contract"])
    assert len(json.loads(vastai("show instances --raw"))) == 27
    assert len(asyncio.run(client.instances())) == 27
    vastai(f"attach ssh {theirs.id} '{key}'")
    assert key in theirs.authorized_keys.read_text()
    direct = asyncio.run(client.instances())[-1].direct
    assert vastai(f"ssh-url {theirs.id}").strip() == "ssh://root@{}:{}".format(*direct)
    vastai(f"destroy instance {theirs.id} -y")
    assert theirs.destroyed_by == "account"

    ours = asyncio.run(client.create(7001, image="img:1", disk=40, label="L", onstart="true", bid=0.3))
    asyncio.run(client.attach_key(ours, key))
    asyncio.run(client.destroy(ours))

    pages = sent(vast, "listing")
    assert [page.given for page in pages[:2]] == [page.given for page in pages[2:4]]
    assert "after_token" in pages[1].given
    for route in ("create", "attach", "destroy"):
        their_request, our_request = sent(vast, route)
        assert our_request.method == their_request.method
        assert our_request.path == their_request.path.replace(str(theirs.id), str(ours))
        assert our_request.given == {name: their_request.given[name] for name in our_request.given}
    assert len(vast.instances) == 26
