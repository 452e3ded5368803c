"""Gives a worker a file that another has written, from the run's files (worker/world/shared_files.py)."""

import asyncio
import base64
import time
from pathlib import Path
from typing import Protocol

from scheduler_app.engine.sessions.session import WorkerSession
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.files import entry_at, stays_inside
from scheduler_app.protocol.frames import CHUNK

LOOK_SECONDS = 0.25
PATIENCE = 30.0  # seconds between fetches that do not bring it, after which it is taken to be missing


class HandingOver(Protocol):
    """What a script's session needs of engine/depots/handovers.py."""

    async def answer(self, session: WorkerSession, answer: m.Collected) -> None: ...

    async def pass_file(self, session: WorkerSession, request: m.WantFile, path: Path) -> bool: ...


async def lend(session: WorkerSession, request: m.WantFile, handovers: HandingOver) -> None:
    path = await _fetched(session, request) if stays_inside(request.name) else None
    if not path:
        await session.link.send(m.SharedPart(request.name, request.ticket, 0, 0, None, is_last=True))
        return
    if await handovers.pass_file(session, request, path):
        return
    with path.open("rb") as file:  # it may be replaced meanwhile
        is_last = False
        while not is_last:
            offset = file.tell()
            chunk = await asyncio.to_thread(file.read, CHUNK)
            is_last = len(chunk) < CHUNK
            text = base64.b64encode(chunk).decode()
            await session.link.send(
                m.SharedPart(request.name, request.ticket, request.modified, offset, text, is_last)
            )
            session.note_progress()


async def _fetched(session: WorkerSession, request: m.WantFile) -> Path | None:
    """Its writer may hold it back for a moment, as it does any file that may be part of a larger save."""
    folder = session.attempt.files.store.folder
    path = folder / request.name
    waited = 0.0
    while True:
        entry = entry_at(path) if path.resolve().is_relative_to(folder.resolve()) and path.is_file() else None
        owner = session.peers.get(request.worker)
        if entry and entry.modified >= request.modified:
            return path
        if not owner or owner.tasks.are_over or waited > PATIENCE:
            return None
        began = time.monotonic()
        await asyncio.sleep(LOOK_SECONDS if waited else 0)
        waited += max(time.monotonic() - began, 1e-3)
        await owner.files.fetch("finished")
