"""`python -P server.py ADDRESS FILE` runs the file, and then forks a process for each messenger that calls.

It prints a line once it listens, and ends when its standard input does.
"""

import atexit
import ctypes
import gc
import importlib
import importlib.util
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import time
import types
from pathlib import Path


def serve(address, preparation):
    """Returns only in a new process, with its request."""
    gc.disable()
    preloaded = {}
    atexit.register(spare, preloaded)  # the first to be registered is the last to run
    runpy.run_path(preparation, {"follow_python_path": follow_python_path})
    preloaded.update(sys.modules)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        os.write(1, b"listening\n")
        while 0 not in select.select([0, listener], [], [])[0]:
            with listener.accept()[0] as messenger:
                if not os.fork():
                    listener.close()
                    return fork_for(messenger)
    os._exit(0)


def spare(modules):
    """Taking the preloaded libraries apart would cost a third of a second at each exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
    for name in modules.keys() - {"__main__"}:
        if name.partition(".")[0] not in sys.stdlib_module_names:
            sys.modules.pop(name, None)
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # once Python has finished, and before torch's C++ destructors


def fork_for(messenger):
    """The process in between answers with the new one's status, or with its id, leaving it an orphan."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    packed, descriptors, _, _ = socket.recv_fds(messenger, 1 << 18, 4)
    if not packed:  # it was killed
        os._exit(0)
    request = marshal.loads(packed)
    *streams, folder = descriptors
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
    os.fchdir(folder)
    for descriptor in descriptors:
        os.close(descriptor)
    take_variables(request["variables"])
    between = os.getpid()
    if not (pid := os.fork()):
        while not request["waits"] and os.getppid() == between:  # until the test has adopted it
            time.sleep(0.001)
        return request
    try:
        os.closerange(0, 3)
        answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if request["waits"] else pid
        messenger.send(b"%d" % answer)
    finally:
        os._exit(0)


def take_variables(variables):
    """/proc shows them too, since that is how a LoopbackSshd finds the processes of its machine."""
    os.environ.clear()
    os.environ.update(variables)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    shown = b"\0".join(b"%s=%s" % variable for variable in os.environb.items())
    ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start - 1)


def start_as_python(arguments):
    """Does again what Python does at its start with its arguments, variables and streams."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = None
    sys.orig_argv = [sys.executable, *arguments]
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = output(1, "strict")
    sys.stderr = sys.__stderr__ = output(2, "backslashreplace")
    follow_python_path()


def follow_python_path():
    if folders := os.environ.get("PYTHONPATH"):
        sys.path[:0] = folders.split(os.pathsep)
        sys.modules.pop("sitecustomize", None)
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")


def output(descriptor, errors):
    by_line = descriptor == 2 or os.environ.get("PYTHONUNBUFFERED")
    return open(descriptor, "w", 1 if by_line else -1, errors=errors, closefd=False)


def run(arguments):
    """As Python does with this command line."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(code, vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-P", path, *rest]:
            sys.argv = [path, *rest]
            runpy.run_path(path, run_name="__main__")
        case _:
            sys.argv = arguments
            sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    arguments = serve(*sys.argv[1:])["arguments"]
    start_as_python(arguments)
    run(arguments)
