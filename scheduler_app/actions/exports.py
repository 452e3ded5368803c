import shutil
import stat
import struct
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from scheduler_app.actions.going_back import checkpoints_of
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.protocol.files import Entry

ZIP_TIMES = range(315_705_600, 2**31)  # from 1980, in any time zone


def export_model(
    run: JobRun, target: Path, *, best: bool = False, extras: bool = False, round: int | None = None
) -> list[str]:
    """Writes the run's latest or best model, or that of `round`. Returns what the user should know of it."""
    if best and round is not None:
        raise BadInput("The best model has a round of its own. Give best or round, not both.", "round")
    run.refresh_from_db(fields=["checkpoints"])
    if run.is_unjoined and not run.checkpoints:
        advice = f"What it saved itself is among its files: `export {run} --files DIR`."
        raise BadInput(f"Run {run} has no model, since its script has merged no round. {advice}")
    if not run.checkpoints:
        raise BadInput(f"Run {run} has no model{'' if run.ended else ' yet'}: nothing was checkpointed.")
    if best and run.is_script:
        raise BadInput(f"A script keeps its own best model, among its files: `export {run} --files DIR`.")
    if best and not run.checkpoints[0]["best"]:
        raise BadInput(f"Run {run} has kept no best model. That needs a setting such as best=accuracy:max.")

    from scheduler_app.engine.storage.export import export  # imports torch

    while True:
        pointers = run.checkpoints
        wanted = pointers if round is None else checkpoints_of(run, round)
        try:
            return export(run.folder, wanted, target, best=best, extras=extras)
        except BadInput:
            run.refresh_from_db(fields=["checkpoints"])
            if run.checkpoints == pointers:  # otherwise a live run pruned them meanwhile
                raise


def zip_files(folder: Path, files: dict[str, Entry], target: IO[bytes]) -> None:
    """With their times, modes and links, as `unzip` reads them."""
    with zipfile.ZipFile(target, "w") as archive:
        for name, entry in files.items():
            seconds = min(max(entry.modified // 10**9, ZIP_TIMES[0]), ZIP_TIMES[-1])
            member = zipfile.ZipInfo(name, time.localtime(seconds)[:6])
            member.extra = struct.pack("<2sHBi", b"UT", 5, 1, seconds)  # the time again, with no zone
            member.external_attr = ((stat.S_IFLNK if entry.link else stat.S_IFREG) | entry.mode) << 16
            member.file_size = entry.size
            if entry.link:
                archive.writestr(member, entry.link)
                continue
            # A live run may have removed it meanwhile.
            with (
                suppress(FileNotFoundError),
                (folder / name).open("rb") as file,
                archive.open(member, "w") as copy,
            ):
                shutil.copyfileobj(file, copy)
