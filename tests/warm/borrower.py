"""`python borrower.py DESCRIPTOR manage.py …` runs a command whose workers come from a lent fork server."""

import runpy
import socket
import sys
from pathlib import Path
from types import SimpleNamespace


def borrow(local):
    local.warm_up = lambda: server


if __name__ == "__main__":
    _, descriptor, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).parent)
    server = SimpleNamespace(requests=socket.socket(fileno=int(descriptor)))

    from scheduler_app.worker.imports import when_imported

    when_imported("scheduler_app.backends.local", borrow)
    runpy.run_path(sys.argv[0], run_name="__main__")
