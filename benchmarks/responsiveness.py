"""How long `serve` takes to answer /healthz, idle and while it coordinates the large workload.

The 2 workers run on the same machine, so they compete with it for cores.
"""

import http.client
import re
import statistics
import time
from argparse import Namespace
from contextlib import closing

from benchmarks.support.report import Report, main, parser_for
from benchmarks.support.roundhouse import MANAGE, open_bench
from benchmarks.support.timing import require, wait_for
from benchmarks.support.workloads import MLP, large

Span = tuple[float, float]


def ask(port: int, seconds: float) -> list[Span]:
    spans, deadline = [], time.time() + seconds
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        while (began := time.time()) < deadline:
            connection.request("GET", "/healthz")
            response = connection.getresponse()
            response.read()
            require(response.status == 200, f"/healthz answered {response.status}.")
            spans.append((began, time.time()))
            time.sleep(0.02)
    return spans


def describe(report: Report, when: str, spans: list[Span]) -> float:
    require(spans, f"No request was made {when}.")
    times = sorted(1000 * (ended - began) for began, ended in spans)
    report.add(f"Median of {len(times)} answers {when}", statistics.median(times), "ms")
    report.add(f"Slowest {when}", times[-1], "ms")
    return statistics.median(times)


def measure(report: Report, options: Namespace) -> None:
    with open_bench() as bench:
        server = bench.spawn(*MANAGE, "serve", "--port", 0)
        link = wait_for(server, lambda: re.search(r"127\.0\.0\.1:(\d+)", server.log.read_text()), "its link")
        port = int(link[1])
        training = bench.train(MLP, "--detach", nodes=2, **large(options.smoke).settings)
        training.process.finish()
        training.process = server
        wait_for(training, training.ends, "the first round")
        busy = ask(port, 2 if options.smoke else 15)

        bench.manage("stop", training.runs()[0]["experiment_id"])
        wait_for(server, lambda: training.runs()[0]["state"] == "KILLED", "the run to stop")
        idle = ask(port, 2)
        training.stop()
        events = training.rows("event", "kind = 'aggregate'")

    merges = [(event["time"] - event["duration"], event["time"]) for event in events]
    merging = [span for span in busy if any(span[0] < end and start < span[1] for start, end in merges)]
    usual = describe(report, "when idle", idle)
    describe(report, "during rounds", busy)
    report.add("Median during merges / when idle", describe(report, "during merges", merging) / usual)


if __name__ == "__main__":
    main("responsiveness", measure, parser_for(__doc__))
