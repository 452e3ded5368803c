"""The files that a run's workers wrote, and what is told of those that did not come back.

A worker keeps each file until we say that we have it (worker/node/outputs.py). So a fetch
(sessions/worker_files.py) may be cut off anywhere, and what is refused or past a limit is still on the node.
A run that ends with such files is no success.

Where two workers wrote the same name, the lower rank wins and the other sends nothing.
"""

import asyncio
from typing import Literal

from scheduler_app.engine.files.delivery import Delivery
from scheduler_app.engine.files.file_store import FileStore, most_file_bytes
from scheduler_app.engine.files.masking import Masker
from scheduler_app.engine.ports import Assignment
from scheduler_app.engine.records.timeline import Timeline
from scheduler_app.errors import RunFailed
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import files_limit
from scheduler_app.protocol.files import is_weights
from scheduler_app.units import counted

HOLDS_A_SECRET = "they hold a secret, and are not text. If it is no secret, pass it as --env NAME=VALUE"
Which = Literal["finished", "last", "all"]


class RunFiles:
    def __init__(self, assignment: Assignment, timeline: Timeline) -> None:
        settings = assignment.settings
        self.run_folder, self.timeline = assignment.folder, timeline
        self.is_script, self.most_bytes = settings.is_script, most_file_bytes(settings)
        self.secrets = list(assignment.secrets.values())
        self.store = FileStore(assignment.folder, self.most_bytes, settings.nodes, is_script=self.is_script)
        self.collecting = asyncio.Lock()
        self.ended_ranks: set[int] = set()  # whose scripts have ended, and whose files are in
        self._left: dict[tuple[str, int], str] = {}  # what to say of it, by node and rank

    def check_none_are_left(self) -> None:
        if self._left:
            advice = "Make room, or move what is not needed out of that folder. Then resume the run."
            raise RunFailed("system_error", " ".join([*self._left.values(), advice]))

    def report(self, node: str, rank: int, which: Which, sent: m.FilesSent, delivery: Delivery) -> None:
        for name in delivery.secret:
            self.timeline.warn(f"{name} is not brought back: it holds a secret, and is not text.")
        if unfinished := sorted(name for name, file in delivery.files.items() if file.is_unfinished):
            more = f" and {len(unfinished) - 1:,} more" * (len(unfinished) > 1)
            self.timeline.warn(
                f"Worker {rank} ended in the middle of saving {unfinished[0]}{more}. That replaces nothing, "
                "and is kept among the versions, as unfinished."
            )
        if self.store.has_dropped_versions:
            self.timeline.warn(
                "The other versions of the run's files are at their limit, so no more are kept."
            )
        refusals = [reason for reason in delivery.refused.values() if reason]
        if not any(map(is_weights, self.store.index.origins)):  # then the model itself is what is missing
            refusals += [HOLDS_A_SECRET for name in delivery.secret if is_weights(name)]
        limit = f"they are unreadable, or past the limit of {files_limit(self.most_bytes)}"
        why = refusals[0] if refusals else limit
        if not (count := sent.left + len(refusals)):
            self._left.pop((node, rank), None)
        elif which == "finished":
            self.timeline.warn(f"Some files of worker {rank} do not come back: {why}.")
        else:
            folder = Masker(self.secrets).whole(sent.folder)
            where = f"They stay in {folder} on {node}, for 30 days or for as long as it is rented."
            self._left[node, rank] = (
                f"{counted(count, 'file')} of worker {rank} did not come back: {why}. {where}"
            )
            self.timeline.warn(f"Some files of worker {rank} did not come back: {why}. {where}")
