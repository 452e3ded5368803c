"""The time that `import_logs` takes over 10,000 index files, each with a training log to keep.

They are 100 cases in each of 100 versions, of all three generations, with 3% noise. So each result is
checked against a real history, and the share that alarms is the rate of false alarms.
"""

import json
import random
import time
from argparse import Namespace
from pathlib import Path

from benchmarks.support.report import Report, main, parser_for, under
from benchmarks.support.roundhouse import open_bench
from benchmarks.support.timing import require

CHATTER = "".join(f"step {step}, loss 2.302585, batch cost 0.20713 s\n" for step in range(100))
USES = "AVG_GPU_USE=91.40\nAVG_CPU_USE=212.75\nMAX_GPU_MEMORY_USE= 7421\n"


def index_file(generation: int, name: str, model: str, speed: float) -> str:
    averages = f"\tAvg: {32 / speed:.4f} s/step\n\tFPS: {speed:.3f} samples/s\n"
    record = {"log_file": f"logs/{name}", "model_name": model, "gpu_num": 1, "run_mode": "sp"}
    endings = {
        1: averages,
        2: f"{USES}{averages}FINAL_RESULT={speed:.3f}\n" + json.dumps(record | {"index": "speed"}),
        3: USES + averages + json.dumps(record | {"index": 1, "FINAL_RESULT": speed}),
    }
    return CHATTER + endings[generation]


def write_archive(archive: Path, versions: int, cases: int) -> None:
    chance = random.Random(0)
    for version in range(versions):
        index, logs = (archive / f"log_1.{version}" / name for name in ("index", "train_log"))
        index.mkdir(parents=True)
        logs.mkdir()
        for case in range(cases):
            name = f"model{case}_speed_1gpus"
            (index / name).write_text(index_file(case % 3 + 1, name, f"model{case}", chance.gauss(100, 3)))
            (logs / name).write_text(CHATTER)


def measure(report: Report, options: Namespace) -> None:
    side = 10 if options.smoke else 100
    with open_bench() as bench:
        write_archive(bench.folder / "archive", versions=side, cases=side)
        counts = []
        for what, target in (("Importing", under(60)), ("Importing again", None)):
            began = time.monotonic()
            bench.manage("import_logs", bench.folder / "archive")
            report.add(f"{what} {side**2:,} files", time.monotonic() - began, "s", target)
            counts.append(bench.query("select count(*) from scheduler_app_result")[0][0])
        outcomes = bench.query(
            "select verdict from scheduler_app_result join scheduler_app_series series"
            " on series.id = series_id where metric = 'speed'"
        )
    require(len(outcomes) == side**2 and counts[0] == counts[1], "Each file must be imported exactly once.")
    report.add("Results stored", counts[0])
    alarms = sum(row["verdict"] == "regression" for row in outcomes)
    report.add("Speeds that raised a false alarm", 100 * alarms / len(outcomes), "%", under(2))


if __name__ == "__main__":
    main("import_logs", measure, parser_for(__doc__))
