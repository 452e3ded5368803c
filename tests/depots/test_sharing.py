"""Data, collectives and lent files go from machine to machine, over real OpenSSH."""

import asyncio
import hashlib
import random

import pytest
import torch
from safetensors.torch import save_file

from scheduler_app.engine.depots import data_sources
from scheduler_app.engine.sessions.link import Link
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.manifest import PIECE
from scheduler_app.reports.money.projection import data_figures
from tests.depots.home_line import HomeLine
from tests.depots.test_merging import ON_NODE, said
from tests.scripts.conftest import script  # noqa: F401
from tests.support import eventually, until
from tests.training import exported, journal, warnings

# Each rank notes what it sees, before and after the nodes are split.
PROGRAM = """
    import hashlib, torch, torch.distributed as dist

    def digest(data):
        return hashlib.sha256(data).hexdigest()

    def values(rank):
        return torch.rand(500_000, generator=torch.Generator().manual_seed(rank))

    def exchange(name):
        total = values(rank)
        dist.all_reduce(total)
        if rank == 1:
            Path(name).write_bytes(values(7).numpy().tobytes())
        dist.barrier()
        is_lent = Path(name).read_bytes() == values(7).numpy().tobytes()
        note(name=name, is_right=is_lent and total.equal(values(0) + values(1) + values(2)))
        dist.barrier()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    note(name="data", digest=digest(Path("tokens.bin").read_bytes()))
    exchange("direct")
    once("exchanged")
    wait_for("go on")
    exchange("split")
"""


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens.bin"
    path.write_bytes(random.Random(0).randbytes(6 * PIECE + 5))
    return path


def noted(scratch, name):
    return [entry for entry in journal(scratch) if entry.pop("name") == name]


def digests_of(path, count):
    return [{"digest": hashlib.sha256(path.read_bytes()).hexdigest()}] * count


def test_data_goes_up_once_and_what_ranks_exchange_never_until_they_are_split(
    machines,
    script,  # noqa: F811
    tokens,
    monkeypatch,
):
    machines.add(3)
    line = HomeLine(monkeypatch)
    with script.started(PROGRAM, nodes=3, data=[str(tokens)], **ON_NODE) as run:
        until((script.scratch / "exchanged").exists)
        bytes_up = line.bytes_up
        machines.split()
        (script.scratch / "go on").touch()

    size = tokens.stat().st_size
    assert run.state == "FINISHED", warnings(run)
    assert noted(script.scratch, "data") == digests_of(tokens, 3)
    assert size < bytes_up < size + 1_500_000  # the worker program, and less than one rank's part
    assert len(said(run, "Sent tokens.bin from")) == 2
    assert noted(script.scratch, "direct") == noted(script.scratch, "split") == [{"is_right": True}] * 3
    assert said(run, "(No route to host), so the coordinator sends") and not said(run, "10.0.0.7")
    machines.assert_nothing_is_left()


def test_starting_weights_go_up_once(machines, train, tmp_path, monkeypatch):
    start = {"0": torch.ones(3), "1": torch.rand(6 * PIECE // 4)}
    save_file(start, file := tmp_path / "start.safetensors")
    code = f"""
        def make_model():
            return nn.ParameterList([torch.zeros(3), nn.Parameter(torch.zeros({len(start["1"])}), False)])

        def compute_loss(model):
            return -model[0].sum() * model[1][-1]

        del evaluate
    """
    machines.add(3)
    line = HomeLine(monkeypatch)

    run = train(
        code, nodes=3, init_from=str(file), lr=1, rounds=1, local_steps=1, strategy="average", **ON_NODE
    )

    assert run.state == "FINISHED", run.message
    torch.testing.assert_close(exported(run), {"0": 1 + start["1"][-1].expand(3), "1": start["1"]})
    assert file.stat().st_size < line.bytes_up < file.stat().st_size + 1_500_000
    assert len(said(run, "Sent the starting weights from")) == 2
    counted = data_figures(run, since=0)  # as a dry run would
    assert counted.needed_bytes == counted.sent_bytes == file.stat().st_size
    machines.assert_nothing_is_left()


def test_a_follower_outlives_its_source_and_a_replacement_refuses_wrong_bytes(
    machines,
    script,  # noqa: F811
    tokens,
    monkeypatch,
):
    machines.add(2)
    send, pieces_sent, lost = Link.send, [], []

    def copies():
        return [path for server in machines.servers.values() for path in server.home.glob(".cache/*/data/*/")]

    def pieces_held():
        return [path.read_bytes().count(1) for copy in copies() for path in copy.glob("held")]

    async def send_or_break(link, message, data=()):
        if message == m.File(PIECE) and len(pieces_sent) == 2 and not lost:
            await eventually(lambda: pieces_held() == [2, 2])
            lost.append(link)
            await link.stream.close()
        if link not in lost:
            pieces_sent.extend([message] if message == m.File(PIECE) else [])
            if isinstance(message, d.DataElsewhere) and lost:
                await asyncio.to_thread(spoil_a_whole_copy)
            await send(link, message, data)

    def spoil_a_whole_copy():
        [seal, *_] = until(lambda: [path for copy in copies() for path in copy.glob("seal")])
        until(lambda: journal(script.scratch))
        file = seal.with_name("files") / "tokens.bin"
        file.chmod(0o644)
        with file.open("r+b") as spoilt:
            spoilt.seek(5 * PIECE)
            spoilt.write(b"wrong")

    monkeypatch.setattr(Link, "send", send_or_break)
    monkeypatch.setattr(data_sources, "WORTH_A_LOGIN", PIECE)
    code = """
        import hashlib, torch
        note(name="data", digest=hashlib.sha256(Path("tokens.bin").read_bytes()).hexdigest())
        torch.distributed.init_process_group("gloo")
    """
    run = script(code, nodes=2, data=[str(tokens)], **ON_NODE)

    assert run.state == "FINISHED", warnings(run)
    assert noted(script.scratch, "data") == digests_of(tokens, 2)
    assert said(run, "(its worker was lost). The rest comes"), warnings(run)
    assert said(run, "(it gave wrong bytes). The rest comes"), warnings(run)
    assert len(pieces_sent) == 6 + 1
    machines.assert_nothing_is_left()
