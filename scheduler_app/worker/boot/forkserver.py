"""Imports torch once, then forks a process for each request. Local workers start in milliseconds.

Run by path, with a socket as standard input. A request is `python -c`'s arguments as JSON, and
carries the new process's stream and its standard error.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback


def main() -> None:
    requests = socket.socket(fileno=0)
    gc.disable()  # it would take a good part of the time
    # Making the first optimizer would import this one, which takes as long as torch itself.
    for module in ("torch", "torch._dynamo"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 2)
        if not request:
            os._exit(0)
        if not os.fork():
            requests.detach()
            become(json.loads(request), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def become(arguments: list[str], stream: int, errors: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for standard, descriptor in enumerate((stream, stream, errors)):
        os.dup2(descriptor, standard)
    os.close(stream)
    os.close(errors)
    sys.argv = ["-c", *arguments[1:]]
    try:
        exec(arguments[0], {"__name__": "__main__"})
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
