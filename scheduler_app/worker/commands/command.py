"""Runs a user's command, or a shell script, and ends as it does."""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
from pathlib import Path
from typing import NoReturn

from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.commands.entering import enter_project
from scheduler_app.worker.commands.host import Host
from scheduler_app.worker.commands.script import environment_of
from scheduler_app.worker.commands.shims import write_shims
from scheduler_app.worker.scripts.activity import keep_reporting_activity
from scheduler_app.worker.world.siblings import end_like


def run_command(channel: Channel, setup: m.Setup, workspace: m.Workspace) -> NoReturn:
    enter_project(setup, workspace)
    host = Host(channel, setup, workspace, has_joined_itself=lambda: False)
    host.open()
    shims = Path(workspace.rendezvous).with_name("shims")
    write_shims(shims)
    os.environ["PATH"] = os.pathsep.join([str(shims), os.environ["PATH"]])
    channel.send(m.Started([os.getpid()], environment_of(setup)))
    # A guest that trains reports for itself, and its threads would make a hung one seem busy from here.
    threading.Thread(
        target=keep_reporting_activity, args=[channel, lambda: not host.is_guest_training], daemon=True
    ).start()
    words = _words(setup)
    try:
        status = subprocess.call(words)
    except OSError as error:
        advice = "Check its name, or add the package that has it to requirements.txt."
        channel.send(m.Error(f"{words[0]} cannot be started: {error.strerror}. {advice}", "command"))
        status = 1
    host.wait_for_last_words()
    if status > 0 and setup.rank and host.is_past_training and not host.has_guest_failed:
        # What follows the training may need files that only worker 0 has, and that one runs it too.
        channel.send(
            m.Warn(f"After the training, the command ended with status {status}. Worker 0's counts.")
        )
        status = 0
    end_like(status)


def _words(setup: m.Setup) -> list[str]:
    words = [setup.entry, *(setup.args or [])] if setup.entry else setup.args or []
    program = Path(words[0])
    if not (program.is_file() and (setup.entry or os.sep in words[0])):
        return words
    # A file of the project's need not have come with its right to be executed.
    with program.open("rb") as file:
        first_line = file.readline(4096).decode(errors="replace")
    if first_line.startswith("#!"):
        return [*shlex.split(first_line[2:]), *words]
    interpreter = {".sh": ["sh"], ".py": ["python"]}.get(program.suffix, [])
    return [*interpreter, *words]
