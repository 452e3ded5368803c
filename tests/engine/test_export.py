"""Reading a checkpoint takes little more memory than what is kept of it."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.storage import checkpoint_files as files
from scheduler_app.engine.storage.export import export
from scheduler_app.protocol.layout import Layout, TensorSpec

COUNT = 25_000_000


def growth(work):
    """Of this process's peak memory, in bytes."""

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    work()
    return peak() - before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_an_export_holds_no_whole_tensor_and_a_resume_holds_each_once(tmp_path):
    weights, checkpoint, target = torch.randn(COUNT), tmp_path / "checkpoint", tmp_path / "model"
    layout = Layout([TensorSpec("w", "trainable", "bfloat16", (COUNT,), ("tied",))])
    files.save_snapshot(checkpoint, layout, files.Snapshot(Progress(), weights, []))
    pointers = [{"file": checkpoint.name, "rounds": 0, "best": None, "frozen": None}]

    assert growth(lambda: export(tmp_path, pointers, target, best=False, extras=False)) < 0.4 * weights.nbytes
    assert growth(lambda: files.load_snapshot(checkpoint)) < 1.4 * weights.nbytes
    exported = load_file(target)
    assert torch.equal(exported["w"], weights.bfloat16()) and torch.equal(exported["tied"], exported["w"])
