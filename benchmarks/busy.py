"""How busy 4 workers stay over OpenSSH, behind one shaped link with latency, with evaluations on.

Two cores cannot give each worker its own, so a step is a sleep, as a GPU's is to its host. Busy is the time
in those sleeps and in evaluations, by the job's own clock, from each worker's first step to the run's end.
"""

import json
import time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support.link import Line
from benchmarks.support.report import Report, at_least, at_most, between, main, parser_for
from benchmarks.support.roundhouse import Bench, Training, open_bench
from benchmarks.support.timing import require, wait_for
from benchmarks.support.workloads import WORKLOADS

WORKERS = 4
EVEN, HOME = Line(50, 50, 0.04), Line(20, 100, 0.04)
# On the even line, a round's int8 updates and merges take about as long as its steps.
HALF = {"megabytes": 8, "step_seconds": 0.1, "evaluation_seconds": 0.3}
HALF_STEPS = 28


@dataclass(frozen=True)
class Work:
    rank: int
    kind: str
    began: float
    ended: float


def start(bench: Bench, param: dict[str, Any], **settings: Any) -> tuple[Training, Path]:
    (folder := bench.folder / f"work-{next(bench.numbers)}").mkdir()
    settings = {"backend": "inventory", "nodes": WORKERS, "compress": "auto"} | settings
    return bench.train(WORKLOADS / "sleeping.py", param=param | {"folder": folder}, **settings), folder


def work_in(folder: Path) -> list[Work]:
    lines = (folder / "work").read_text().splitlines() if (folder / "work").exists() else []
    return [
        Work(int(rank), kind, float(began), float(ended))
        for rank, kind, began, ended in map(str.split, lines)
    ]


def busy(work: list[Work], ranks: set[int], began: float, ended: float) -> float:
    """In percent."""
    own = [piece for piece in work if piece.rank in ranks]
    seconds = sum(max(0.0, min(piece.ended, ended) - max(piece.began, began)) for piece in own)
    starts = [max(began, min(piece.began for piece in own if piece.rank == rank)) for rank in ranks]
    return 100 * seconds / sum(ended - start for start in starts)


def whole_run(report: Report, name: str, training: Training, folder: Path, target: Any) -> None:
    training.process.finish()
    work, everyone = work_in(folder), set(range(WORKERS))
    last_step = max(piece.ended for piece in work if piece.kind == "step")
    report.add(f"{name}: busy", busy(work, everyone, 0, work[-1].ended), "%", target)
    report.add(f"{name}: busy until the last step", busy(work, everyone, 0, last_step), "%")
    seconds = json.loads(training.runs()[0]["account"])["seconds"]
    claimed = 100 * (seconds["train"] + seconds.get("evaluate", 0)) / sum(seconds.values())
    report.add(f"{name}: training or evaluating, by the run's own account", claimed, "%")
    report.add(f"{name}: length", work[-1].ended - work[0].began, "s")
    report.add(f"{name}: rounds", len(training.rounds()))


def even_line(report: Report, bench: Bench, options: Namespace) -> None:
    for overlap, rounds, target in (("off", 12, between(45, 55)), ("auto", 80, at_least(97))):
        settings = {"rounds": 2 if options.smoke else rounds, "local_steps": HALF_STEPS, "eval_every": 4}
        whole_run(report, f"Overlap {overlap}", *start(bench, HALF, overlap=overlap, **settings), target)


def disturbances(report: Report, bench: Bench, options: Namespace) -> None:
    training, folder = start(bench, HALF, local_steps=HALF_STEPS, eval_every=4)
    wait_for(training, lambda: len(training.rounds()) > 1, "two rounds")
    began = time.time()
    time.sleep(1 if options.smoke else 15)
    calm = busy(work_in(folder), set(range(WORKERS)), began, time.time() - 0.5)
    report.add("Busy while all is calm", calm, "%")

    def compare(name: str, rank: int, began: float, ended: float) -> None:
        time.sleep(1)
        others = busy(work_in(folder), set(range(WORKERS)) - {rank}, began, ended)
        report.add(f"Busy time that the others lose while one {name}", calm - others, "points", at_most(2))

    for name, flag, kind in (("stalls", "stall-3", "stall"), ("evaluates", "evaluate", "evaluate")):
        (folder / flag).touch()

        def long_ones(kind: str = kind) -> list[Work]:
            return [
                piece for piece in work_in(folder) if piece.kind == kind and piece.ended - piece.began > 5
            ]

        [pause] = wait_for(training, long_ones, f"a worker that {name}")
        compare(f"{name} for 10 s", pause.rank, pause.began, pause.ended)

    (folder / "die-3").touch()
    died = time.time()
    time.sleep(1)
    back = wait_for(
        training,
        lambda: [piece for piece in work_in(folder) if piece.rank == 3 and piece.began > died + 1],
        "it",
    )
    compare(f"dies and joins, in {back[0].began - died:.0f} s", 3, died, back[0].began)
    training.process.stop()
    require(len(training.rows("worker")) == WORKERS + 1, "Other workers were restarted.")


def home_line(report: Report, bench: Bench, options: Namespace) -> None:
    param = {"megabytes": 4 if options.smoke else 100, "step_seconds": 0.25, "evaluation_seconds": 2}
    training, folder = start(
        bench, param, rounds=None, steps=20 if options.smoke else 4 * options.home_seconds
    )
    whole_run(report, "Home line, 100 MB", training, folder, at_least(95))
    report.details["notes"] = [
        json.loads(note["data"])["text"] for note in training.rows("event", "kind = 'note'")
    ]


def measure(report: Report, options: Namespace) -> None:
    for line, parts in ((EVEN, (even_line, disturbances)), (HOME, (home_line,))):
        with open_bench() as bench:
            bench.add_machines(WORKERS, behind=line)
            for part in parts:
                report.details[part.__name__] = str(line)
                if part.__name__ in options.only:
                    part(report, bench, options)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--home-seconds", type=int, default=1500, help="Of training on the home line (1500)")
    parts = ["even_line", "disturbances", "home_line"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    main("busy", measure, parser)
