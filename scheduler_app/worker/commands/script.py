"""Runs a user's script as `python train.py` would, in the worker's trainer process itself."""

from __future__ import annotations

import os
import platform
import sys
import threading
import traceback
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.commands.entering import enter_project
from scheduler_app.worker.commands.host import Host
from scheduler_app.worker.commands.watching import watch
from scheduler_app.worker.errors import describe
from scheduler_app.worker.resources import cpu_name, cpus, installed_version, machine_facts
from scheduler_app.worker.scripts.activity import keep_reporting_activity
from scheduler_app.worker.scripts.preparing import prepare, seed_alike
from scheduler_app.worker.scripts.script_process import ScriptProcess


def run_script(channel: Channel, setup: m.Setup, workspace: m.Workspace) -> NoReturn:
    """Ends as Python does, so that exit handlers run and trackers flush."""
    searched = enter_project(setup, workspace)
    script = ScriptProcess(channel, setup, workspace)
    host = Host(channel, setup, workspace, has_joined_itself=lambda: script.run is not None)
    host.open()
    script.has_child_joined = lambda: host.has_guest_joined
    seed_alike(script)
    prepare(script)
    script.outputs.watch()
    watch()
    if workspace.index == 0:
        channel.send(m.Started([script.pid], environment_of(setup)))
    threading.Thread(
        target=keep_reporting_activity, args=[channel, lambda: not host.is_guest_training], daemon=True
    ).start()
    try:
        try:
            _run_as_main(Path(workspace.folder, setup.start_folder), setup.entry, setup.args or [], searched)
        except SystemExit as exit:
            if exit.code or script.is_a_fork:
                raise
        if not script.is_a_fork:
            host.wait_for_last_words()
            script.end()
    except BaseException as error:
        if script.is_a_fork:
            raise
        if script.run:
            script.run.send_last_values()
        channel.send(describe(_behind_hydras_exit(error), workspace.folder))
        sys.exit(1)
    sys.exit(0)


def _behind_hydras_exit(error: BaseException) -> BaseException:
    """Hydra prints the script's error and exits, so its own exception holds only a status."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_hydras = isinstance(error, SystemExit) and modules[-1].startswith("hydra.")
    return error.__context__ if is_hydras and error.__context__ else error


def environment_of(setup: m.Setup) -> dict[str, Any]:
    gpus = [gpu["name"] for gpu in machine_facts()["gpus"] if gpu["uuid"] in setup.gpus]
    return {
        "python": platform.python_version(),
        "torch": installed_version("torch") or "",
        "device": "cuda" if gpus else "cpu",
        "device_name": gpus[0] if gpus else cpu_name(),
        "threads": setup.threads or round(cpus()),
    }


def _run_as_main(folder: Path, entry: str, args: list[str], searched: list[str]) -> None:
    """runpy would put our own __main__ back afterwards, before the script's threads and handlers are done."""
    path = Path(os.path.normpath(folder / entry))
    sys.path[1:1] = searched  # after the worker's own program, or a project's Roundhouse would be found
    sys.path.insert(0, str(path.parent))
    sys.argv = [entry, *args]
    loader = SourceFileLoader("__main__", str(path))
    main = types.ModuleType("__main__")
    main.__file__ = str(path)
    main.__loader__ = loader
    sys.modules["__main__"] = main
    loader.exec_module(main)
