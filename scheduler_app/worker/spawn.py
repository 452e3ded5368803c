"""Brings the trainer processes up, in the right Python and with the right environment."""

from __future__ import annotations

import io
import json
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from scheduler_app.wire.frames import CHUNK
from scheduler_app.wire.imports import import_quickly
from scheduler_app.worker import processes
from scheduler_app.worker.channel import Channel

SETUP_VARIABLE = "ROUNDHOUSE_TRAINER"
RESTART = "import sys; sys.path[0] = sys.argv[1]; from scheduler_app.worker import spawn; spawn.restarted()"


@dataclass(frozen=True)
class Trainer:
    pid: int
    channel: Channel


def fork_trainers(count: int, closing: list[int]) -> tuple[list[Trainer], int]:
    """Each waits for its setup. Also returns a pipe with all that they print."""
    output, printed = os.pipe()
    trainers: list[Trainer] = []
    for _ in range(count):
        trainers.append(_fork(printed, [*closing, output, *(each.channel.reads for each in trainers)]))
    os.close(printed)
    return trainers, output


def _fork(printed: int, closing: list[int]) -> Trainer:
    ours, theirs = (_roomy(end) for end in socket.socketpair())
    if pid := os.fork():
        os.close(theirs)
        return Trainer(pid, Channel(ours, ours))
    try:
        os.dup2(printed, 1)
        os.dup2(printed, 2)
        for descriptor in (*closing, ours, printed):
            os.close(descriptor)
        processes.adopt_orphans()
        _start(Channel(theirs, theirs))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _roomy(end: socket.socket) -> int:
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * CHUNK)
    return end.detach()


def _start(channel: Channel) -> NoReturn:
    setup = channel.receive()
    os.environ.update(_variables(setup))
    # A fork that has torch loaded starts seconds sooner, but CUDA does not survive a fork.
    if "torch" in sys.modules and setup["python"] == sys.executable and not setup["gpus"]:
        _train(channel, setup)
    os.environ[SETUP_VARIABLE] = json.dumps({"channel": channel.reads, "setup": setup | {"secrets": {}}})
    os.set_inheritable(channel.reads, True)
    program = str(Path(__file__).parents[2])
    os.execv(setup["python"], [setup["python"], "-c", RESTART, program])


def restarted() -> NoReturn:
    handed = json.loads(os.environ.pop(SETUP_VARIABLE))
    os.set_inheritable(handed["channel"], False)
    _train(Channel(handed["channel"], handed["channel"]), handed["setup"])


def _variables(setup: dict[str, Any]) -> dict[str, str]:
    variables = {
        "PYTHONHASHSEED": "0",  # or a vocabulary built from a set would differ from worker to worker
        "PYTHONUNBUFFERED": "1",
        "PATH": os.pathsep.join([str(Path(setup["python"]).parent), os.environ.get("PATH", os.defpath)]),
    }
    if setup["threads"]:
        variables["OMP_NUM_THREADS"] = str(max(1, setup["threads"] // setup["processes"]))
    # Without nvidia-smi no GPU was given out, and torch may use whichever it finds.
    if setup["gpus"] or setup["settings"]["gpus"] == 0 or shutil.which("nvidia-smi"):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(setup["gpus"])
    return variables | setup["secrets"]


def _train(channel: Channel, setup: dict[str, Any]) -> NoReturn:
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    # A data loader's process must not keep the channel open once the trainer is dead.
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, channel.reads, inheritable=False))
    sys.argv = [setup["job"]["entry"]]
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.FileIO(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )
        for number in (1, 2)
    )

    import_quickly("torch", "torch._dynamo")  # the first optimizer needs the second
    from scheduler_app.worker.trainer import serve

    try:
        serve(channel, setup)
    except (EOFError, ConnectionError):
        processes.exit_with_descendants()
    os._exit(1)


def _die_with(supervisor: int) -> None:
    while os.getppid() == supervisor:
        time.sleep(0.5)
    processes.exit_with_descendants()
