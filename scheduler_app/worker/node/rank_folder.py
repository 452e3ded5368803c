"""The folder of one rank of one run on a node. It outlives its worker while a file in it has not come back.

The rank's next start there first has the coordinator fetch those files. It then makes the folder what the
script would expect: the job's own files, those that the coordinator has, and the whole ones that it lacks.
"""

from __future__ import annotations

import json
import os
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.files import Entry, entries, make_way, stamp, stamp_folders, write_link
from scheduler_app.protocol.outside import LEVELS, NEST, OUTSIDE, entries_around, place_of
from scheduler_app.protocol.snapshot import extract
from scheduler_app.worker.commands.watching import Brief
from scheduler_app.worker.node.downloads import write_hashed
from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.node.file_ledger import Ledger
from scheduler_app.worker.node.outputs import Outputs
from scheduler_app.worker.node.receiving import NextFrame, receive_file
from scheduler_app.worker.node.relay import work_of

Send = Callable[[m.FromWorker], None]


def name_of(seat: str, run: str, rank: int | str) -> str:
    """A seat's name begins with that of the coordinator's installation."""
    return f"{seat.partition('-')[0]}-{run}-{rank}"


class RankFolder:
    def __init__(self, home: Path, setup: m.Setup, send: Send, next_frame: NextFrame) -> None:
        self.setup = setup
        self.send = send
        self.next_frame = next_frame
        self.path = home / "work" / name_of(setup.seat, setup.run, setup.rank)
        self.nest = self.path / NEST
        self.job = self.nest.joinpath(*[NEST] * LEVELS)
        self.output = self.path / "output" if setup.args is None else self.job
        self.work = work_of(replace(setup, seat="", gpus=[], threads=None))  # on whichever seat
        self.outputs: Outputs | None = None
        self._ledger_path = self.path / "ledger.json"

    def find_earlier_outputs(self) -> Outputs | None:
        if ledger := Ledger.load(self._ledger_path):
            outputs = self._outputs_by(ledger)
            outputs.note_unseen_end()
            self.outputs = outputs
        return self.outputs

    def renew(self, bundle: Path) -> Outputs:
        earlier = self.outputs
        listed, digests = self._ask_for_list()
        found = earlier.find() if earlier else {}
        left = earlier.whole_left_files() if earlier else set()
        staying = left | {name for name, entry in listed.items() if found.get(name) == entry}
        if earlier:  # or what is removed here would pass for the script's doing, should this start fail
            earlier.ledger.kept = {name: found[name] for name in staying - left}
            earlier.ledger.story = []
            self.save()
        self._empty(staying)
        # A copy of its own, so that nothing that a job writes can change another run's code.
        with zipfile.ZipFile(bundle) as archive:
            is_apart = self.output != self.job
            members = [member for member in archive.infolist() if is_apart or member.filename not in staying]
            extract(archive, members, partial(place_of, self.job))
        ledger = Ledger(self.setup.start, self.work)
        outputs = self._outputs_by(ledger)
        ledger.given = {name: entry for name, entry in outputs.find().items() if name not in staying}
        self.outputs = outputs
        try:
            self._put_back({name: entry for name, entry in listed.items() if name not in staying}, digests)
        finally:
            found = outputs.find()
            back = {name for name in listed.keys() & found.keys() if found[name] != ledger.given.get(name)}
            ledger.kept = {name: listed[name] if name in left else found[name] for name in back}
            self.save()
        stamp_folders(self.output, {name: found[name] for name in found if not name.startswith(OUTSIDE)})
        return outputs

    def brief(self, cache_dir: Path, left_behind: list[m.LeftBehind]) -> Brief:
        parts = (part for word in self.setup.args or [] for part in word.split("="))
        return Brief(
            top=str(self.job.resolve()),
            start=str((self.job / self.setup.start_folder).resolve()),
            nest=str(self.nest.resolve()),
            cache=str(cache_dir.resolve()),
            pipe=str(self.path / "alarms"),
            named=[os.path.realpath(part) for part in parts if part.startswith("/")],
            left_behind=left_behind,
        )

    def save(self) -> None:
        if self.outputs:
            self.outputs.ledger.save(self._ledger_path)

    def leave(self) -> None:
        """Call it once the job's processes are gone."""
        if self.outputs and self.outputs.must_stay():
            self.save()
        elif self.outputs or not self._ledger_path.exists():
            shutil.rmtree(self.path, ignore_errors=True)

    def _outputs_by(self, ledger: Ledger) -> Outputs:
        return Outputs(self.output, self.path / "copy", self.setup, ledger, is_nested=self.output == self.job)

    def _empty(self, staying: set[str]) -> None:
        is_nested = self.output == self.job
        written_in = self.nest if is_nested else self.output
        for path in set(self.path.iterdir()) - {written_in, self.path / "lock", self._ledger_path}:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        for name, _ in list(entries_around(self.output) if is_nested else entries(self.output)):
            if name not in staying:
                (Path(*place_of(self.output, name)) if is_nested else self.output / name).unlink()
        for folder, _, _ in os.walk(written_in, topdown=False):
            if Path(folder).name == "__pycache__":
                shutil.rmtree(folder)
            with suppress(OSError):  # it is not empty
                Path(folder).rmdir()
        self.output.mkdir(parents=True, exist_ok=True)

    def _ask_for_list(self) -> tuple[dict[str, Entry], dict[str, str]]:
        if self.setup.args is None:
            return {}, {}
        self.send(m.NeedFiles(None))
        listed = json.loads(b"".join(receive_file(self.next_frame)))
        digests = {name: fields.pop("digest") for name, fields in listed.items()}
        return {name: Entry(**fields) for name, fields in listed.items()}, digests

    def _put_back(self, files: dict[str, Entry], digests: dict[str, str]) -> None:
        if files:
            self.send(m.Status("STARTING", "Putting back the files that the script wrote"))
            self.send(m.NeedFiles([name for name, entry in files.items() if not entry.link]))
        for name, entry in files.items():
            if entry.link:
                write_link(*place_of(self.output, name), entry)
                continue
            draft = self.path / "arriving"
            if write_hashed(draft, receive_file(self.next_frame)) != digests[name]:
                raise BuildFailed(
                    f"{name} is damaged in the coordinator's data folder. Mend or remove it, and resume."
                )
            stamp(draft, entry)
            draft.replace(make_way(*place_of(self.output, name)))
