"""Uploads `data`. The server says which pieces it lacks, so a second try sends only the rest."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from roundhouse.client.connection import Connection
from roundhouse.client.errors import BadInput, Unreachable
from roundhouse.client.servers import data_folder
from scheduler_app.protocol.manifest import read_piece
from scheduler_app.spec.data import UPLOAD, as_setting, located
from scheduler_app.spec.survey import OnTask, root_of, survey

AT_ONCE = 4  # so that the link is not idle while the server checks and writes a piece
BYTES = {"Content-Type": "application/octet-stream"}


def uploaded(connection: Connection, entries: list[str], on_task: OnTask) -> list[str]:
    """The entries with an upload in place of each path."""
    places = located(entries, Path())
    for name, place in places.items():
        if not UPLOAD.fullmatch(place):
            try:
                places[name] = f"upload:{_upload(connection, name, Path(place), on_task)}"
            except Unreachable as error:
                raise Unreachable(f"{error} Try again, and the upload goes on from here.") from None
    return as_setting(places)


def _upload(connection: Connection, name: str, path: Path, on_task: OnTask) -> str:
    manifest = survey(path, data_folder() / "data" / "hashes", partial(on_task, f"Hashing {name}"))
    reply = connection.json("POST", "data", content=manifest.encoded, headers=BYTES)

    def send(index: int) -> int:
        try:
            content = read_piece(root_of(path, manifest), manifest.pieces[index])
        except OSError as error:
            raise BadInput(f"data cannot read {error.filename}: {error.strerror}.", "data") from None
        connection.json("PUT", f"data/{manifest.digest}/{index}", content=content, headers=BYTES)
        return len(content)

    done = manifest.size - sum(manifest.pieces[index].size for index in reply["lacking"])
    pool = ThreadPoolExecutor(AT_ONCE, "upload")
    try:
        for count in pool.map(send, reply["lacking"]):
            on_task(f"Uploading {name}", done := done + count, manifest.size)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return manifest.digest
