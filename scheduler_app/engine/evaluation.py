"""Evaluating the merged weights on one worker, and what `best` and `patience` make of the result."""

import math
import time
from contextlib import suppress

from scheduler_app.engine import messages
from scheduler_app.engine.crew import Crew
from scheduler_app.engine.events import Kind
from scheduler_app.engine.job_files import fetch_files
from scheduler_app.engine.member import Member
from scheduler_app.engine.model import Snapshot
from scheduler_app.engine.roster import Lost
from scheduler_app.engine.rounds import Progress
from scheduler_app.errors import RunFailed
from scheduler_app.spec.settings import Settings, watched_by
from scheduler_app.wire.tensors import bytes_of


def is_due(settings: Settings, rounds: int) -> bool:
    return rounds % settings.rounds_between_evaluations == 0 or rounds >= settings.rounds


def is_out_of_patience(settings: Settings, progress: Progress) -> bool:
    # A resume that raises `rounds` asks for another chance.
    waited = progress.evaluations_without_gain if progress.planned_rounds == settings.rounds else 0
    return settings.patience is not None and waited >= settings.patience


def with_result(settings: Settings, progress: Progress, result: dict[str, float]) -> tuple[Progress, bool]:
    """The progress after an evaluation, and whether that was the best so far."""
    changes = {"evaluated": progress.rounds, "result": result, "planned_rounds": settings.rounds}
    gained = False
    if settings.best:
        name, highest = watched_by(settings.best, result)
        if name not in result:
            raise RunFailed(
                "job_error", f"best watches {name}, but evaluate returns {', '.join(result) or 'nothing'}."
            )
        sign = 1 if highest else -1
        gained = math.isfinite(result[name]) and (
            progress.best is None or sign * result[name] > sign * progress.best
        )
        waited = progress.evaluations_without_gain if progress.planned_rounds == settings.rounds else 0
        changes |= {"best": result[name]} if gained else {}
        changes |= {"evaluations_without_gain": 0 if gained else waited + 1}
    return progress.model_copy(update=changes), gained


async def evaluate_on(member: Member, snapshot: Snapshot) -> dict[str, float]:
    """Raises Lost."""
    number, began = snapshot.progress.rounds - 1, time.time()
    data = [bytes_of(tensor) for tensor in (snapshot.weights, *snapshot.buffers)]
    size = sum(map(len, data))
    member.doing(Kind.EVALUATE, number)
    async with member.link.exchange(member.setup_limit("evaluating")):
        await member.link.send("evaluate", data, size=size)
        metrics = (await member.expect(messages.Evaluation)).metrics
    member.doing(Kind.LOST)
    duration = time.time() - began
    member.recorder.event(
        Kind.EVALUATE, round=number, rank=member.rank, duration=duration, bytes=size, metrics=metrics
    )
    return metrics


async def collect_files(crew: Crew, members: list[Member]) -> None:
    """Where two workers wrote the same name, the one earlier in `members` wins."""
    for member in reversed(members):
        if member.ready.writes_files:
            with suppress(Lost):
                async with member.link.exchange(member.setup_limit("sending its files")):
                    for warning in await fetch_files(member, crew.assignment.folder / "files"):
                        crew.warn(warning)
