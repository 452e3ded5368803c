"""The supervisor's end of commands/watching.py: what to watch for, and the pipe for what is seen."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.worker.commands.watching import Brief

MOST_ALARMS = 20


class Alarms:
    def __init__(self, folder: Path, brief: Brief) -> None:
        self.brief_path = folder / "watching.json"
        self.brief_path.write_text(json.dumps(brief))
        os.mkfifo(brief["pipe"])
        self.pipe = os.open(brief["pipe"], os.O_RDWR | os.O_NONBLOCK)
        self._subjects: set[str] = set()

    def news(self) -> Iterator[m.Warn]:
        """Each subject comes once, however many processes meet it."""
        lines = b""
        with suppress(BlockingIOError):
            while True:
                lines += os.read(self.pipe, CHUNK)
        for line in lines.splitlines():
            with suppress(ValueError):
                subject, text = json.loads(line)
                if subject not in self._subjects and len(self._subjects) < MOST_ALARMS:
                    self._subjects.add(subject)
                    yield m.Warn(text)
