"""The processes of a run's workers, with the ranks that torch.distributed users know."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from scheduler_app.models import JobRun, Worker


@dataclass(frozen=True)
class Process:
    worker: Worker
    world_rank: int
    local_rank: int  # among the run's processes on its node
    node_rank: int
    pid: int | None
    gpus: list[str]  # UUIDs
    usage: dict[str, Any]  # engine.machines.ProcessUsage

    @property
    def gpu_indices(self) -> list[int]:
        node = self.worker.node
        known = [*(node.facts.get("gpus", []) if node else []), *self.worker.usage.get("gpus", [])]
        return sorted({gpu["index"] for gpu in known if gpu["uuid"] in self.gpus})


def processes_of(run: JobRun, workers: Iterable[Worker]) -> Iterator[Process]:
    """Those of each rank's latest start."""
    count = run.spec.processes
    on_node: Counter[str] = Counter()
    for worker in {worker.rank: worker for worker in workers}.values():
        pids = dict(enumerate([worker.pid, *worker.follower_pids]))
        usages = dict(enumerate(worker.usage.get("processes", []) if count > 1 else [worker.usage]))
        for index in range(count):
            on_node[worker.node_name] += 1
            yield Process(
                worker,
                world_rank=worker.rank * count + index,
                local_rank=on_node[worker.node_name] - 1,
                node_rank=list(on_node).index(worker.node_name),
                pid=pids.get(index),
                gpus=worker.gpus[index::count],
                usage=usages.get(index, {}),
            )
