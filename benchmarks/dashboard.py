"""The dashboard under load: many runs, one huge run, and many viewers. Needs Chromium.

    python benchmarks/dashboard.py [--scale 0.05] [--only lists|drawing|stream]

It prints each figure beside its target, and exits with 1 if one is missed.
"""

# ruff: noqa: E402
import argparse
import asyncio
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)  # or `import dashboard` finds this file
os.environ |= {"DJANGO_SETTINGS_MODULE": "tests.settings", "DJANGO_ALLOW_ASYNC_UNSAFE": "true"}

import django

django.setup()

import httpx
import psutil
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from websockets.asyncio.client import connect

from benchmarks import dashboard_data as data
from dashboard.accounts.links import first_staff_user, sign_in_path
from dashboard.accounts.models import Token
from tests.serving import CHROMIUM_FLAGS, Server, chromium
from tests.support import start_command

CLIENTS, EVENTS_PER_SECOND = 99, 1000
ALL_DRAWN = """() => {
  const inView = [...document.querySelectorAll("live-figure")]
    .filter((chart) => chart.checkVisibility() && chart.getBoundingClientRect().top < innerHeight);
  return inView.length && inView.every((chart) => chart.querySelector(".trace")) && performance.now();
}"""
NOTE_ARRIVALS = """() => {
  window.arrivals = [];
  new MutationObserver((changes) => {
    for (const block of changes.flatMap((change) => [...change.addedNodes]))
      for (const line of block.children) arrivals.push([Number(line.dataset.seq), Date.now() / 1000]);
  }).observe(document.querySelector("event-log .console"), { childList: true });
}"""
missed = []


def report(what, value, unit="", most=None):
    outcome = "" if most is None else f"at most {most}: {'met' if value <= most else 'MISSED'}"
    missed.extend([what] * outcome.endswith("MISSED"))
    print(f"{what:<62} {value:>7.0f} {unit:<3} {outcome}", flush=True)


def lists(server, headers, scale):
    def paths(experiment):
        by_metric = "?sort=-highest:eval/accuracy"
        own = f"/experiments/{experiment}/"
        return [
            "/",
            "/?page=2&sort=name",
            f"/{by_metric}",
            "/?text=lr=0.05&state=FINISHED",
            own,
            own + by_metric,
        ]

    def queries(path):
        with CaptureQueriesContext(connection) as captured:
            assert Client(headers=headers | {"Host": "127.0.0.1"}).get(path).status_code == 200
        return len(captured)

    queries("/")  # a token's first use is recorded
    few = [queries(path) for path in paths(data.many_runs(3000))]
    with httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as client:
        for path, before in zip(paths(data.many_runs(round(7000 * scale))), few, strict=True):
            replies = [client.get(path).raise_for_status() for _ in range(11)]
            report(
                f"GET {path}",
                statistics.median(reply.elapsed.total_seconds() for reply in replies) * 1000,
                "ms",
                200,
            )
            report("  queries, against those with 3,000 runs stored", queries(path), most=before)


def drawing(server, headers, scale):
    rounds = round(10_000 * scale)
    wide = data.long_run(rounds, workers=16, metrics=100)
    tall = data.long_run(1, workers=1, metrics=1, points=100 * rounds)
    program = shutil.which("chromium")
    with chromium(program) as browser, tempfile.TemporaryDirectory() as folder:
        # A private window has no cache on disk, so it compiles Plotly anew for every page.
        profile = browser.browser_type.launch_persistent_context(
            folder, executable_path=program, args=CHROMIUM_FLAGS
        )
        with profile:
            for kind, window in (("a private window", browser), ("a profile on disk", profile)):
                page = signed_in(window, server)
                print(f"In {kind}:")
                draw(page, f"{server.url}/runs/{wide}/", f"{rounds} rounds x 100 metrics", 1500)
                draw(page, f"{server.url}/runs/{tall}/", f"one metric of {100 * rounds} points", 1000)
    asyncio.run(stop_reading(server, headers, wide))


