"""Jobs coming in, and models and files going out, for the pages and the API alike."""

import asyncio
import filecmp
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from django.conf import settings
from django.http import FileResponse, Http404, HttpRequest
from django.utils.http import http_date
from django.utils.text import slugify

from scheduler_app import actions
from scheduler_app.disk import noticing_full_disk
from scheduler_app.models import Job, JobRun
from scheduler_app.reports.formats import plain
from scheduler_app.reports.run.files import file_in, folder_of
from scheduler_app.spec.archive import check_limits
from scheduler_app.spec.bundle import Label


@contextmanager
def uploaded_job(
    request: HttpRequest, label: Label | None = None, *, is_script: bool = False
) -> Iterator[Job]:
    """The request's file `job`, which is kept unless the block raises. A `label` makes it a packed bundle."""
    upload, username = request.FILES.getlist("job")[-1], request.user.get_username()
    check_limits(1, upload.size or 0)
    given = Path(upload.name or "job.py")
    stem = re.sub(r"[^\w-]+", "_", given.stem)[:50]
    suffix = re.sub(r"[^.a-z0-9]", "", given.suffix.lower())[:10]
    # Jobs of one name share a history and a cache, and everybody has a job.py: it takes its folder's name.
    user = re.sub(r"[^\w-]+", "_", username)[:50]
    own = f"{stem} ({user})" if is_script and suffix == ".py" else f"job-{user}"
    with noticing_full_disk(), tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, own, (own if stem + suffix == "job.zip" else stem) + suffix)
        path.parent.mkdir()
        with path.open("wb") as file:
            file.writelines(upload.chunks())
        # An example uploaded as it is lacks the data files beside it, which this server has too.
        same = (each for each in actions.examples().values() if filecmp.cmp(each, path, shallow=False))
        # A script's own arguments would be looked for among this machine's files, so it is packed without.
        source = path if is_script else next(same, path)
        with actions.tentative_snapshot(source, () if is_script else None, label, uploaded=True) as job:
            yield job


class Download(FileResponse):
    """Under ASGI, Django's own would read the whole file into memory first."""

    block_size = 1 << 20

    async def __aiter__(self) -> AsyncIterator[bytes]:
        blocks: Any = iter(self)
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block


def model_download(
    run: JobRun, *, best: bool = False, extras: bool = False, round: int | None = None
) -> Download:
    with tempfile.TemporaryDirectory(dir=settings.ROUNDHOUSE_HOME, prefix="export-") as scratch:
        path = Path(scratch, "model.safetensors")
        notes = actions.export_model(run, path, best=best, extras=extras, round=round)
        file = path.open("rb")  # stays readable after its folder is gone
    which = "-best" * best + f"-round-{round}" * (round is not None) + "-extras" * extras
    name = f"{slugify(run.experiment.name) or 'model'}-{run}{which}.safetensors"
    response = Download(file, as_attachment=True, filename=name)
    if notes:
        response["Roundhouse-Note"] = re.sub(r"[^ -~]", "?", " ".join(notes))[:2000]
    return response


def file_download(run: JobRun, name: str, *, versions: bool = False) -> Download:
    if not (path := file_in(folder_of(run, versions=versions), name)):
        raise Http404(f"Run {run} has no such file.")
    # A job wrote it, so no browser may take it for a page of ours.
    return Download(
        path.open("rb"),
        as_attachment=True,
        filename=plain(Path(name).name),
        headers={"Last-Modified": http_date(path.stat().st_mtime)},
        content_type="application/octet-stream",
    )
