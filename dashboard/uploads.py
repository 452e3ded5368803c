"""Jobs coming in, for the pages and the API alike."""

import filecmp
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from django.http import HttpRequest

from scheduler_app import actions
from scheduler_app.disk import noticing_full_disk
from scheduler_app.errors import BadInput
from scheduler_app.models import Job
from scheduler_app.spec.archive import check_limits
from scheduler_app.spec.bundle import Label
from scheduler_app.spec.project import COMMAND


@contextmanager
def uploaded_job(
    request: HttpRequest,
    label: Label | None = None,
    *,
    is_script: bool = False,
    entry: str | None = None,
    include: Sequence[str] = (),
) -> Iterator[Job]:
    """The request's file `job`, which is kept unless the block raises. A `label` makes it a packed bundle.

    With an `entry`, it is all that a command or a shell script gets.
    """
    upload = request.FILES.getlist("job")[-1]
    check_limits(1, upload.size or 0)
    given = Path(upload.name or "job.py")
    stem = re.sub(r"[^\w-]+", "_", given.stem)[:50]
    suffix = re.sub(r"[^.a-z0-9]", "", given.suffix.lower())[:10]
    # Jobs of one name share a history and a cache, and everybody has a job.py: it takes its folder's name.
    user = re.sub(r"[^\w-]+", "_", request.user.get_username())[:50]
    own = f"{stem} ({user})" if is_script and suffix in (".py", ".sh") else f"job-{user}"
    with noticing_full_disk(), tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, own, (own if stem + suffix == "job.zip" else stem) + suffix)
        path.parent.mkdir()
        with path.open("wb") as file:
            file.writelines(upload.chunks())
        # An example uploaded as it is lacks the data files beside it, which this server has too.
        examples = actions.examples().values()
        same = (example for example in examples if filecmp.cmp(example, path, shallow=False))
        # A script's own arguments would be looked for among this machine's files, so it is packed without.
        source = path if is_script else next(same, path)
        if entry == COMMAND and suffix != ".zip" and not label:
            source = path.parent
        args = () if is_script else None
        base = _base_of(label, request)
        with actions.tentative_snapshot(
            source, args, label, base=base, include=include, entry=entry, uploaded=True
        ) as job:
            yield job


def _base_of(label: Label | None, request: HttpRequest) -> Job | None:
    """Only one's own code can be built on."""
    if not (label and label.base):
        return None
    if base := Job.objects.filter(digest=label.base, experiments__owner=request.user.pk).first():
        return base
    raise BadInput("The server no longer has the earlier upload of this job. Send all of it.", "base")
