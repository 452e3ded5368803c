"""An experiment's `data`: what is recorded of it, and uploads of it.

Data on this machine stays where it is, and only its manifest is stored.
"""

import json
import shutil
import zipfile
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from django.conf import settings as django_settings

from scheduler_app.actions.store import DIGEST, UNUSED_SECONDS
from scheduler_app.disk import noticing_full_disk
from scheduler_app.engine.ports import DataSource
from scheduler_app.errors import BadInput
from scheduler_app.models import Experiment, Job
from scheduler_app.models.jobs import data_store, stored_file
from scheduler_app.protocol.data_store import Copy, WrongPiece, borrow, copies
from scheduler_app.protocol.manifest import Manifest, hash_of
from scheduler_app.spec.data import UPLOAD, as_setting, is_inside, is_under, located, split
from scheduler_app.spec.plan import layered
from scheduler_app.spec.settings import Settings, with_plain_names
from scheduler_app.spec.survey import LEFT_OUT, OnTask, survey, unseen
from scheduler_app.units import size

SPARE_BYTES = 1 << 30  # that uploads leave free, for checkpoints and the database
RENTED_SPARE_GB = 1.0


def named(job: Job, given: Mapping[str, Any], *, files: bool) -> Mapping[str, Any]:
    """The settings with a name for each entry of `data`. Without `files` those may only be uploads."""
    if not (entries := Settings.parse({"data": layered(job.outline.settings, given).get("data", [])}).data):
        return given
    if not files and not all(UPLOAD.fullmatch(split(entry)[1]) for entry in entries):
        raise BadInput(
            "Over the web, data takes only uploads, as NAME=upload:DIGEST. "
            "The train and run commands upload it for you, once they use this server.",
            "data",
        )
    return with_plain_names(given) | {"data": as_setting(located(entries, Path()))}


def record(job: Job, settings: Settings, on_task: OnTask) -> list[dict[str, Any]]:
    """What `Experiment.data` holds."""
    recorded: list[dict[str, Any]] = []
    for name, place in located(settings.data, Path()).items():
        if upload := UPLOAD.fullmatch(place):
            manifest = _uploaded(name, upload[1])
        else:
            manifest = _surveyed(name, Path(place), on_task)
        _check_clash(job, name, manifest)
        recorded.append(
            {
                "name": name,
                "digest": manifest.digest,
                "size": manifest.size,
                "files": len(manifest.files),
                "path": "" if upload else place,
            }
        )
    total = sum({entry["digest"]: entry["size"] for entry in recorded}.values())
    if settings.backend == "vast" and (needed := total / 1e9 + RENTED_SPARE_GB) > settings.disk:
        fix = f"Set disk to {needed + Settings.model_fields['disk'].default:,.0f} or so"
        raise BadInput(f"The data is {total / 1e9:,.1f} GB, and disk is {settings.disk:g}. {fix}.", "disk")
    return recorded


def begin_upload(encoded: bytes) -> tuple[str, list[int]]:
    """Takes a manifest. Returns its digest and the pieces that are still to come, which may be none."""
    manifest = _checked(encoded)
    with noticing_full_disk(), (copy := Copy(data_store(), manifest.digest)).use():
        copy.begin(manifest.encoded)
        lacking = copy.verify() if copy.is_sealed else copy.lacking()
        free = shutil.disk_usage(copy.folder).free - SPARE_BYTES
        if lacking and (needed := manifest.room_for(lacking)) > free:
            raise BadInput(
                f"The server has no room for the data: it needs {size(needed)}, and {size(max(0, free))} can "
                "be had. Delete old experiments, or let prepare() download it on the nodes.",
                "data",
            )
        list(borrow(copy, lacking))
        return manifest.digest, copy.lacking()


def upload_piece(digest: str, index: int, content: bytes) -> None:
    with noticing_full_disk(), (copy := _begun(digest)).use():
        copy.manifest = _manifest_of(copy.folder)
        if not 0 <= index < len(copy.manifest.hashes):
            raise BadInput(f"This data has no piece {index}. Count from 0.", "data")
        try:
            if copy.is_sealed and hash_of(content) == copy.manifest.hashes[index]:
                return  # written again, its files would seem changed
            copy.write(index, content)
        except WrongPiece:
            raise BadInput(
                f"Piece {index} is not what the manifest says. If the data has changed, begin again.", "data"
            ) from None


