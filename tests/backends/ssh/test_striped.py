"""Streams that take more lanes, over real OpenSSH."""

import asyncio
import itertools

import pytest

from benchmarks.support.long_line import LongLine
from benchmarks.support.transfers import FAR_END, FINDS_FAR_END, Transfers, machine_at
from scheduler_app.backends.launch import start_worker
from scheduler_app.backends.ssh import striped
from scheduler_app.backends.ssh.striped import Gauge
from scheduler_app.engine.sessions.link import Link
from scheduler_app.protocol import frames
from tests.sshd import add_node
from tests.support import is_alive, until
from tests.training import errors, exported_bytes, in_background, journal, source, tools, warnings

MIB = 1 << 20


@pytest.fixture
def eager(monkeypatch):
    """Any stream that has carried 2 MiB counts as full, however slow the host is. Returns them all."""
    streams = []

    def remember(stream, *arguments, honest=striped.StripedStream.__init__):
        honest(stream, *arguments)
        streams.append(stream)

    monkeypatch.setattr(striped, "SHORTEST_ROUND_TRIP", 0)
    monkeypatch.setattr(striped, "FULL", 0)
    monkeypatch.setattr(striped, "STRETCH", 2 * MIB)
    monkeypatch.setattr(striped.StripedStream, "__init__", remember)
    return streams


async def behind_a_line(sshd):
    line = LongLine(0.01, sshd.port)
    return line, machine_at(sshd.line.replace(f"-p {sshd.port}", f"-p {await line.listen()}"))


async def widen(transfers, lanes):
    """Returns once both directions have moved over."""
    await transfers.upload(3)
    await asyncio.to_thread(until, lambda: len(transfers.stream._lanes) == lanes)
    while transfers.stream._idle.qsize() < lanes:
        await transfers.upload(1)
    await transfers.download(2)


def hubs_of(sshd):
    return list((sshd.home / ".cache/roundhouse/sockets").glob("lanes-*"))


@pytest.mark.parametrize(
    ("round_trip", "mbit", "is_full"),
    [(0.15, 105, True), (0.03, 500, True), (0.15, 20, False), (0.002, 9000, False)],
)
def test_only_a_window_that_holds_a_stream_up_calls_for_lanes(round_trip, mbit, is_full):
    gauge = Gauge(round_trip)
    # The first 2 MiB go into the window at once.
    times = [max(0, count - 2) * 8 * MIB / (mbit * 1e6) for count in range(1, 50)]
    assert any(gauge.is_full_after(MIB, now) for now in times) == is_full


async def test_lanes_open_only_for_much_carry_both_ways_and_bring_the_last_byte(start_sshd, eager):
    sshd = start_sshd(noisy=True, env=FINDS_FAR_END)
    line, machine = await behind_a_line(sshd)
    transfers = Transfers(await start_worker(machine, FAR_END))
    assert transfers.stream._main.round_trip >= line.round_trip
    for _ in range(20):
        await transfers.download(0)
    await transfers.upload(1)
    assert (len(line.connections), hubs_of(sshd)) == (1, [])

    await widen(transfers, lanes=10)
    await transfers.upload(30)
    await transfers.download(30, then_exit=True)

    assert await transfers.stream.read(1) == b""
    assert not transfers.stream.was_cut
    assert len(line.connections) == 5
    assert all(min(used.up.carried, used.down.carried) > MIB / 2 for used in line.connections)
    with pytest.raises(OSError):
        await transfers.upload(100)
    assert (await transfers.stream.close()).startswith("exit status 3")
    await asyncio.to_thread(until, lambda: not sshd.sessions() and not hubs_of(sshd))


@pytest.mark.parametrize(
    ("config", "refuses_logins", "lanes"),
    [(["MaxSessions 1"], False, 4), ([], True, 2), (["MaxSessions 1"], True, 0)],
)
async def test_a_stream_makes_do_with_what_sshd_allows(start_sshd, eager, config, refuses_logins, lanes):
    sshd = start_sshd(env=FINDS_FAR_END, config=config)
    machine = machine_at(sshd.line)
    transfers = Transfers(await start_worker(machine, FAR_END))
    if refuses_logins:
        sshd.authorized_keys.write_text("")

    await widen(transfers, lanes)
    if refuses_logins:
        await asyncio.to_thread(until, lambda: sshd.log.read_text().count("[preauth]") >= 4)
    await transfers.upload(8)
    await transfers.download(8)

    await machine.close()
    assert not transfers.stream.was_cut
    await asyncio.to_thread(until, lambda: not sshd.sessions())


