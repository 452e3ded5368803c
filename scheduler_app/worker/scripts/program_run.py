"""The run of a program that has no line of ours: ddp.py joins it, or its trainer's adapter."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import ScriptRun
from scheduler_app.worker.scripts.stack import Site


class ProgramRun(ScriptRun):
    """It has no state of its own to keep. With `resumes`, each step at which it saves is a restore point."""

    def __init__(self, script: ScriptProcess, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self._has_saved = False  # at this step
        super().__init__(script, model, optimizers)
        self.watch_looks(_whole_stack, always=script.setup.resumes)
        self.measure(optimizers)

    def before_step(self) -> None:
        with self.as_ours():
            if self._has_saved and self.setup.rank == 0:  # by now it has written its file
                self.sync.keeper = 0
                self.place = [self._step]
                self._keep_state()
            self._has_saved = False
            if self.looks:
                self.looks.before_step()

    def end_with_the_script(self) -> None:
        """One that resumes may be extended, and then counts on from this step."""
        self._end_at([self._step], can_be_extended=self.script.setup.resumes)

    def _end_at(self, place: list[int], *, can_be_extended: bool) -> None:
        if not self.has_finished:
            self.place = place
            with self.as_ours():
                self._finish(can_restart_here=can_be_extended)

    def show_merge(self, may_save: bool) -> None:
        super().show_merge(may_save)
        if may_save and self._step != self.first_step:
            self._has_saved = self.setup.resumes and self.group.size == 1

    def _how_it_restarts(self) -> dict[str, Any]:
        return {
            "restarts": "from its files" if self.setup.resumes else "from its top",
            "brings_weights": True,
        }

    def _load_starting_weights(self, *_: Any) -> None:
        """ddp.py has done that before the first batch."""

    def _keep_state_soon(self) -> None:
        self.sync.keeper = None

    def _moments(self) -> list[Any] | None:
        return None

    def note_optimizer_start(self, step: int) -> None:
        """That is up to the program."""


def _whole_stack() -> Site:
    """A framework's lines look at the model too, and only some of them at every step."""
    site = []
    frame: Any = sys._getframe()
    while frame:
        site.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(site)
