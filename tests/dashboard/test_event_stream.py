"""The event stream of a real server, read by an ordinary websocket client that never sends anything."""

import asyncio
import json
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest
from channels.layers import get_channel_layer
from django.db import transaction
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from dashboard import consumers as web
from dashboard.accounts.models import Token
from dashboard.consumers import NO_SUCH_RUN
from scheduler_app import actions, consumers
from scheduler_app.database import db
from scheduler_app.models import Coordinator, Event, JobRun
from tests.dashboard.people import person
from tests.reports.stored import store_run
from tests.support import PATIENCE, eventually, until


@pytest.fixture
def server(serve):
    return serve("--no-scheduler")


@pytest.fixture
def follow(server):
    headers = {"Authorization": f"Bearer {Token.issue(person('viewer', 'viewer'), 'test')}"}
    with ExitStack() as sockets:

        def open_stream(run, after=0, **options):
            usual = {"ping_interval": None, "proxy": None, "close_timeout": 0.1}
            stream = connect(
                server.events_url(run, after),
                additional_headers=headers,
                open_timeout=PATIENCE,
                **usual,
                **options,
            )
            return sockets.enter_context(stream)

        yield open_stream


@transaction.atomic
def add_notes(run, count, text=""):
    numbers = range(run.last_seq + 1, run.last_seq + count + 1)
    Event.objects.bulk_create(
        Event(run=run, seq=seq, kind="note", time=0, data={"text": text}) for seq in numbers
    )
    run.last_seq += count
    run.save()


def read(stream, last, numbers=None):
    numbers = [] if numbers is None else numbers
    while last not in numbers[-1:]:
        numbers += [event["seq"] for event in json.loads(stream.recv(PATIENCE))["events"]]
    return numbers


def test_clients_that_join_at_any_cursor_get_every_later_event_once(follow):
    run = store_run()
    add_notes(run, 2500)
    streams = {after: follow(run, after) for after in (0, 1234, 2500, 2505)}
    for _ in range(30):
        add_notes(run, 7)
        streams[run.last_seq - 3] = follow(run, run.last_seq - 3)
    for after, stream in streams.items():
        assert read(stream, run.last_seq) == list(range(after + 1, run.last_seq + 1))


async def test_the_scheduler_pushes_events_and_the_database_fills_a_gap(transactional_db, monkeypatch):
    monkeypatch.setattr(web, "_last_events", lambda runs: dict.fromkeys(runs, 0))  # polling finds nothing
    layer, joined = get_channel_layer(), asyncio.Event()

    async def group_add(group, channel, add=layer.group_add):
        await add(group, channel)
        joined.set()

    async def numbers_with_a_note(after):
        await db(transaction.atomic(run.append_event), "note", text="pushed")
        batch = await subscription.batch_after(after)
        return [event["seq"] for event in json.loads(batch.text)["events"]]

    monkeypatch.setattr(layer, "group_add", group_add)
    run = await db(store_run)
    hosting = asyncio.create_task(consumers.host(None))
    try:
        async with asyncio.timeout(PATIENCE):
            # Its row is there before it listens for events to push.
            await eventually(lambda: consumers.SchedulerConsumer.running and Coordinator.scheduler_is_up())
            with web.Subscription.to(run) as subscription:
                await joined.wait()
                with monkeypatch.context() as patch:
                    patch.setattr(web, "read_batch", None)  # the first comes by the group alone
                    assert await numbers_with_a_note(0) == [1]
                await db(run.events.create, seq=2, kind="note", time=0, data={"text": "never pushed"})
                run.last_seq = 2
                assert await numbers_with_a_note(1) == [2, 3]
            await asyncio.wait([subscription.listening])
    finally:
        hosting.cancel()
        await asyncio.wait([hosting])


def test_a_headless_run_is_live_and_a_reconnect_misses_nothing(follow, spawn, write_job):
    spawn("train", write_job(), "--rounds", 30, "--local-steps", 2, "--json")
    run = until(JobRun.objects.first)
    events = []
    while not any(event["data"].get("state") == "FINISHED" for event in events):
        with follow(run, len(events)) as stream:
            events += json.loads(stream.recv(PATIENCE), parse_constant=pytest.fail)["events"]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert [event["round"] for event in events if event["kind"] == "round_end"] == list(range(30))
    assert "FINISHED" in events[-1]["line"]


@pytest.mark.cold
def test_a_client_that_stops_reading_costs_little_memory_and_loses_nothing(server, follow):
    run = store_run()
    link = socket.create_connection(("127.0.0.1", server.port))
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    stalled, reading = follow(run, sock=link, max_queue=1), follow(run)

    def memory_after(batches):
        for _ in range(batches):
            add_notes(run, 100, "x" * 5000)  # a megabyte, with the lines of the log
            read(reading, run.last_seq)
        return psutil.Process(server.process.pid).memory_info().rss

    warmed_up = memory_after(30)
    assert memory_after(60) - warmed_up < 30 << 20
    numbers = []
    with suppress(ConnectionClosed):  # on a slow machine it has missed a ping by now, and is dropped
        read(stalled, run.last_seq, numbers)
    assert read(follow(run, len(numbers)), run.last_seq, numbers) == list(range(1, run.last_seq + 1))


def test_a_bad_address_is_refused_and_a_deleted_run_closes_its_stream(capfd, server, follow):
    run = store_run()
    for label, after in (("999999.1", 0), (run, "x"), (run, -1), ("x", 0)):
        with pytest.raises(InvalidStatus):
            follow(label, after)
    stream = follow(run)
    actions.delete(run.experiment)
    with pytest.raises(ConnectionClosed) as closed:
        stream.recv(PATIENCE)
    assert closed.value.rcvd.code == NO_SUCH_RUN
    assert (server.stop(), capfd.readouterr().err) == (0, "")
