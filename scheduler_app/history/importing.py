"""Imports a folder of benchmark logs as one batch."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path

from django.db import transaction

from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.history.cut_logs import Namesakes, has_lost_digits, is_start_of
from scheduler_app.history.index_files import CutShort, Unreadable, ends_within_a_line, lines_of, read_index
from scheduler_app.history.log_folders import LogFolder, find_folders
from scheduler_app.history.recording import Entry, key_of, record
from scheduler_app.history.versions import place_of
from scheduler_app.models.history import Batch, Case, Result, Series
from scheduler_app.models.locks import lock_key
from scheduler_app.reports.formats import one_line
from scheduler_app.text import START_BYTES, decode_leniently

AT_ONCE = 500  # Transactions stay small, because a run that is training waits for each.
READ_BYTES = 16 << 20  # Only the end of a larger file is read, since its results are there.
# The benchmark system runs each version under several of these, and each makes its own series.
SETTINGS = ("cuda", "cudnn", "implement_type")


@dataclass
class Imported:
    results: list[Result] = field(default_factory=list)  # These are only the new ones.
    skipped: list[tuple[str, str]] = field(default_factory=list)  # Each is a file's name and the reason.
    known: int = 0  # This many files had been imported before.
    replaced: int = 0  # This many had been imported when they were cut short.
    # These include the known files' regressions, since running a failed check again must not make it pass.
    regressions: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class Found:
    entry: Entry
    logs: dict[str, Path]
    may_lack_digits: bool


def import_logs(folder: Path, given: Mapping[str, str], shown: Path | None = None) -> Imported:
    """`given` may hold framework, commit, branch, cuda, cudnn, image, implement_type and device_type.

    `shown` is what the user calls the folder, if this is a copy of theirs.
    """
    root = Path(os.path.realpath(folder))
    folder = shown or folder
    if not root.is_dir():
        wrong = "is a file" if root.exists() else "does not exist"
        raise BadInput(f"{folder} {wrong}. Name the folder that holds index/.")
    facts = {name: one_line(text)[:255] for name, text in given.items() if one_line(text)}
    folders = find_folders(root)
    if not any(next(log_folder.files(), None) for log_folder in folders):
        raise BadInput(f"There are no index files in {folder}. Name the folder that holds index/.")
    folders.sort(key=_oldest_first)

    # Importing again after a crash goes on with the same batch, whose message has not been sent.
    title = one_line(" ".join([root.name, facts.get("framework", "")]))
    batch, _ = Batch.objects.update_or_create(
        key=key_of("import", str(root), facts), defaults={"title": title, "importing": True}
    )
    imported = Imported()
    try:
        batch.folder.mkdir(parents=True, exist_ok=True)
        found = _read_all(batch, root, folders, facts, imported)
        while some := list(islice(found, AT_ONCE)):
            _store(batch, some, imported)
    except OSError as error:
        raise RoundhouseError(
            f"Cannot keep the logs in {batch.folder}: {error.strerror}. Mend that, then import again."
        ) from None
    finally:
        Batch.objects.filter(pk=batch.pk).update(importing=False)
    if not batch.cases.exists():
        forget(batch)
    return imported


def forget(batch: Batch) -> None:
    """Deletes a batch with its results and logs, and the series that it leaves empty."""
    with transaction.atomic():
        lock_key("history")
        series = list(Result.objects.filter(case__batch=batch).values_list("series", flat=True).distinct())
        batch.delete()
        Series.objects.filter(pk__in=series, results=None).delete()
    shutil.rmtree(batch.folder, ignore_errors=True)


def _oldest_first(folder: LogFolder) -> tuple[bool, str]:
    """A version with no number, such as develop, goes last."""
    place = place_of(folder.named_facts.get("framework", ""))
    return not place, place


def _read_all(
    batch: Batch, root: Path, folders: list[LogFolder], facts: dict[str, str], imported: Imported
) -> Iterator[Found]:
    for folder in folders:
        for path in folder.files():
            name = one_line(path.relative_to(root if len(folders) > 1 else folder.index).as_posix())
            try:
                yield _read(batch, folder, path, name, facts)
            except Unreadable as error:
                imported.skipped.append((name, str(error)))
            except OSError as error:
                imported.skipped.append((name, f"It cannot be read: {error.strerror}."))


def _read(batch: Batch, folder: LogFolder, path: Path, name: str, given: dict[str, str]) -> Found:
    status = path.stat()
    if not folder.holds(path):
        raise Unreadable("It is a link to a file outside the batch. Copy that file in.")
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise Unreadable("It is not a plain file.")
    text = _end_of(path, status.st_size)
    lines = lines_of(text)
    try:
        index = read_index(path.name, lines, last_is_open=ends_within_a_line(text))
    except Unreadable as error:
        raise (error.within(text) if status.st_size <= READ_BYTES else error) from None

    facts = {key: one_line(text) for key, text in folder.named_facts.items()} | given
    identity = dict(facts)
    # Stored cases of a develop folder have keys without its name, and must not be imported twice.
    if "framework" not in given and facts.get("framework", "").startswith("develop"):
        del identity["framework"]
    named = {"training": path.name} | index.logs
    logs = {"index": path} | {kind: log for kind in named if (log := folder.log(kind, named[kind]))}
    case = Case(
        key=key_of("file", path.relative_to(folder.index).as_posix(), lines, identity),
        batch=batch,
        name=name,
        branch=facts.get("branch", ""),
        environment={key: text for key, text in facts.items() if key not in ("branch", "device_type")},
        logs={kind: one_line(log.name) for kind, log in logs.items()},
        measured_at=datetime.fromtimestamp(status.st_mtime, UTC),
    )
    settings = {key: facts[key] for key in SETTINGS if key in facts}
    if index.multi_process and not index.machine_type.endswith(("MULTI_PROCESS", "ONE_GPU")):
        settings["run_mode"] = "mp"
    subject = {"project": "", "job": index.model, "machine_type": index.machine_type}
    subject["device_type"] = facts.get("device_type", "")
    measurements = [replace(measurement, settings=settings) for measurement in index.measurements]
    entry = Entry(case, subject, measurements, place_of(facts.get("framework", "")))
    return Found(entry, logs, index.may_lack_digits)


def _end_of(path: Path, size: int) -> str:
    with path.open("rb") as file:
        start = file.read(START_BYTES)
        # A multiple of four bytes never splits a code unit of UTF-16 or UTF-32.
        file.seek(max(size - READ_BYTES, 0) // 4 * 4)
        return decode_leniently(file.read(READ_BYTES + 4), start)


def _store(batch: Batch, found: list[Found], imported: Imported) -> None:
    by_key = {logged.entry.case.key: logged for logged in found}
    stored = Case.objects.filter(key__in=by_key)
    known = set(stored.values_list("key", flat=True))
    new = [logged for key, logged in by_key.items() if key not in known]
    imported.known += len(found) - len(new)
    namesakes = Namesakes(file.entry for file in new)
    entries = []
    replaced = []
    for file in new:
        others = namesakes.of(file.entry)
        if cut := _sign_of_a_cut(file, others):
            imported.skipped.append((file.entry.case.name, str(cut)))
            continue
        replaced += [case for case in others if _is_completed_by(file, case)]
        _keep_logs(file, imported)
        entries.append(file.entry)
    with transaction.atomic():
        _drop(replaced)
        imported.results += record(batch, entries)
    imported.replaced += len(replaced)
    imported.regressions += Result.objects.alerts().filter(case__in=stored).in_full().order_by("id")


def _sign_of_a_cut(file: Found, namesakes: list[Case]) -> CutShort | None:
    if any(is_start_of(file.logs["index"], case.log("index")) for case in namesakes):
        return CutShort("it is the start of a file that was imported before")
    if file.may_lack_digits and has_lost_digits(file.entry):
        return CutShort("it has no line end after its number, which has fewer digits than before")
    return None


def _is_completed_by(file: Found, case: Case) -> bool:
    """A log to which a second run was appended holds another measurement, and replaces nothing."""
    start = case.log("index")
    if not is_start_of(start, file.logs["index"]):
        return False
    text = _end_of(start, start.stat().st_size)
    try:
        before = read_index(case.logs["index"], lines_of(text), last_is_open=ends_within_a_line(text))
    except Unreadable:
        return True
    return before.may_lack_digits or before.measurements[0].value in (None, file.entry.measurements[0].value)


def _drop(cases: list[Case]) -> None:
    """With their results and logs, and the series that they leave empty."""
    lock_key("history")
    series = list(Result.objects.filter(case__in=cases).values_list("series", flat=True))
    Case.objects.filter(pk__in=[case.pk for case in cases]).delete()
    Series.objects.filter(pk__in=series, results=None).delete()
    for case in cases:
        for kind in case.logs:
            transaction.on_commit(partial(case.log(kind).unlink, missing_ok=True))


def _keep_logs(found: Found, imported: Imported) -> None:
    case = found.entry.case
    for kind, path in found.logs.items():
        try:
            source = path.open("rb")
        except OSError as error:
            name = case.logs.pop(kind)
            imported.skipped.append((name, f"This {kind} log cannot be read: {error.strerror}."))
            continue
        with source, case.log(kind).open("wb") as copy:
            shutil.copyfileobj(source, copy)