def draw(page, url, name, most):
    times = []  # the very first also loads Plotly into an empty cache
    for _ in range(5):
        page.goto("about:blank")
        page.goto(url, wait_until="commit")
        times.append(page.wait_for_function(ALL_DRAWN).json_value())
    drawn = page.locator("#curves .js-plotly-plot").first.evaluate("plot => plot.data[0].y")
    report(f"{name}: first drawing", times[0], "ms", most)
    report("  median of 5", statistics.median(times), "ms", most)
    report("  points in a curve", len(drawn), most=2000)
    report("  spikes lost", data.SPIKE not in drawn, most=0)


async def stop_reading(server, headers, run):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    async with connect(
        server.events_url(run), additional_headers=headers, max_queue=1, proxy=None, close_timeout=0
    ):
        await asyncio.sleep(15)
        growth = (process.memory_info().rss - before) / 2**20
    report(f"a client that reads none of {run.last_seq} events: memory", growth, "MiB", 30)


def stream(server, headers, scale):
    run, count = data.live_run(), round(30 * scale * EVENTS_PER_SECOND)
    with chromium(shutil.which("chromium")) as browser, ThreadPoolExecutor() as threads:
        page = signed_in(browser, server)
        page.goto(f"{server.url}/runs/{run}/")
        page.evaluate(NOTE_ARRIVALS)
        by_client = threads.submit(asyncio.run, follow_together(server, headers, run, count)).result()
        page.wait_for_function(f"() => arrivals.at(-1)?.[0] === {run.last_seq}")
        in_page = page.evaluate("arrivals")
    happened = dict(run.events.values_list("seq", "time"))
    for name, clients in ((f"{CLIENTS} websocket clients", by_client), ("Chromium", [in_page])):
        delays = [at - happened[seq] for arrivals in clients for seq, at in arrivals]
        wrong = sum([seq for seq, _ in arrivals] != list(happened) for arrivals in clients)
        report(
            f"{name}, {len(happened)} events: 95th percentile of delay",
            statistics.quantiles(delays, n=20)[-1] * 1000,
            "ms",
            500,
        )
        report("  clients that missed or repeated one", wrong, most=0)
    # An event's time is when it was due, so a writer that falls behind shows here and in the delays.
    last_heard = min(arrivals[-1][1] for arrivals in by_client)
    report("events delivered each second", len(happened) / (last_heard - min(happened.values())))


async def follow_together(server, headers, run, count):
    @lru_cache(maxsize=200)  # the clients share this process, and must not become what is measured
    def numbers(text):
        return [event["seq"] for event in json.loads(text)["events"]]

    async def follow(socket):
        batches = []
        async for text in socket:
            batches.append((numbers(text), time.time()))
            if batches[-1][0][-1] >= count:
                break
        await socket.close()
        return batches

    options = {"additional_headers": headers, "proxy": None, "max_size": None}
    sockets = [await connect(server.events_url(run), **options) for _ in range(CLIENTS)]
    writing = asyncio.to_thread(data.write_live, run, count, EVENTS_PER_SECOND)
    _, *received = await asyncio.gather(writing, *map(follow, sockets))
    return [[(seq, at) for batch, at in batches for seq in batch] for batches in received]


def signed_in(browser, server):
    page = browser.new_page()
    page.set_viewport_size({"width": 1440, "height": 900})
    page.set_default_timeout(300_000)
    page.goto(server.url + sign_in_path())
    return page


def main():
    parts = {part.__name__: part for part in (lists, drawing, stream)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks every size, for a quick look")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()

    call_command("migrate", verbosity=0)
    headers = {"Authorization": f"Bearer {Token.issue(first_staff_user(), 'benchmark')}"}
    server = Server.of(start_command("serve", "--port", 0, "--no-scheduler", stderr=None))
    try:
        for name in [options.only] if options.only else parts:
            parts[name](server, headers, options.scale)
    finally:
        server.stop()
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
