"""What the parts of a script's worker need of its process: its setup, its frames and a way to speak up.

Nothing here imports torch.
"""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.errors import JobError, describe
from scheduler_app.worker.scripts.outputs import Outputs
from scheduler_app.worker.scripts.stack import Stack


class JoinedRun(Protocol):
    """What may be asked of the script's run by those that did not make it. script_run.py has the rest."""

    @property
    def step(self) -> int: ...

    @property
    def has_finished(self) -> bool: ...

    def log(self, *, eval: bool = False, **values: Any) -> None: ...

    def end_with_the_script(self) -> None: ...

    def send_last_values(self) -> None: ...


class ScriptProcess:
    def __init__(self, channel: Channel, setup: m.Setup, workspace: m.Workspace) -> None:
        self.channel = channel
        self.setup = setup
        self.workspace = workspace
        self.rank = setup.rank * setup.processes + workspace.index
        self.world_size = setup.training["nodes"] * setup.processes
        self.stack = Stack(workspace.folder)
        self.outputs = Outputs(self.stack)
        self.run: JoinedRun | None = None  # once it has joined
        self.wound: set[int] = set()  # the loaders whose samplers have caught up after a restart

    def warn(self, text: str) -> None:
        self.channel.send(m.Warn(text))

    def refuse(self, text: str, signature: str = "") -> NoReturn:
        """The coordinator hears of it even if the script catches every exception."""
        error = JobError(text)
        report = describe(error, self.workspace.folder)
        self.channel.send(m.Error(report.text, signature or report.signature))
        raise error
