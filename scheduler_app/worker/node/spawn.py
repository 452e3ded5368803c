"""Brings the trainer processes up, in the right Python and with the right environment."""

from __future__ import annotations

import io
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.messages import Launch, Setup, Workspace
from scheduler_app.worker import processes
from scheduler_app.worker.channel import Channel, send_logs
from scheduler_app.worker.gpus import visible_devices
from scheduler_app.worker.imports import import_quickly
from scheduler_app.worker.node import read_only
from scheduler_app.worker.world import variables as torchrun

RESTART = (
    "import sys; sys.path[0] = sys.argv[1]; from scheduler_app.worker.node import spawn; spawn.restarted()"
)


@dataclass
class Trainer:
    pid: int
    channel: Channel
    exit_code: int | None = None
    _waiting: threading.Lock = field(default_factory=threading.Lock)

    def wait(self) -> int:
        with self._waiting:
            if self.exit_code is None:
                _, status = os.waitpid(self.pid, 0)
                self.exit_code = os.waitstatus_to_exitcode(status)
        return self.exit_code


def fork_trainers(count: int, closing: list[int]) -> tuple[list[Trainer], int]:
    """Each waits for its Launch, Setup and Workspace. Also returns a pipe with all that they print."""
    output, printed = os.pipe()
    trainers: list[Trainer] = []
    for _ in range(count):
        of_others = [trainer.channel.reads for trainer in trainers]
        trainers.append(_fork(printed, [*closing, output, *of_others]))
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
        processes.wake_when_orphaned()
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


def launches_for(setup: Setup, python: str) -> list[Launch]:
    """One for each process."""
    variables = {
        "PYTHONHASHSEED": "0",  # or a vocabulary built from a set would differ from worker to worker
        "PYTHONUNBUFFERED": "1",
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)]),
    }
    if setup.recipe["source"] == "uv":  # or `uv run` would build another environment, inside the project
        variables |= {"UV_PROJECT_ENVIRONMENT": str(Path(python).parents[1]), "UV_NO_SYNC": "1"}
    if setup.threads:
        variables["OMP_NUM_THREADS"] = str(setup.threads)
    # Without nvidia-smi no GPU was given out, and torch may use whichever it finds.
    if setup.gpus or setup.training["gpus"] == 0 or shutil.which("nvidia-smi"):
        variables |= visible_devices(setup.gpus)
    # A fork that has torch loaded starts seconds sooner. But CUDA does not survive a fork, and many
    # variables are read only when Python or torch starts. A script must also end as Python does.
    may_stay = python == sys.executable and not setup.gpus and not setup.variables and setup.args is None
    by_process: list[dict[str, str]] = [{}] * setup.processes
    if setup.args is not None:
        of_machine = torchrun.of_machine(setup)
        by_process = [of_machine | torchrun.of_process(setup, index) for index in range(setup.processes)]
    return [Launch(python, variables | own | setup.variables | setup.secrets, may_stay) for own in by_process]


def _start(channel: Channel) -> NoReturn:
    launch = channel.expect(Launch)
    os.environ.update(launch.variables)
    if launch.may_stay and "torch" in sys.modules:
        _train(channel)
    os.set_inheritable(channel.reads, True)
    program = str(Path(__file__).parents[3])
    os.execv(launch.python, [launch.python, "-c", RESTART, program, str(channel.reads)])


def restarted() -> NoReturn:
    descriptor = int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    _train(Channel(descriptor, descriptor))


def _train(channel: Channel) -> NoReturn:
    setup = channel.expect(Setup)
    workspace = channel.expect(Workspace)
    if setup.logs:
        send_logs(channel)
    if workspace.leash:  # while this process has one thread
        processes.start_witness(Path(workspace.leash))
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    channel.close_in_forks()
    read_only.protect(setup.data, Path(workspace.folder))
    sys.argv = [setup.entry]
    sys.stdout = _unbuffered(1)
    sys.stderr = _unbuffered(2)

    if setup.is_command:
        from scheduler_app.worker.commands.command import run_command

        run_command(channel, setup, workspace)
    if setup.args is not None:
        from scheduler_app.worker.commands.script import run_script

        run_script(channel, setup, workspace)

    import_quickly("torch", "torch._dynamo")  # the first optimizer needs the second
    from scheduler_app.worker.jobs.loop import serve

    try:
        serve(channel, setup, workspace)
    except (EOFError, ConnectionError):
        processes.exit_with_descendants()
    os._exit(1)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    file = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)


def _die_with(supervisor: int) -> None:
    while os.getppid() == supervisor:
        time.sleep(0.5)
    processes.exit_with_descendants()