async def test_lanes_go_through_a_jump_host_and_hold_little_for_one_who_does_not_read(
    start_sshd, eager, tmp_path
):
    gate, inner = start_sshd(), start_sshd(env=FINDS_FAR_END)
    (tmp_path / "config").write_text(f"IdentityFile {gate.key}\nIdentityAgent none\n")
    jump = f"-F {tmp_path}/config -J 127.0.0.1:{gate.port}"
    transfers = Transfers(await start_worker(machine_at(inner.line.replace("-F none", jump)), FAR_END))
    await widen(transfers, lanes=10)
    assert gate.log.read_text().count("Accepted") == 5

    # The far end now waits to write, and so reads no more.
    link = Link(transfers.stream)
    await transfers.stream.write(frames.HEADER.pack(frames.MESSAGE, 4) + b"1000")
    with pytest.raises(TimeoutError):
        for _ in range(1000):
            await asyncio.wait_for(link._write(bytes(MIB)), 1)
    assert link.bytes_written < 40 * MIB
    assert sum(lane._process._recv_buf_len for lane in transfers.stream._lanes) < 50 * MIB
    transfers.stream.cut()
    await transfers.stream.close()
    await asyncio.to_thread(until, lambda: not inner.sessions())


@pytest.mark.parametrize(("direction", "connection"), [("upload", 0), ("upload", 2), ("download", 3)])
async def test_the_loss_of_any_one_connection_is_a_cut(start_sshd, eager, direction, connection):
    sshd = start_sshd(env=FINDS_FAR_END, config=["MaxSessions 1"])
    line, machine = await behind_a_line(sshd)
    transfers = Transfers(await start_worker(machine, FAR_END))
    await widen(transfers, lanes=4)

    victim = line.connections[-5:][connection]  # the search for Python may have had one before them
    carrier = line.connections[-1].up if direction == "upload" else line.connections[-1].down
    before = carrier.carried
    transfer = asyncio.create_task(getattr(transfers, direction)(10_000))
    await asyncio.to_thread(until, lambda: carrier.carried > before + MIB)
    victim.reset()

    with pytest.raises((OSError, EOFError)):
        await transfer
    while await transfers.stream.read(MIB):
        pass
    assert transfers.stream.was_cut
    assert "dropped" in await transfers.stream.close()
    await asyncio.to_thread(until, lambda: not sshd.sessions() and not hubs_of(sshd))


# Each round takes 3 MB each way. Each step waits for the test.
LARGE = """
    def make_model():
        return nn.Sequential(nn.Linear(4, 100_000), nn.Tanh(), nn.Linear(100_000, 3))

    def after_step(rank, rh_run):
        note(supervisor=os.getppid())
        wait_for(f"go-{rh_run.step}")
"""


def lose_connection(lane):
    async def write(record):
        lane.connection.abort()

    return write


def test_a_worker_outlives_the_cut_of_a_lane_with_every_byte_and_still_ends_with_its_run(
    train, start_sshd, eager, write_job, tmp_path
):
    sshd = start_sshd(config=["MaxSessions 1"])
    add_node(sshd.line)
    code = source(tools(tmp_path), LARGE)
    settings = {"compress": "none", "cpus": 0.5, "nodes": 1, "local_steps": 1, "rounds": 15, "batch_size": 2}
    settings |= {"eval_every": 99, "overlap": "off"}

    steps = iter(range(14))

    def take_steps(count):
        for step in itertools.islice(steps, count):
            (tmp_path / f"go-{step}").touch()
            until(lambda step=step: len(journal(tmp_path)) > step + 1)

    def move_to_lanes():
        take_steps(2)
        until(lambda: len(eager[-1]._lanes) == 4 and hubs_of(sshd))
        take_steps(2)
        until(lambda: eager[-1]._idle.qsize() == 4)

    with in_background(write_job(code), backend="inventory", **settings) as run:
        for cuts in range(2):
            move_to_lanes()
            lane = next(iter(eager[-1]._lanes))
            lane.write = lose_connection(lane)  # with the weights that it is given next
            take_steps(1)
            until(lambda cuts=cuts: len(warnings(run)) > cuts)
        move_to_lanes()
        (tmp_path / "go-14").touch()

    assert (run.state, run.workers.count(), errors(run)) == ("FINISHED", 1, [])
    [supervisor] = {entry["supervisor"] for entry in journal(tmp_path)}
    until(lambda: not is_alive(supervisor) and not sshd.sessions())
    assert exported_bytes(run) == exported_bytes(train(code, **settings))
