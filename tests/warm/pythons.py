"""Starts the waiting Pythons of this test process, and sends workers and commands to them."""

import atexit
import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil

from scheduler_app.backends import local
from scheduler_app.worker.processes import PR_SET_CHILD_SUBREAPER

HERE = Path(__file__).parent
# It is set during a test that is marked `cold`. Its prefix passes it to workers, which thus get a fork server
# of their own.
COLD = "PYTORCH_STARTS_COLD"
WORKERS_ADDRESS = "WARM_WORKERS_ADDRESS"
MAY_FORK = sys.platform == "linux" and not shutil.which("nvidia-smi")  # as for `local.warm_up`
MESSENGER = [sys.executable, "-SI", str(HERE / "messenger.py")]
SERVERS_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "PASSIVE"}
_one_at_a_time = threading.RLock()


def is_warm():
    return MAY_FORK and COLD not in os.environ


def workers_address():
    with _one_at_a_time:
        return _start_server("for_workers.py")


def commands_address():
    with _one_at_a_time:
        return _start_server("for_commands.py", forked_by=workers_address())


@cache
def _start_server(preparation, forked_by=None):
    """Returns its address once it listens. It ends with this process, which holds its standard input."""
    folder = tempfile.mkdtemp(prefix="roundhouse-warm-", dir="/tmp")  # an address must be short
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    address = f"{folder}/socket"
    if forked_by:
        python, variables = [*MESSENGER, forked_by], {WORKERS_ADDRESS: forked_by}
    else:
        # `take_variables` of server.py writes over this.
        python, variables = [sys.executable], {"ROOM_FOR_OTHER_VARIABLES": " " * 2**15}
    server = subprocess.Popen(
        [*python, "-P", HERE / "server.py", address, HERE / preparation],
        env=SERVERS_VARIABLES | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd="/",
    )
    atexit.register(server.communicate)
    assert server.stdout.readline(), f"{preparation} failed"
    return address


def popen(arguments, **options):
    """As `subprocess.Popen` of Python with these arguments. The process is really this one's child."""
    address = commands_address()
    reads, writes = os.pipe()
    with _one_at_a_time, _adopting_orphans(), os.fdopen(reads) as told:
        with os.fdopen(writes, "w"):
            messenger = [*MESSENGER, "--tell", str(writes), address, *arguments]
            process = subprocess.Popen(messenger, pass_fds=[writes], **options)
        pid = int(told.read())
        os.waitpid(process.pid, 0)
        while psutil.Process(pid).ppid() != os.getpid():
            time.sleep(0.001)
    process.pid = pid
    return process


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def warm_local_workers(address=workers_address):
    """The fork server that they come from is itself forked, so that a new one costs next to nothing."""
    start_python = local.start_python

    def start(arguments, variables, **streams):
        if is_warm() and arguments[-1].endswith("forkserver.py"):
            arguments = [*MESSENGER[1:], address(), *arguments]
        return start_python(arguments, variables, **streams)

    local.start_python = start


def warm_login():
    """Shell text for a LoopbackSshd's login. It changes only how a worker and the check of GPUs start."""
    if not is_warm():
        return ""
    python = f"{Path(sys.executable).parent}/python3*"
    messenger = shlex.join([*MESSENGER, workers_address()])
    replace = shlex.join(["sed", f"1s|^\\(exec \\)*{python} -c |exec {messenger} -c |"])
    return f"""
SSH_ORIGINAL_COMMAND=$(printf %s "$SSH_ORIGINAL_COMMAND" | {replace})
[ "$SSH_ORIGINAL_COMMAND" != sh ] || SSH_ORIGINAL_COMMAND={shlex.quote(f"{replace} | sh")}
"""
