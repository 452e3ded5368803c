import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from scheduler_app import actions
from scheduler_app.models import Coordinator
from scheduler_app.runner.headless import run_to_end
from scheduler_app.spec.project import COMMAND
from tests.scripts.conftest import script  # noqa: F401
from tests.training import journal

PROGRAMS = Path(__file__).with_name("programs")


@dataclass
class Outcome:
    files: Path
    scratch: Path

    @property
    def names(self):
        found = {path.relative_to(self.files) for path in self.files.rglob("*") if path.is_file()}
        given = {path.relative_to(PROGRAMS) for path in PROGRAMS.iterdir()}
        return sorted(str(name) for name in found - given if name.suffix != ".pyc")

    @property
    def weights(self):
        return torch.load(self.files / "model.pt", map_location="cpu")

    @property
    def metrics(self):
        return json.loads((self.files / "metrics.json").read_text())

    @property
    def steps(self):
        """What each rank did at each step. A step that was taken again counts as it was taken last."""
        return {(entry.pop("rank"), entry.pop("step")): entry for entry in journal(self.scratch)}


class Programs:
    """Runs one of the programs, under torchrun or as a run."""

    def __init__(self, folder):
        self.folder = folder
        self._count = 0

    def under_torchrun(self, name, ranks, *flags):
        scratch = self.new_scratch(flags)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        variables = {"SCRATCH": str(scratch), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        variables["CUDA_VISIBLE_DEVICES"] = ""
        subprocess.run(
            [*command, f"--nproc-per-node={ranks}", str(Path(__file__).with_name("to_its_end.py")), name],
            cwd=scratch / "code",
            env=os.environ | variables,
            check=True,
        )
        return Outcome(scratch / "code", scratch)

    def run(self, words, *flags, variables=(), **settings):
        """`words` are a script's name and its arguments, or a command.

        `flags` are files that common.py obeys.
        """
        scratch = self.new_scratch(flags)
        code = scratch / "code"
        if words[0].endswith(".py"):
            job, args = actions.snapshot(code / words[0], words[1:]), words[1:]
        else:
            job, args = actions.snapshot(code, words, entry=COMMAND), words
        given = {"args": args, "nodes": 2, "cpus": 0.1, "env": [f"SCRATCH={scratch}", *variables]} | settings
        coordinator = Coordinator.for_this_process(takes_queue=False)
        run = actions.submit(job, given, coordinator=coordinator).runs.get()
        run_to_end(coordinator)
        run.refresh_from_db()
        print(run.message, *run.output.values_list("text", flat=True))  # for a test that fails
        return run, Outcome(run.files_folder, scratch)

    def new_scratch(self, flags):
        self._count += 1
        scratch = self.folder / f"scratch-{self._count}"
        shutil.copytree(PROGRAMS, scratch / "code", ignore=shutil.ignore_patterns("__pycache__"))
        for flag in flags:
            (scratch / flag).touch()
        return scratch


@pytest.fixture
def programs(transactional_db, tmp_path):
    return Programs(tmp_path)
