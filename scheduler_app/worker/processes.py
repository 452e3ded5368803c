"""The job's processes: which files they write, and that none outlives its worker."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
CLONE_FILES = 0x400
CLONE_PARENT = 0x8000
WITNESS_STACK = 1 << 16
GRACE = 5.0
CPU_TIME_FIELDS = slice(11, 15)  # of `_status`: user and system time, its own and its dead children's
LOOPBACK_ONLY = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)


def adopt_orphans() -> None:
    """Keeps even a daemonized grandchild among this process's descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wake_when_orphaned() -> None:
    """A parent that is killed while it has this process paused would leave it so for ever."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)


def kill_descendants() -> None:
    deadline = time.monotonic() + GRACE
    while True:
        # A scan can miss a child that is being adopted at that moment, so finding none is checked again.
        pids = _descendants() or _descendants()
        if not pids or time.monotonic() >= deadline:
            return
        _signal(pids, signal.SIGKILL)
        time.sleep(0.005)


def exit_with_descendants() -> NoReturn:
    kill_descendants()
    if sys.platform != "linux":  # there is no /proc to find them in, but most are in our group
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def files_being_written() -> set[Path]:
    """Those that a descendant has open for writing. Only Linux tells."""
    found = set()
    for pid in _descendants():
        with suppress(OSError):
            for link in list(Path(f"/proc/{pid}/fd").iterdir()):
                with suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        found.add(link.readlink())
    return found


def descendants_ticks() -> int:
    """The CPU time that the living ones have used. Only Linux tells."""
    ticks = 0
    for pid in _descendants():
        with suppress(OSError):
            ticks += sum(map(int, _status(Path(f"/proc/{pid}"))[CPU_TIME_FIELDS]))
    return ticks


def pause_descendants() -> None:
    """Returns once they all stand still. One that waits for a device may take a moment."""
    deadline = time.monotonic() + GRACE
    while True:
        pids = list(filter(_is_moving, _descendants()))
        if not pids or time.monotonic() >= deadline:
            return
        _signal(pids, signal.SIGSTOP)
        time.sleep(0.005)


def continue_descendants() -> None:
    _signal(_descendants(), signal.SIGCONT)


def start_witness(leash: Path) -> None:
    """Starts a sibling that shares this process's open files, and waits for the end of the pipe `leash`.

    Death closes a process's files, and a half-written one then looks like any other. With a witness they stay
    open until the supervisor has seen which they are, and lets go of the leash. Only Linux can do this.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        stack = ctypes.create_string_buffer(WITNESS_STACK)
        libc.fopen.restype = ctypes.c_void_p
        top = ctypes.c_void_p(ctypes.addressof(stack) + WITNESS_STACK)
        pipe = ctypes.c_void_p(libc.fopen(bytes(leash), b"re"))
        libc.clone(libc.fgetc, top, CLONE_FILES | CLONE_PARENT | signal.SIGCHLD, pipe)


def _signal(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _is_moving(pid: int) -> bool:
    with suppress(OSError):
        state, *_ = _status(Path(f"/proc/{pid}"))
        return state not in b"TtZ"
    return False


def _status(process: Path) -> list[bytes]:
    """The fields after its name."""
    return (process / "stat").read_bytes().rpartition(b")")[2].split()


def _descendants() -> list[int]:
    """The living ones. A zombie whose threads are still ending has not yet given up its children."""
    children: dict[int, list[int]] = {}
    zombies = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent = _status(process)[:2]
            children.setdefault(int(parent), []).append(int(process.name))
            if state == b"Z":
                zombies.add(int(process.name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return [pid for pid in found[1:] if pid not in zombies]


def take_seat(path: Path) -> None:
    """Holds the lock on `path` until this process ends, having ended the worker that held it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seat = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    began = time.monotonic()
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(seat, b"%12d" % os.getpid(), 0)
            return
        waited = time.monotonic() - began
        if waited > 0.2:  # by then the holder has written its id, or has left by itself
            with suppress(OSError, ValueError):
                holder = int(os.pread(seat, 12, 0))
                os.kill(holder, signal.SIGTERM if waited < GRACE else signal.SIGKILL)
                os.kill(holder, signal.SIGCONT)
        time.sleep(0.02)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One worker of this node at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:  # a forked child may still hold the file
            fcntl.flock(lock, fcntl.LOCK_UN)
