"""Lets a local script's trainer keep the torch that it was forked with, which spares it two seconds.

A real one starts Python anew, since a script may set variables before it imports torch. Here `os.execv` is
replaced in the worker: it runs the same program in place, and then ends as Python does. A run that sets
variables or has GPUs still starts anew, as do those of tests marked `cold`, of commands and over SSH.
"""

import ctypes
import os
import sys
import traceback

# Every trainer gets these, and `_run_in_place` sees to them or nothing has read them yet.
USUAL_VARIABLES = {"PATH", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"}


def keep_torch(monkeypatch):
    """Has this file run in each local worker, before the worker program."""
    from scheduler_app.backends.local import LocalMachine

    run_python = LocalMachine.run_python
    prelude = f"__import__('runpy').run_path({__file__!r})['replace_execv']()\n"
    monkeypatch.setattr(
        LocalMachine, "run_python", lambda machine, code, *rest: run_python(machine, prelude + code, *rest)
    )


def replace_execv():
    real_execv, variables_at_import = os.execv, dict(os.environ)

    def execv(python, command):
        os.execv = real_execv
        changed = {name for name, value in os.environ.items() if variables_at_import.get(name) != value}
        if python == sys.executable and changed <= USUAL_VARIABLES and "torch" in sys.modules:
            _, _, code, *arguments = command
            ctypes.pythonapi.Py_Exit(_run_in_place(code, arguments))  # joins threads, runs atexit, flushes
        real_execv(python, command)

    os.execv = execv


def _run_in_place(code, arguments):
    """As `python -c`. Returns the exit status."""
    if threads := os.environ.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    sys.argv = ["-c", *arguments]
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as exit:
        return exit.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
