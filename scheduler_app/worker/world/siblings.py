"""Starts the other processes of a machine whose command runs only once.

A launcher that the command names has them started at once. Without one, the process that first opens the
world runs its own command line again for each. So what a shell script does before that happens once on a
machine.
"""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import uuid
from collections.abc import Callable, Mapping
from typing import NoReturn

from scheduler_app.protocol.messages import Setup
from scheduler_app.worker.world import variables

STARTED_AS = "ROUNDHOUSE_SIBLINGS"  # names one set of processes that were started together


def start(
    setup: Setup,
    command_of: Callable[[int], list[str]],
    indices: range,
    environment: Mapping[str, str],
    folder: str | None = None,
) -> tuple[str, Callable[[], None]]:
    """Returns the name of the set, and what waits for its end.

    If one fails, this process ends in the same way.
    """
    name = uuid.uuid4().hex
    watchers = []
    for index in indices:
        own = {**environment, **variables.of_process(setup, index), STARTED_AS: name}
        process = subprocess.Popen(command_of(index), env=own, cwd=folder)
        watchers.append(threading.Thread(target=_share_failure, args=[process], daemon=True))
        watchers[-1].start()

    def wait() -> None:
        for watcher in watchers:
            watcher.join()

    return name, wait


def end_like(status: int) -> NoReturn:
    """A shell gives 128 and the number of the signal that has killed its child."""
    number = status - 128 if status > 128 else -status
    if number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        os.kill(os.getpid(), number)
    os._exit(status if status >= 0 else 128 - status)


def _share_failure(process: subprocess.Popen[bytes]) -> None:
    if status := process.wait():
        end_like(status)
