"""Every file that leaves the server over HTTP, for the pages and the API alike."""

import asyncio
import io
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import IO, Any

from django.conf import settings
from django.http import FileResponse, Http404
from django.utils.http import http_date
from django.utils.text import slugify

from scheduler_app import actions
from scheduler_app.models import JobRun
from scheduler_app.reports.formats import plain
from scheduler_app.reports.run.files import file_in, folder_of
from scheduler_app.reports.tables import Table, to_csv

NOTE_HEADER = "Roundhouse-Note"
BYTES = "application/octet-stream"  # for what others wrote, which no browser may take for a page of ours


class Download(FileResponse):
    """Sends an open file from its start, and closes it."""

    block_size = 1 << 20

    def __init__(self, file: IO[bytes], name: str, *, as_attachment: bool = True, **options: Any) -> None:
        file.seek(0)
        super().__init__(file, filename=name, as_attachment=as_attachment, **options)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Under ASGI, Django's own would read the whole file into memory first."""
        blocks: Any = iter(self)
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block


def written_download(write: Callable[[IO[bytes]], object], name: str) -> Download:
    """By way of a file, so that a long run needs no memory and a slow client holds no query open."""
    file = tempfile.TemporaryFile(dir=settings.ROUNDHOUSE_HOME)  # noqa: SIM115 (the response closes it)
    write(file)
    return Download(file, name)


def text_download(pieces: Iterable[str], name: str) -> Download:
    encoded = (piece.encode(errors="replace") for piece in pieces)
    return written_download(lambda file: file.writelines(encoded), name)


def csv_download(table: Table, name: str) -> Download:
    file = io.BytesIO(to_csv(table).encode())
    return Download(file, f"{name}.csv", content_type="text/csv; charset=utf-8")


def model_download(
    run: JobRun, *, best: bool = False, extras: bool = False, round: int | None = None
) -> Download:
    with tempfile.TemporaryDirectory(dir=settings.ROUNDHOUSE_HOME, prefix="export-") as scratch:
        path = Path(scratch, "model.safetensors")
        notes = actions.export_model(run, path, best=best, extras=extras, round=round)
        file = path.open("rb")  # It stays readable after its folder is gone.

    name = f"{slugify(run.experiment.name) or 'model'}-{run}"
    if best:
        name += "-best"
    if round is not None:
        name += f"-round-{round}"
    if extras:
        name += "-extras"

    response = Download(file, f"{name}.safetensors")
    if notes:
        response[NOTE_HEADER] = re.sub(r"[^ -~]", "?", " ".join(notes))[:2000]
    return response


def file_download(run: JobRun, name: str, *, versions: bool = False) -> Download:
    path = file_in(folder_of(run, versions=versions), name)
    if path is None:
        raise Http404(f"Run {run} has no such file.")
    headers = {"Last-Modified": http_date(path.stat().st_mtime)}
    return Download(path.open("rb"), plain(Path(name).name), headers=headers, content_type=BYTES)
