"""Takes a program's collectives and files to a depot, and fetches others' (engine/depots/handovers.py)."""

from __future__ import annotations

import base64
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.worker.depot import door
from scheduler_app.worker.depot.visit import Failed, Visit
from scheduler_app.worker.node.borrowed import put_in_place
from scheduler_app.worker.node.rank_folder import RankFolder
from scheduler_app.worker.node.relay import Superseded
from scheduler_app.worker.node.story import Story, body_of


class Errands:
    def __init__(
        self, home: Path, folder: RankFolder, story: Story, pass_answer: Callable[[bytearray], None]
    ) -> None:
        """`pass_answer` takes a Collected for the program."""
        self.home = home
        self.folder = folder
        self.story = story
        self.pass_answer = pass_answer
        self._visit: Visit | None = None  # kept, since a large collective is many errands
        self._lock = threading.Lock()

    def begin(self, errand: d.Errand, reply: Callable[[bytes], None]) -> None:
        threading.Thread(target=self._see_through, args=[errand, reply], daemon=True).start()

    def _see_through(self, errand: d.Errand, reply: Callable[[bytes], None]) -> None:
        problem = "it failed"
        try:
            self._run(errand)
            problem = ""
        except (Failed, OSError) as error:
            problem = str(error) or problem
            self._leave()
        finally:
            with suppress(Superseded, OSError):
                reply(m.ErrandDone(errand.ticket, problem).frame())

    def _run(self, errand: d.Errand) -> None:
        match errand:
            case d.PutPart():
                self._put(errand.location, door.in_chunks([self._own_part(errand)]))
            case d.GetParts():
                parts = [self._as_text(part) if isinstance(part, dict) else part for part in errand.parts]
                self.pass_answer(bytearray(body_of(m.Collected(errand.world, errand.number, parts))))
            case d.PutFile():
                with (self.folder.job / errand.name).open("rb") as file:
                    self._put(errand.location, iter(partial(file.read, door.CHUNK), b""))
            case d.GetFile():
                self._get_file(errand)

    def _own_part(self, errand: d.PutPart) -> bytes:
        for body in map(str.encode, self.story.messages):
            fields = frames.parse_message(body) if m.is_a(m.Collective, body) else None
            if fields and (fields["world"], fields["number"]) == (errand.world, errand.number):
                return base64.b64decode(fields["data"])
        raise Failed("its program has gone on")

    def _as_text(self, part: d.Deposited) -> str:
        return base64.b64encode(b"".join(self._get(part))).decode()

    def _get_file(self, errand: d.GetFile) -> None:
        receipts = self.folder.path / m.SHARED_FOLDER
        receipts.mkdir(exist_ok=True)
        draft = receipts / f"{errand.receipt}.{threading.get_ident()}.part"
        try:
            with draft.open("wb") as file:
                file.writelines(self._get(errand.content))
            put_in_place(draft, self.folder.job / errand.name, errand.modified)
        finally:
            draft.unlink(missing_ok=True)
        (receipts / errand.receipt).touch()

    def _put(self, location: d.Location, chunks: Iterable[bytes]) -> None:
        self._visit_to(location).put(location["parcel"], chunks)

    def _get(self, content: d.Deposited) -> Iterator[bytes]:
        """Raises Failed at its end, if those were not the bytes."""
        location, digest = content["location"], hashlib.sha256()
        for chunk in self._visit_to(location).get(door.chunks_of(location["parcel"], content["size"])):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != content["digest"]:
            raise Failed("it gave wrong bytes")

    def _visit_to(self, location: d.Location) -> Visit:
        with self._lock:
            if self._visit and self._visit.door != location["door"]:
                self._visit.close()
                self._visit = None
            self._visit = self._visit or Visit(
                location["door"], location["patience"], self.home, self.folder.path
            )
            return self._visit

    def _leave(self) -> None:
        with self._lock:
            if self._visit:
                self._visit.close()
            self._visit = None
