"""Makes a Python process of a command like a script's process, once it has imported torch."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel, send_logs
from scheduler_app.worker.errors import describe
from scheduler_app.worker.host_socket import ADDRESS, connect
from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.patching import around
from scheduler_app.worker.scripts.activity import keep_reporting_activity
from scheduler_app.worker.scripts.preparing import prepare
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.world import siblings


def attach(environment: dict[str, str], folder: str) -> None:
    """`environment` and `folder` are those that the process was started with."""
    channel, setup, workspace = connect(environment[ADDRESS])
    channel.close_in_forks()
    if setup.logs:
        send_logs(channel)
    if siblings.STARTED_AS in environment:
        workspace = replace(workspace, index=int(environment["LOCAL_RANK"]))
    Guest(channel, setup, workspace, environment, folder).install()


class Guest(ScriptProcess):
    def __init__(
        self,
        channel: Channel,
        setup: m.Setup,
        workspace: m.Workspace,
        environment: dict[str, str],
        folder: str,
    ) -> None:
        super().__init__(channel, setup, workspace)
        self.environment = environment
        self.folder = folder
        self._has_failed = False
        # A script's copies are started by the supervisor.
        self._has_siblings = siblings.STARTED_AS in environment or not setup.is_command
        self._wait_for_siblings: Callable[[], None] = lambda: None

    def install(self) -> None:
        prepare(self)
        when_imported("torch.distributed.launcher.api", self._replace_launcher)
        around(sys, "excepthook", self._report)
        around(sys, "exit", self._note_exit)
        atexit.register(self._end)
        threading.Thread(
            target=keep_reporting_activity, args=[self.channel, lambda: self.run is not None], daemon=True
        ).start()

    def start_siblings(self) -> None:
        if self._has_siblings or self.setup.processes == 1:
            return
        self._has_siblings = True
        command = [sys.executable, *sys.orig_argv[1:]]
        others = range(1, self.setup.processes)
        name, self._wait_for_siblings = siblings.start(
            self.setup, lambda _: command, others, self.environment, self.folder
        )
        os.environ[siblings.STARTED_AS] = name

    def _replace_launcher(self, api: ModuleType) -> None:
        around(api, "launch_agent", self._launch)

    def _launch(self, launch: Any, config: Any, entrypoint: Any, arguments: list[Any], **options: Any) -> Any:
        """torchrun's. The run has the ranks already, so this only starts the machine's share of them."""
        setup = self.setup
        if not isinstance(entrypoint, str):
            return launch(config, entrypoint, arguments, **options)
        if config.nproc_per_node not in (1, setup.processes):
            self.warn(
                f"The command asks for {config.nproc_per_node} processes on each machine, and gets "
                f"{setup.processes}. Set gpus or procs to change that."
            )

        def command_of(index: int) -> list[str]:
            return [entrypoint, *(str(word).replace("${local_rank}", str(index)) for word in arguments)]

        own = self.workspace.index
        indices = range(setup.processes) if setup.is_command else range(own, own + 1)
        _, wait = siblings.start(setup, command_of, indices, os.environ)
        wait()
        return dict.fromkeys(indices)

    def _report(self, show: Callable[..., None], kind: type, error: BaseException, traceback: Any) -> None:
        """What a process that does not train makes of its errors is the command's business."""
        show(kind, error, traceback)
        self._has_failed = True
        if self.run or self.has_opened_world:
            if self.run:
                self.run.send_last_values()
            self.channel.send(describe(error, self.workspace.folder))

    def _note_exit(self, leave: Callable[..., None], status: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._has_failed = bool(status)
        leave(status)

    def _end(self) -> None:
        if not (self.is_a_fork or self._has_failed):
            self.end()
            self._wait_for_siblings()
