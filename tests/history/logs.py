"""Index files of each generation, and runs stored as the runner would store them."""

import json
import time

from scheduler_app.models import JobRun, State
from tests.dashboard.people import queue

FIRST = """\
W0712 device_context.cc:259] Please NOTE: device: 0, CUDA Capability: 70
avg_gpu_use=88.10
avg_cpu_use=140.25

================ Benchmark Result ================
total_step: 200
batch_size: 32
average latency (origin result):
\tAvg: 0.260 s/step
\tFPS: 123.077 examples/s
average latency (skip 3 steps):
\tAvg: 0.250 s/step
\tMin: 0.241 s/step
\tMax: 0.270 s/step
\tFPS: 128.000 examples/s

"""


def second(index="speed", result="160.000", markers="", **record):
    record = {
        "index": index,
        "log_file": "logs/toynet_speed_1_sp",
        "gpu_num": 1,
        "model_name": "toynet",
    } | record
    return f"""\
{markers}
AVG_GPU_USE=91.40
AVG_CPU_USE=212.75
average latency of 120 steps, skip 0 step:
\tAvg: 0.230 s/step
\tFPS: 139.130 samples/s
average latency of 120 steps, skip 5 steps:
\tAvg: 0.200 s/step
\tFPS: {result} samples/s
FINAL_RESULT={result}
{json.dumps(record)}
"""


def third(result=1210.5, markers="", **record):
    usual = {
        "log_file": "logs/toynet_1_1_sp",
        "model_name": "toynet",
        "run_mode": "sp",
        "index": 1,
        "gpu_num": 1,
    }
    record = usual | {"FINAL_RESULT": result, "JOB_FAIL_FLAG": 0, "UNIT": "images/s"} | record
    return f"{markers}\naverage ips of 90 steps, skip 4 steps:\n{json.dumps(record)}\n"


def write_batch(folder, files):
    """A name with no folder in it goes under index/."""
    for name, content in files.items():
        path = folder / (name if "/" in name else f"index/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def finish(run, speed=100.0, *, rounds=None, samples=(), result=None, **environment):
    """`rounds` are the seconds that each took for 1,000 samples. `samples` are (seconds in, usage)."""
    began = time.time()
    run.environment = {"torch": "2.8.0", "device": "cpu", "device_name": "Some CPU"} | environment
    run.attempt, run.result = run.attempt + 1, result or {}
    run.rounds.all().delete()
    workers = [run.workers.create(rank=rank, environment=run.environment) for rank in range(run.spec.nodes)]
    unused = ("steps", "pushed_bytes", "pulled_bytes", "weight_norm", "delta_norm", "loss", "slowest_rank")
    unused += tuple(f"{part}_seconds" for part in ("train", "transfer", "merge", "recover"))
    counts = {"workers": len(workers), "survivors": len(workers)} | dict.fromkeys(unused, 0)
    for number, seconds in enumerate(rounds or [1000 / speed] * 3):
        run.rounds.create(number=number, samples=1000, started_at=began + number, seconds=seconds, **counts)
    for offset, usage in samples:
        run.samples.create(worker=workers[0], time=began + offset, usage=usage)
    run.let_go(State.FINISHED)
    return JobRun.objects.get(pk=run.pk)


def stored_run(path, speed=100.0, user=None, **settings):
    return finish(queue(path, user, **settings).runs.get(), speed)
