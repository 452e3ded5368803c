"""The run of a framework's trainer. Its adapter counts the steps, and says what the trainer remembers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from scheduler_app.protocol import messages as m
from scheduler_app.worker.scripts.generators import global_generators
from scheduler_app.worker.scripts.program_run import ProgramRun
from scheduler_app.worker.scripts.script_process import ScriptProcess
from scheduler_app.worker.scripts.script_run import ScriptRun
from scheduler_app.worker.scripts.values import Describer, Restorer, packed

LOST_PLACE = (
    "With another number of workers, the trainer cannot find its place in the data exactly. So where it "
    "goes on, some rows are trained again or skipped."
)


def may_join(script: ScriptProcess, obstacle: str | None) -> bool:
    """A trainer that cannot join still runs on one node, as it would alone."""
    if script.run and not script.run.has_finished:  # the script has joined its model and optimizer itself
        return False
    if script.was_trained_before():
        obstacle = "a run trains one model, and this is the script's second training"
    if obstacle and script.setup.training["nodes"] > 1:
        script.refuse(f"The trainer cannot join the run: {obstacle}. Leave nodes at 1.")
    if obstacle:
        script.warn(f"The trainer runs as it is, and only its files come back: {obstacle}.")
    return not obstacle


class TrainerRun(ProgramRun):
    def __init__(
        self,
        script: ScriptProcess,
        model: nn.Module,
        optimizers: Sequence[Any],
        remembered: Callable[[], Any],
    ) -> None:
        self.remembered = remembered
        self.restored: Any = None  # what that gave before a restart
        self._is_own = False
        self._generators: Any = None
        super().__init__(script, model, optimizers)

    def keep_state_if_asked(self, place: list[int]) -> None:
        """Between two steps, where a restarted trainer can go on.

        `place` is what it must know before it joins.
        """
        if self.sync.keeper is not None and not self.has_finished:
            self.place = place
            self._keep_state()

    def finish_at(self, place: list[int]) -> None:
        """Its training is over, and may be extended from there."""
        self._end_at(place, can_be_extended=True)

    end_with_the_script = ScriptRun.end_with_the_script

    def warn_of_lost_place(self) -> None:
        if self.earlier_world_size != self.world_size and self.rank == 0:
            self.script.warn(LOST_PLACE)

    def put_back(self, node: Any, target: Any = None) -> Any:
        """Part of `restored`: in place where `target` allows that."""
        return Restorer(self.device, lambda: self.model, self.script.stack.is_own, self._is_own).put_back(
            node, target
        )

    def describe(self, thing: Any, *, elsewhere: Sequence[Any] = ()) -> Any:
        """In a form that a stranger's node may load."""
        return packed(Describer([], elsewhere, self.script.stack.is_own).wholly(thing))

    def put_back_generators(self) -> None:
        """Just before the first step. Another worker's would repeat that one's dropout."""
        generators, self._generators = self._generators, None
        if generators and self._is_own:
            self.put_back(generators, global_generators())
        elif generators:
            self.seed_by_rank(self._step)

    def send_model_if_replaced(self) -> None:
        """By its best checkpoint or by an average. That is then the run's model."""
        leader = self.sync.leader
        if leader and self.setup.rank == 0 and not leader.replica.holds(leader.protocol.final_weights):
            size, data = leader.replica.everything(frozen=False)
            leader.send(m.Weights(size), data)
            leader.drain()

    def show_merge(self, may_save: bool) -> None:
        ScriptRun.show_merge(self, may_save)

    def _how_it_restarts(self) -> dict[str, Any]:
        return {"restarts": "from a restore point", "brings_weights": not self.setup.place}

    _load_starting_weights = ScriptRun._load_starting_weights
    _moments = ScriptRun._moments
    note_optimizer_start = ScriptRun.note_optimizer_start

    def _keep_state_soon(self) -> None:
        """The adapter says when."""

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {
            "trainer": self.remembered(),
            "random": self.describe(global_generators()),
        }

    def _put_back(self, state: dict[str, Any] | None, *, is_own: bool) -> None:
        self._is_own = is_own
        if state and "trainer" in state:
            self.restored = state["trainer"]
            self._generators = state["random"]
