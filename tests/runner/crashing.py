"""`python -m tests.runner.crashing MOMENT ARGUMENTS…` is a `manage.py` that is killed at that moment of
its second checkpoint with rounds in it."""

import os
import signal
import sys

import django

from dashboard.manage import main

moment = sys.argv.pop(1)
django.setup()

from scheduler_app.engine.storage import checkpoint_files, checkpoints  # noqa: E402
from scheduler_app.runner.batch import Batch  # noqa: E402

checkpoints.INTERVAL = 0
committed = []
save_file, write = checkpoint_files.save_file, Batch.write


def die_if(now):
    if now == moment and len(committed) >= 2:
        os.kill(os.getpid(), signal.SIGKILL)


def half_saved(tensors, path, metadata):
    save_file(tensors, path, metadata)
    if moment == "writing" and len(committed) >= 2:
        os.truncate(path, path.stat().st_size // 2)
    die_if("writing")


def written(batch, run):
    write(batch, run)
    if "checkpoints" in batch.run:
        die_if("committing")


def pruning(self, prune=checkpoints.Checkpoints._prune):
    die_if("committed")
    prune(self)
    committed.extend([True] if self.pointers[0]["rounds"] else [])


checkpoint_files.save_file, Batch.write, checkpoints.Checkpoints._prune = half_saved, written, pruning
main()
