"""Runs a user's script as `python train.py` would, and lets it join the run.

Nothing here imports torch, since a script may set variables first that torch reads only once. What must be
done to torch or to a training framework is done when the script imports it.
"""

from __future__ import annotations

import os
import platform
import random
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import roundhouse
from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.errors import JobError, describe
from scheduler_app.worker.imports import when_imported
from scheduler_app.worker.resources import cpu_name, cpus, installed_version, machine_facts
from scheduler_app.worker.scripts.activity import keep_reporting_activity
from scheduler_app.worker.scripts.frameworks import adapt_when_imported
from scheduler_app.worker.scripts.outputs import Outputs
from scheduler_app.worker.scripts.stack import Stack

if TYPE_CHECKING:
    from scheduler_app.worker.scripts.script_run import ScriptRun


class Script:
    def __init__(self, channel: Channel, setup: m.Setup, workspace: m.Workspace) -> None:
        self.channel, self.setup, self.workspace = channel, setup, workspace
        self.rank = setup.rank * setup.processes + workspace.index
        self.world_size = setup.training["nodes"] * setup.processes
        self.stack = Stack(workspace.folder)
        self.outputs = Outputs(self.stack)
        self.run: ScriptRun | None = None  # once it has joined
        self.wound: set[int] = set()  # the loaders whose samplers have caught up after a restart

    def execute(self) -> NoReturn:
        """Ends as Python does, so that exit handlers run and trackers flush."""
        pid = os.getpid()
        roundhouse._join = self._join
        random.seed(self.setup.training["seed"])
        when_imported("torch", self._prepare_torch)
        when_imported("numpy.random", lambda module: module.seed(self.setup.training["seed"] % 2**32))
        adapt_when_imported(self)
        self.outputs.watch()
        if self.workspace.index == 0:
            self.channel.send(m.Started([pid], self._environment()))
        threading.Thread(target=keep_reporting_activity, args=[self.channel], daemon=True).start()
        try:
            try:
                _run_as_main(Path(self.workspace.folder), self.setup.entry, self.setup.args or [])
            except SystemExit as exit:
                if exit.code or os.getpid() != pid:
                    raise
            if self.run and os.getpid() == pid:
                self.run.end_with_the_script()
        except BaseException as error:
            if os.getpid() != pid:  # a child that it forked
                raise
            if self.run:
                self.run.send_last_values()
            self.channel.send(describe(error, self.workspace.folder))
            sys.exit(1)
        sys.exit(0)

    def warn(self, text: str) -> None:
        self.channel.send(m.Warn(text))

    def refuse(self, text: str, signature: str = "") -> NoReturn:
        """The coordinator hears of it even if the script catches every exception."""
        report = describe(error := JobError(text), self.workspace.folder)
        self.channel.send(m.Error(report.text, signature or report.signature))
        raise error

    def _join(self, things: tuple[Any, ...], named: dict[str, Any], steps: int | None) -> roundhouse.Run:
        from scheduler_app.worker.scripts.joining import join

        return join(self, things, named, steps)

    def _prepare_torch(self, _: types.ModuleType) -> None:
        from scheduler_app.worker.scripts.joining import prepare

        prepare(self)

    def _environment(self) -> dict[str, Any]:
        gpus = [gpu["name"] for gpu in machine_facts()["gpus"] if gpu["uuid"] in self.setup.gpus]
        return {
            "python": platform.python_version(),
            "torch": installed_version("torch") or "",
            "device": "cuda" if gpus else "cpu",
            "device_name": gpus[0] if gpus else cpu_name(),
            "threads": self.setup.threads or round(cpus()),
        }


def _run_as_main(folder: Path, entry: str, args: list[str]) -> None:
    """runpy would put our own __main__ back afterwards, before the script's threads and handlers are done."""
    path = folder / entry
    os.chdir(folder)
    sys.path.insert(0, str(path.parent))
    sys.argv = [entry, *args]
    loader = SourceFileLoader("__main__", str(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), loader
    loader.exec_module(main)
