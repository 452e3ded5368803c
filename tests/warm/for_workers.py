"""Imports torch and our protocol, and lets a trainer keep them.

A real trainer often starts Python anew, since a script may set variables before it imports torch. Here
`os.execv` is replaced: it runs the same program in place, and then ends as Python does. A trainer that needs
another Python, or is given a variable that is read only at the start, still starts anew.
"""

import ctypes
import importlib
import os
import pkgutil
import sys
import traceback
from pathlib import Path

import psutil
import torch
import torch._dynamo

# Python or torch would have had to see these at its start.
READ_AT_THE_START = ("PYTHON", "LANG", "LC_", "LD_", "TORCH_", "PYTORCH_", "MKL_", "OPENBLAS_", "MALLOC_")
SERVERS_VARIABLES = dict(os.environ)
real_execv = os.execv


def execv(python, command):
    if python == sys.executable and "spawn.restarted()" in " ".join(command) and not needs_a_new_start():
        _, _, code, *arguments = command
        ctypes.pythonapi.Py_Exit(run_in_place(code, arguments))  # joins threads, runs atexit, flushes
    real_execv(python, command)


def needs_a_new_start():
    return any(name.startswith(READ_AT_THE_START) for name in changed_variables() - {"PYTHONPATH"})


def changed_variables():
    at_start = SERVERS_VARIABLES | psutil.Process().environ()
    return {name for name, value in os.environ.items() if at_start.get(name) != value}


def run_in_place(code, arguments):
    """As `python -c`. Returns the exit status."""
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    if "PYTHONPATH" in changed_variables():
        follow_python_path()  # noqa: F821 (server.py gives it)
    sys.argv = ["-c", *arguments]
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as exit:
        return exit.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def import_the_protocol():
    """Making its dataclasses is half of a short worker's work. The rest comes from the program as sent."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    protocol = importlib.import_module("scheduler_app.protocol")
    for module in pkgutil.iter_modules(protocol.__path__, "scheduler_app.protocol."):
        importlib.import_module(module.name)
    del sys.path[0], sys.modules["scheduler_app"]


import_the_protocol()
os.execv = execv
