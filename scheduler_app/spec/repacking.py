"""Checks a bundle that was packed elsewhere, and gives it the bytes that packing it here would."""

import os
import tempfile
import unicodedata
from pathlib import Path

from scheduler_app.errors import BadInput
from scheduler_app.protocol.files import entries
from scheduler_app.spec.archive import check_limits, names_in, unzip
from scheduler_app.spec.bundle import Bundle, Label, outline_of_job, write_bundle
from scheduler_app.spec.project import absolute, goes_whole
from scheduler_app.spec.script_bundle import outline_of_command
from scheduler_app.spec.scripts import outline_of_script


def repack(source: Path, label: Label, target: Path, base: Path | None = None) -> Bundle:
    """`base` is the snapshot that the label names. It has the files that `source` leaves out."""
    entry = _as_unzipped(label.entry)
    layout = label.layout.model_copy(update={"start": _as_unzipped(label.layout.start)})
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        if base:
            unzip(base, top, but={*map(_as_unzipped, label.removed), *names_in(source)})
        unzip(source, top)
        found = dict(entries(top))
        check_limits(len(found), sum(file.size for file in found.values()))
        main = absolute(top / layout.from_top(entry))
        if entry and not (main.is_relative_to(top) and os.path.isfile(main)):  # noqa: PTH113 (it never raises)
            raise BadInput(f"The bundle lacks its entry {label.entry!r}. Pack it anew.", "job")
        files = {name: f"{top}/{name}" for name, file in found.items() if not file.link}
        links = {name: file.link for name, file in found.items() if file.link}
        folders = {os.path.relpath(folder, top) for folder, _, _ in os.walk(top)} - {"."}
        if layout.start not in {".", *folders}:
            raise BadInput(f"The bundle lacks the folder {layout.start!r}. Pack it anew.", "job")
        write_bundle(files, links, folders, target)
        if goes_whole(entry):
            outline = outline_of_command(entry, label.dependencies or [])
        elif label.dependencies is None:
            outline = outline_of_job(top, layout.from_top(entry))
        else:
            outline = outline_of_script(top, layout.from_top(entry), label.dependencies)
    packing = {"recipe": label.recipe, "include": label.include, "layout": layout, "contents": label.contents}
    return Bundle(label.name, entry, outline.model_copy(update=packing), label.commit, label.branch)


def _as_unzipped(name: str) -> str:
    return unicodedata.normalize("NFC", name)
