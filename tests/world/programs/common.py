"""A small regression, and the records that the tests compare."""

import json
import os
import signal
import time
from pathlib import Path

import torch

RANK = int(os.environ.get("RANK", 0))
SCRATCH = Path(os.environ["SCRATCH"])
ON_GPU = (SCRATCH / "gpu").exists()
DEVICE = "cuda" if ON_GPU else "cpu"
ROWS = 48
INPUTS = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(1))
TARGETS = INPUTS @ torch.tensor([1.0, -2.0, 0.5, 3.0])


def make_model():
    """Seeded by rank, so that only DDP's broadcast makes them equal."""
    torch.manual_seed(RANK)
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))


def errors(model, rows):
    assert all(weight.is_cuda == ON_GPU for weight in model.parameters())
    return (model(INPUTS.to(DEVICE)[rows]).squeeze(1) - TARGETS.to(DEVICE)[rows]).square()


def note(step, rows, optimizer):
    """Also brings about the fault that a test has asked for, once."""
    fault = SCRATCH / f"kill {RANK} at {step}"
    if fault.exists():
        fault.rename(SCRATCH / "killed")
        os.kill(os.getpid(), signal.SIGKILL)
    if (SCRATCH / "killed").exists() and (SCRATCH / "is replaced").exists() and not WAS_KILLED_BEFORE:
        time.sleep(1)  # or the survivors might end before the replacement is ready
    counts = [int(state["step"]) for state in optimizer.state.values() if "step" in state]
    entry = {"rank": RANK, "step": step, "rows": rows.tolist(), "lr": optimizer.param_groups[0]["lr"]}
    with (SCRATCH / "journal").open("a") as journal:
        journal.write(json.dumps(entry | {"counted": max(counts, default=0)}) + "\n")


def save(model, **metrics):
    if RANK == 0:
        torch.save(model.state_dict(), "model.pt")
        Path("metrics.json").write_text(json.dumps(metrics))


def make_optimizer(model):
    kind = torch.optim.Adam if (SCRATCH / "adam").exists() else torch.optim.SGD
    return kind(model.parameters(), lr=0.05)


WAS_KILLED_BEFORE = (SCRATCH / "killed").exists()
