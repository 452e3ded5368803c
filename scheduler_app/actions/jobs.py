from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

from django.db.models import QuerySet
from django.utils import timezone

from scheduler_app.actions import datasets, store
from scheduler_app.models import Job
from scheduler_app.spec.bundle import Bundle, Label
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.repacking import repack
from scheduler_app.spec.sources import packed


def snapshot(source: Path, args: Sequence[str] | None = None, *, entry: str | None = None) -> Job:
    """Checks and stores a job: a file, a folder, a zip, or the name of an example.

    With `args`, even none, it is a script, and the files that they name go with it.
    With the `entry` COMMAND, it is the folder or zip in which a command runs.
    """
    return _snapshot(partial(packed, source, args, entry=entry))[0]


@contextmanager
def tentative_snapshot(
    source: Path,
    args: Sequence[str] | None = None,
    label: Label | None = None,
    data: Mapping[str, str] = {},
    *,
    base: Job | None = None,
    include: Sequence[str] = (),
    entry: str | None = None,
    uploaded: bool = False,
) -> Iterator[Job]:
    """A snapshot to submit at once. If that is refused, nothing new stays on the disk.

    With a `label`, `source` is a bundle that was packed elsewhere, or what differs in it from `base`.
    The paths of `data` are left out.
    With an `entry`, it is the whole folder or zip of a command or a shell script.
    """
    if label:
        pack = partial(repack, source, label, base=base.bundle if base else None)
    else:
        pack = partial(packed, source, args, data=data, include=include, entry=entry, uploaded=uploaded)
    job, is_new = _snapshot(pack)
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
    datasets.discard_unused()


def _snapshot(pack: Callable[[Path], Bundle]) -> tuple[Job, bool]:
    discard_unused()
    with store.draft() as draft:
        bundle = pack(draft)
        identity = {name: getattr(bundle, name) for name in ("name", "entry", "commit", "branch")}
        with store.keeping(draft) as digest:
            same = Job.objects.filter(digest=digest, **identity)
            alike = (candidate for candidate in same if _declares_alike(candidate.outline, bundle.outline))
            job = next(alike, None) or Job(digest=digest, **identity)
            is_new = job.pk is None
            # A job that an earlier version stored gains what this one can tell of it.
            job.declared = bundle.outline.model_dump(mode="json")
            job.format = Job.FORMAT
            if not is_new and not job.experiments.exists():
                job.created_at = timezone.now()  # or it might be discarded under the form that opens now
            job.outline = bundle.outline
            job.save()
    return job, is_new


def _declares_alike(one: Outline, other: Outline) -> bool:
    """One file may be both a job and a script, and how a script is run is not part of its digest."""
    if one.is_script and other.is_script:
        return (one.dependencies, one.recipe, one.layout) == (other.dependencies, other.recipe, other.layout)
    return one.is_script == other.is_script


def _discard(jobs: QuerySet[Job]) -> None:
    """Those of them that no experiment uses."""
    unused = jobs.filter(experiments=None, mended_runs=None)
    if digests := set(unused.values_list("digest", flat=True)):
        with store.locked():
            unused.delete()
        for digest in digests:
            store.drop_if_unused(digest)