def starting_weights(digest: str) -> DataSource:
    """Those in the store. The first time, this reads them all."""
    name, path = "the starting weights", stored_file(digest)
    return DataSource(name, _surveyed(name, path, unseen).digest, path.stat().st_size, path)


def discard_unused() -> None:
    """Removes the uploads and manifests that no experiment uses, once they have lain for a day."""
    old = [copy for copy in copies(data_store()) if copy.unused_for > UNUSED_SECONDS]
    records = Experiment.objects.exclude(data=[]).values_list("data", flat=True) if old else []
    used = {entry["digest"] for data in records for entry in data}
    for copy in old:
        if copy.folder.name not in used:
            copy.remove()


def _surveyed(name: str, path: Path, on_task: OnTask) -> Manifest:
    if is_under(str(Path(django_settings.ROUNDHOUSE_HOME).resolve()), str(path.resolve()).rstrip("/")):
        raise BadInput(f"data names {path}, which holds Roundhouse's own folder. Name a part of it.", "data")
    manifest = survey(path, data_store() / "hashes", partial(on_task, f"Hashing {name}"))
    with noticing_full_disk(), (copy := Copy(data_store(), manifest.digest)).use():
        copy.begin(manifest.encoded)
    return manifest


def _uploaded(name: str, digest: str) -> Manifest:
    with (copy := _begun(digest)).use():
        if lacking := copy.lacking():
            raise BadInput(f"The upload of {name} still lacks {len(lacking):,} of its pieces.", "data")
        if not copy.is_sealed:
            copy.seal()
        return copy.manifest


def _begun(digest: str) -> Copy:
    if not DIGEST.fullmatch(digest) or not (copy := Copy(data_store(), digest)).is_begun:
        raise BadInput("The server has no such upload of data. Upload it again.", "data")
    return copy


@lru_cache(maxsize=2)
def _manifest_of(folder: Path) -> Manifest:
    """Reading a long one anew would cost more than the piece that a request brings."""
    return Copy(folder.parent, folder.name).manifest


def _check_clash(job: Job, given: str, manifest: Manifest) -> None:
    """The data takes the place of whatever the job has under its name."""
    layout = job.outline.layout
    name = layout.place_of_data(given)
    with zipfile.ZipFile(job.bundle) as bundle:
        members = [member.filename for member in bundle.infolist() if not member.is_dir()]
    for member in members:
        is_supplied = member == name if manifest.is_file else member[len(name) + 1 :] in manifest.files
        hides_it = is_under(member, name) and (not is_supplied or member == layout.from_top(job.entry))
        if hides_it or name.startswith(f"{member}/"):
            advice = "Give the data another name: NAME=PATH."
            raise BadInput(f"data would appear at {given}, and hide the job's {member}. {advice}", "data")


def _checked(encoded: bytes) -> Manifest:
    """A manifest names the files that will be written, so a stranger's is checked in full."""
    try:
        manifest = Manifest(**json.loads(encoded))
        names, sizes = list(manifest.files), manifest.files.values()
        as_folders = sorted(f"{name}/" for name in names)
        is_sound = (
            names
            and names == sorted(names)
            and all(map(_is_plain, names))
            and not any(later.startswith(earlier) for earlier, later in pairwise(as_folders))
            and all(type(length) is int and length >= 0 for length in sizes)
            and type(manifest.hashes) is list
            and all(map(DIGEST.fullmatch, manifest.hashes))
            and len(manifest.pieces) == len(manifest.hashes)
            and (
                manifest.is_file is False
                or (manifest.is_file is True and len(names) == 1 and "/" not in names[0])
            )
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise BadInput("That is not a manifest of data. Upload with the same version of Roundhouse.", "data")
    return manifest


def _is_plain(name: str) -> bool:
    return is_inside(name) and "\0" not in name and {"", ".", *LEFT_OUT}.isdisjoint(name.split("/"))
