"""The round loop: push, train, pull, merge, and now and then evaluate."""

import asyncio
import itertools
import math
import statistics
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from scheduler_app.engine import evaluation
from scheduler_app.engine.broadcast import Broadcast
from scheduler_app.engine.checkpoints import Checkpoints
from scheduler_app.engine.crew import Crew
from scheduler_app.engine.events import Kind, RoundRecord
from scheduler_app.engine.member import Member
from scheduler_app.engine.merge import Merged, merge
from scheduler_app.engine.model import Snapshot, check_same_model, compute, specs_of
from scheduler_app.engine.roster import DIVERGED, Lost
from scheduler_app.engine.rounds import Outcome, Round
from scheduler_app.engine.spool import Spool
from scheduler_app.engine.turn import Turn
from scheduler_app.errors import RunFailed
from scheduler_app.wire.codec import Codec
from scheduler_app.wire.contract import MAX_METRIC_NAMES
from scheduler_app.wire.layout import Layout

OUTLIER_FACTOR = 10
NO_DATA = (
    "Too few workers got any samples from make_data. Check that its data is there, and its split by rank."
)


class Loop:
    def __init__(self, crew: Crew, layout: Layout, snapshot: Snapshot, checkpoints: Checkpoints) -> None:
        self.crew, self.layout, self.snapshot, self.checkpoints = crew, layout, snapshot, checkpoints
        self.assignment, self.settings, self.recorder = crew.assignment, crew.settings, crew.recorder
        self.codec = Codec(self.settings.compress)
        self.broadcast = Broadcast(layout, self.codec, snapshot)
        self.spools: dict[int, Spool] = {}
        self.tickets = (f"{self.assignment.attempt}.{count}" for count in itertools.count())
        self.metric_names: set[str] = set()

    async def run(self) -> str:
        """Returns what there is to say about how it finished."""
        try:
            while True:
                progress = self.snapshot.progress
                if progress.evaluated < progress.rounds and evaluation.is_due(self.settings, progress.rounds):
                    await self._evaluate()
                if progress.rounds >= self.settings.rounds:
                    return ""
                if evaluation.is_out_of_patience(self.settings, self.snapshot.progress):
                    return f"Finished early: {self.settings.patience} evaluations without gain (patience)."
                await self.checkpoints.keep_up()
                began = time.time()
                while not await self._try_round(began):
                    pass
        finally:
            for spool in self.spools.values():
                spool.close()

    async def _members(self, count: int) -> list[Member]:
        members = await self.crew.at_least(count)
        for member in members:
            if member.rank not in self.spools:
                self.spools[member.rank] = Spool(self.assignment.folder, self.layout, self.codec)
            if not member.largest_update:  # it is new
                check_same_model(self.layout, specs_of(member.ready.tensors), member.rank)
                member.largest_update = self.spools[member.rank].largest
        return members

    async def _try_round(self, first_try_at: float) -> bool:
        members, began = await self._members(self.settings.min_nodes), time.time()
        round = Round(
            self.snapshot.progress, next(self.tickets), {each.rank: self._wants(each) for each in members}
        )
        self.recorder.event(Kind.ROUND_START, time=began, round=round.number, workers=len(members))
        turns = [Turn(member, round, self.spools[member.rank]) for member in members]
        evaluation_follows = evaluation.is_due(self.settings, round.number + 1)
        async with asyncio.TaskGroup() as tasks:
            for turn in turns:
                work = turn.take(self.broadcast, self.snapshot, evaluation_follows=evaluation_follows)
                tasks.create_task(work, name=f"turn/{turn.rank}")

        outcome = round.outcome(self.settings.min_nodes)
        if outcome == Outcome.MERGE:
            await self._merge(round, turns, began, recover_seconds=began - first_try_at)
        else:
            self._abandon(round, outcome, began)
        for turn in turns:
            if turn.rank in round.not_finite and self.crew.roster.spoiled(turn.rank):
                turn.link.drop(Lost("not_finite", "its updates were not finite, round after round"))
        return outcome == Outcome.MERGE

    def _wants(self, member: Member) -> int:
        """How much data to deal a worker. By the clock it gets ample, and returns what it leaves."""
        if (size := member.ready.dataset_size) is None:
            return 0
        settings = self.settings
        per_step, steps = settings.batch_size * settings.accumulate * settings.processes, settings.local_steps
        if settings.round_seconds and member.steps_per_second:
            steps = math.ceil(2 * member.steps_per_second * settings.round_seconds)
        elif settings.round_seconds:
            steps = max(steps, size // (per_step * settings.nodes))
        return steps * per_step

    def _abandon(self, round: Round, outcome: Outcome, began: float) -> None:
        self._end_round(
            round, began, error=f"not merged: fewer updates than min-nodes ({self.settings.min_nodes})"
        )
        if outcome == Outcome.DIVERGED:
            raise RunFailed("diverged", DIVERGED)
        if outcome == Outcome.NO_DATA:
            raise RunFailed("job_error", NO_DATA)

    async def _merge(self, round: Round, turns: list[Turn], began: float, recover_seconds: float) -> None:
        survivors, merging_at = [turn for turn in turns if turn.rank in round.accepted], time.time()
        metrics = self._named("train", _mean_metrics(survivors))
        merged = await compute(self.layout, self._compute_merge, round, survivors)
        ended = time.time()

        # No await from here on: the snapshot and its records advance together.
        self.snapshot = merged.snapshot
        self.checkpoints.offer(self.snapshot)
        self.crew.cursors = self.snapshot.progress.cursors
        for turn in survivors:
            turn.member.verdict = "merged"
            if turn.member.alive:
                self.crew.roster.merged(turn.rank)
        self._warn_of_oddities(survivors, merged)
        norms: dict[str, Any] = {"weight_norm": merged.weight_norm, "delta_norm": merged.delta_norm}
        duration = ended - merging_at
        self.recorder.event(
            Kind.AGGREGATE, round=round.number, duration=duration, workers=len(survivors), **norms
        )
        self._end_round(round, began, loss=metrics["train/loss"])
        self.recorder.metrics(round.number, self.snapshot.progress.samples, metrics)
        self.recorder.round(
            RoundRecord(
                number=round.number,
                workers=len(turns),
                survivors=len(survivors),
                samples=sum(turn.update.samples for turn in survivors),
                steps=sum(turn.update.steps for turn in survivors),
                started_at=began,
                seconds=ended - began,
                pushed_bytes=sum(turn.pushed for turn in turns),
                pulled_bytes=sum(turn.pulled for turn in turns),
                weight_norm=merged.weight_norm,
                delta_norm=merged.delta_norm,
                loss=metrics["train/loss"],
                train_seconds=statistics.fmean(turn.train_seconds for turn in survivors),
                transfer_seconds=statistics.fmean(turn.transfer_seconds for turn in survivors),
                merge_seconds=duration,
                recover_seconds=recover_seconds,
                slowest_rank=max(survivors, key=lambda turn: turn.train_seconds + turn.transfer_seconds).rank,
            )
        )

    def _compute_merge(self, round: Round, survivors: list[Turn]) -> Merged:
        updates = [(turn.spool, turn.update.samples) for turn in survivors]
        merged = merge(self.layout, self.snapshot, updates, self.settings, round.commit())
        if not math.isfinite(merged.weight_norm + merged.delta_norm):
            raise RunFailed("diverged", DIVERGED)
        self.broadcast.advance(merged.snapshot, merged.changed_buffers)
        return merged

    def _end_round(self, round: Round, began: float, *, error: str = "", loss: float | None = None) -> None:
        self.recorder.event(
            Kind.ROUND_END,
            round=round.number,
            duration=time.time() - began,
            error=error,
            workers=len(round.leases),
            survivors=len(round.accepted),
            loss=loss,
        )

    def _warn_of_oddities(self, survivors: list[Turn], merged: Merged) -> None:
        for name in merged.disputed_buffers:
            self.crew.warn(
                f"Workers disagree on the buffer {name}. That of the one with most samples is kept."
            )
        per_step = {turn.rank: turn.norm / max(1, turn.update.steps) for turn in survivors}
        usual = statistics.median(per_step.values())
        for rank, norm in per_step.items():
            if len(per_step) >= 3 and norm > OUTLIER_FACTOR * usual:
                self.crew.warn(
                    f"Worker {rank} changed the weights over {OUTLIER_FACTOR} times as much as the rest."
                )

    async def _evaluate(self) -> None:
        result: dict[str, float] | None = None
        while result is None:
            members = await self._members(1)
            members.sort(key=lambda member: self.crew.roster.failures[member.rank])
            with suppress(Lost):  # another worker takes over
                result = (
                    await evaluation.evaluate_on(members[0], self.snapshot)
                    if members[0].ready.evaluates
                    else {}
                )
        await evaluation.collect_files(self.crew, members)

        metrics = self._named("eval", result)
        progress, is_best = evaluation.with_result(self.settings, self.snapshot.progress, result)
        self.snapshot = replace(self.snapshot, progress=progress)
        self.checkpoints.offer(self.snapshot, is_best=is_best)
        self.recorder.metrics(progress.rounds - 1, progress.samples, metrics)
        self.recorder.result(result)

    def _named(self, group: str, values: dict[str, float]) -> dict[str, float]:
        metrics = {f"{group}/{name}": value for name, value in values.items()}
        self.metric_names |= metrics.keys()
        if len(self.metric_names) > MAX_METRIC_NAMES:
            limit = f"the limit of {MAX_METRIC_NAMES:,} metric names in a run"
            raise RunFailed("job_error", f"The job is over {limit}. Use the same names every time.")
        return metrics


def _mean_metrics(turns: list[Turn]) -> dict[str, float]:
    """Weighted by samples, over the workers that report each name."""
    reports: dict[str, list[tuple[float, int]]] = {}
    for turn in turns:
        for name, value in turn.update.metrics.items():
            reports.setdefault(name, []).append((value, turn.update.samples))
    totals = {name: sum(samples for _, samples in pairs) for name, pairs in reports.items()}
    return {
        name: sum(value * (samples / totals[name]) for value, samples in reports[name]) for name in reports
    }
