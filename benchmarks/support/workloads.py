"""The two sizes of workloads/mlp.py that are compared with peers."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WORKLOADS = ROOT / "benchmarks" / "workloads"
MLP = WORKLOADS / "mlp.py"
CHAR_GPT = ROOT / "jobs" / "char_gpt.py"


@dataclass(frozen=True)
class Workload:
    hidden: int
    layers: int
    local_steps: int
    batch_size: int
    lr: float = 0.01

    @property
    def model_bytes(self) -> int:
        widths = [784, *[self.hidden] * self.layers, 10]
        return 4 * sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))

    @property
    def settings(self) -> dict[str, Any]:
        params = {"hidden": self.hidden, "layers": self.layers}
        return {
            "local_steps": self.local_steps,
            "batch_size": self.batch_size,
            "lr": self.lr,
            "param": params,
        }


SMALL = Workload(hidden=128, layers=1, local_steps=10, batch_size=32)  # 101,770 values
LARGE = Workload(hidden=4608, layers=2, local_steps=1, batch_size=2)  # 24.9M values, 100 MB


def large(smoke: bool) -> Workload:
    return replace(LARGE, hidden=1024) if smoke else LARGE
