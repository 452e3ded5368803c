"""Runs a program under torchrun, and skips Python's shutdown, in which gloo's threads sometimes abort."""

import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist

sys.argv = sys.argv[1:]
sys.path[0] = str(Path.cwd())
runpy.run_path(sys.argv[0], run_name="__main__")
ended = dist.FileStore(f"{os.environ['SCRATCH']}/ended", -1)
ended.set(os.environ["RANK"], "")
ended.wait([str(rank) for rank in range(int(os.environ["WORLD_SIZE"]))])
os._exit(0)
