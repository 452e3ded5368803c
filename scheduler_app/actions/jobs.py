import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from scheduler_app.actions import store
from scheduler_app.errors import BadInput
from scheduler_app.models import Job
from scheduler_app.spec.bundle import own_or_example, pack, pack_script


def examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(settings.ROUNDHOUSE_EXAMPLES.glob("*.py"))}


def script_examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(settings.ROUNDHOUSE_EXAMPLES.glob("scripts/*.py"))}


def snapshot(source: Path, args: Sequence[str] | None = None) -> Job:
    """Checks and stores a job: a file, a folder, a zip, or the name of an example.

    With `args`, even none, it is a script, and the files that they name go with it.
    """
    return _snapshot(source, args)[0]


@contextmanager
def tentative_snapshot(source: Path, args: Sequence[str] | None = None) -> Iterator[Job]:
    """A snapshot to submit at once. If that is refused, nothing new stays on the disk."""
    job, is_new = _snapshot(source, args)
    try:
        yield job
    except Exception:
        if is_new:
            _discard(Job.objects.filter(pk=job.pk))
        raise


def discard_unused() -> None:
    """Removes the jobs and files that no experiment uses, once they are a day old."""
    _discard(Job.objects.filter(created_at__lt=timezone.now() - timedelta(seconds=store.UNUSED_SECONDS)))
    store.drop_leftovers()


def _snapshot(source: Path, args: Sequence[str] | None) -> tuple[Job, bool]:
    known, kind = (examples(), "job") if args is None else (script_examples(), "script")
    source = own_or_example(source, str(source), known)
    if not os.path.exists(source):  # noqa: PTH110  (Path raises on a name that is too long)
        raise BadInput(
            f"There is no file {source}. Give the path of a {kind} (a .py file, folder or zip) "
            f"or the name of an example: {', '.join(known)}.",
            "job",
        )
    discard_unused()
    with store.draft() as draft:
        try:
            bundle = pack(source, draft) if args is None else pack_script(source, args, draft)
        except OSError as error:
            raise BadInput(f"Cannot read {error.filename or source}: {error.strerror}.", "job") from None
        folder = source if source.is_dir() else source.parent
        identity = {
            "name": bundle.name,
            "entry": bundle.entry,
            "commit": _git(folder, "rev-parse", "--verify", "HEAD"),
            "branch": _git(folder, "branch", "--show-current"),
        }
        with store.keeping(draft) as digest:
            same = Job.objects.filter(digest=digest, **identity)  # one file may be both a job and a script
            alike = (each for each in same if each.declared.get("is_script", False) == (args is not None))
            job = next(alike, None) or Job(digest=digest, **identity)
            is_new = job.pk is None
            # A job that an earlier version stored gains what this one can tell of it.
            job.declared, job.format = bundle.outline.model_dump(), Job.FORMAT
            if not is_new and not job.experiments.exists():
                job.created_at = timezone.now()  # or it might be discarded under the form that opens now
            job.save()
    return job, is_new


def _discard(jobs: QuerySet[Job]) -> None:
    """Those of them that no experiment uses."""
    unused = jobs.filter(experiments=None)
    if digests := set(unused.values_list("digest", flat=True)):
        with store.locked():
            unused.delete()
        for digest in digests:
            store.drop_if_unused(digest)


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
