"""What the parts of a script's worker need of its process: its setup, its frames and a way to speak up.

Nothing here imports torch.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import CANNOT_GO_ON, ONE_MACHINE
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.host_socket import ADDRESS, connect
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

    def note_wait(self, seconds: float) -> None: ...


class ScriptProcess:
    def __init__(self, channel: Channel, setup: m.Setup, workspace: m.Workspace) -> None:
        self.channel = channel
        self.setup = setup
        self.workspace = workspace
        self.pid = os.getpid()
        self.rank = setup.rank * setup.processes + workspace.index
        self.world_size = setup.training["nodes"] * setup.processes
        self.stack = Stack(workspace.folder)
        self.outputs = Outputs(self.stack)
        self.run: JoinedRun | None = None  # once it has joined
        self.wound: set[int] = set()  # the loaders whose samplers have caught up after a restart
        self.world: Any = None  # a World, once torch is imported
        self.is_in_trainer = False  # whose adapter sees to the optimizers
        self.has_child_joined: Callable[[], bool] = lambda: False
        self.seeded_by_us: dict[
            str, Callable[[int], object]
        ] = {}  # the generators that the script has left so

    @property
    def has_opened_world(self) -> bool:
        return bool(self.world and self.world.was_opened)

    @property
    def is_a_fork(self) -> bool:
        """Its channel is then closed."""
        return os.getpid() != self.pid

    def was_trained_before(self) -> bool:
        """By this process, or by another of the command's."""
        return self.run is not None or self.workspace.is_taken or self.has_child_joined()

    def start_siblings(self) -> None:
        """The supervisor has started a script's."""

    def end(self) -> None:
        """Others may still make collectives, and must not wait for this worker."""
        if self.world:
            self.world.leave()
        if self.run:
            self.run.end_with_the_script()

    def seed_what_it_has_not(self) -> None:
        """Under torchrun each rank would draw its own numbers from those."""
        if self.world_size > 1:
            for seed in list(self.seeded_by_us.values()):
                seed(zlib.crc32(f"{self.setup.training['seed']} {self.rank}".encode()))
        self.seeded_by_us.clear()

    @contextmanager
    def in_trainer(self) -> Iterator[None]:
        was_in_trainer, self.is_in_trainer = self.is_in_trainer, True
        try:
            yield
        finally:
            self.is_in_trainer = was_in_trainer

    @contextmanager
    def as_plain_python(self, *, is_wanted: bool) -> Iterator[None]:
        """For a world of one.

        A framework that saw it would wrap the model in DDP, which not every model bears.
        """
        local_rank = os.environ.pop("LOCAL_RANK", None) if is_wanted and not self.has_opened_world else None
        try:
            yield
        finally:
            if local_rank is not None:
                os.environ["LOCAL_RANK"] = local_rank

    def refuse_sharding(self, what: str) -> NoReturn:
        self.refuse(f"{what} talks to every rank in every step, so it cannot span machines. {ONE_MACHINE}")

    def warn(self, text: str) -> None:
        self.channel.send(m.Warn(text))

    def refuse(self, text: str) -> NoReturn:
        """Ends the run, even if the script catches every exception.

        Another try would meet the same mistake.
        """
        channel = connect(os.environ[ADDRESS])[0] if self.is_a_fork else self.channel
        channel.send(m.Error(text, CANNOT_GO_ON))
        raise JobError(text)
