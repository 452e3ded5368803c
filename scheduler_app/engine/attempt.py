"""One attempt at a run: from its checkpoint or first weights, through the loop, to its last checkpoint."""

import asyncio
from contextlib import suppress

import torch

from scheduler_app.engine.beginning import first_weights
from scheduler_app.engine.checkpoints import Checkpoints, restore
from scheduler_app.engine.crew import Crew
from scheduler_app.engine.loop import Loop
from scheduler_app.engine.masking import SHORTEST_SECRET, is_maskable
from scheduler_app.engine.member import Member
from scheduler_app.engine.roster import Lost
from scheduler_app.engine.tasks import alongside, uninterrupted
from scheduler_app.errors import RunFailed

# Merging is bound by memory, and more threads would only take cores from local workers.
torch.set_num_threads(1)


async def conduct(crew: Crew) -> str:
    folder = crew.assignment.folder
    for name, value in crew.assignment.secrets.items():
        if not is_maskable(value):
            crew.warn(
                f"{name} has under {SHORTEST_SECRET} characters, too few to be hidden in what the job prints "
                f"or writes. If it is no secret, pass it as {name}=VALUE."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        loop = await (_resume(crew) if crew.assignment.checkpoints else _begin(crew))
        _warn_of_unequal_workers(crew, crew.ready)
        try:
            return await alongside(loop.run(), loop.checkpoints.keep_saving())
        finally:
            await uninterrupted(loop.checkpoints.save())
    except OSError as error:
        raise RunFailed.full_disk(folder, error.strerror or error) from None


async def _begin(crew: Crew) -> Loop:
    assignment = crew.assignment
    crew.recorder.rewind(0, 0)
    await crew.assemble()
    while True:
        with suppress(Lost):
            layout, snapshot, frozen = await first_weights((await crew.at_least(1))[0])
            checkpoints = Checkpoints(assignment.folder, assignment.attempt, layout, [], crew.recorder)
            checkpoints.offer(snapshot, frozen=frozen)
            return await asyncio.to_thread(Loop, crew, layout, snapshot, checkpoints)


async def _resume(crew: Crew) -> Loop:
    assignment = crew.assignment
    restored = await asyncio.to_thread(restore, assignment.folder, assignment.checkpoints)
    progress = restored.snapshot.progress
    for warning in restored.warnings:
        crew.warn(f"{warning} Continuing from the one after {progress.rounds}.")
    crew.recorder.rewind(progress.rounds, progress.evaluated)
    crew.recorder.result(progress.result)
    crew.cursors = progress.cursors
    await crew.assemble()
    checkpoints = Checkpoints(
        assignment.folder, assignment.attempt, restored.layout, restored.pointers, crew.recorder
    )
    return await asyncio.to_thread(Loop, crew, restored.layout, restored.snapshot, checkpoints)


def _warn_of_unequal_workers(crew: Crew, members: list[Member]) -> None:
    if len({member.ready.dataset_size for member in members}) > 1:
        crew.warn(
            "make_data's length differs between workers. A Dataset is dealt out, so return all of it on each."
        )
    devices = {member.ready.environment.device for member in members}
    if "cpu" in devices and len(devices) > 1 and not crew.settings.round_seconds:
        crew.warn(
            "Some workers have no GPU, and the rest will wait for them. Lower nodes, or set round-seconds."
        )
