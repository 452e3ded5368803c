"""What a script's dry run has beyond any other run. reports/money/script_trial.py reads its notes.

The pacing cuts off a script that has joined (core/in_step.py). One that has not is cut off here.
"""

import asyncio

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.events import Kind
from scheduler_app.engine.sessions.script_state import ScriptSessionState
from scheduler_app.protocol import messages as m


class Trial:
    def __init__(self, attempt: Attempt, state: ScriptSessionState) -> None:
        self.attempt = attempt
        self.state = state
        self.settings = attempt.assignment.settings

    def note_plan(self, plan: m.Planned) -> None:
        counted_by = "in epochs, which workers share" if plan.by_epochs else "however many workers there are"
        self.attempt.recorder.event(
            Kind.NOTE,
            text=f"The script plans {plan.steps:,} steps here, {counted_by}.",
            warning=False,
            plan=vars(plan),
        )

    def end_with(self, steps: m.LoneSteps) -> None:
        text = f"The script has taken {self.settings.steps} steps without joining the run."
        self.attempt.recorder.event(Kind.NOTE, text=text, warning=False, lone_steps=vars(steps))
        self.attempt.tasks.finish("")

    async def end_if_it_takes_no_steps(self) -> None:
        """Or a program that trains in another way would run to its end, on a machine that bills."""
        seconds = self.settings.stall_timeout
        await asyncio.sleep(seconds)
        if not self.state.has_said_ready:
            text = f"The script is cut off after {seconds:g} s (stall-timeout)."
            self.attempt.recorder.event(Kind.NOTE, text=text, warning=False, cut_off_after=seconds)
            self.attempt.tasks.finish("")
