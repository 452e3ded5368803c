"""Leaves out of an upload the files that the server has from this machine's last one."""

import copy
import hashlib
import json
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from roundhouse.client.servers import data_folder
from scheduler_app.protocol.data_store import write_whole
from scheduler_app.protocol.manifest import hash_of
from scheduler_app.spec.bundle import Label

SAMPLE_BYTES = 64 << 10
WORTHWHILE_SHARE = 0.9  # of its size, to which a file must shrink


class Upload:
    def __init__(self, snapshot: Path, label: Label, server: str) -> None:
        self.snapshot = snapshot
        self.label = label
        self._memory = (
            data_folder() / "sent" / hash_of(ascii([server, label.contents.project or label.name]).encode())
        )
        with zipfile.ZipFile(snapshot) as archive:
            self._versions = {member.filename: _version(archive, member) for member in archive.infolist()}

    def write(self, target: Path, *, whole: bool) -> Label:
        base, sent = ("", {}) if whole else self._recall()
        with zipfile.ZipFile(self.snapshot) as archive, zipfile.ZipFile(target, "w") as upload:
            for member in archive.infolist():
                if sent.get(member.filename) != self._versions[member.filename]:
                    _copy(archive, member, upload)
        return self.label.model_copy(
            update={"base": base, "removed": sorted(sent.keys() - self._versions.keys())}
        )

    def remember(self, digest: str) -> None:
        """`digest` is the server's name for the snapshot."""
        with suppress(OSError):  # It only saves time.
            write_whole(self._memory, json.dumps([digest, self._versions]).encode())

    def _recall(self) -> tuple[str, dict[str, str]]:
        try:
            digest, versions = json.loads(self._memory.read_bytes())
        except (OSError, ValueError):
            return "", {}
        return digest, versions


def _version(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> str:
    with archive.open(member) as file:
        return f"{member.external_attr} {hashlib.file_digest(file, 'sha256').hexdigest()}"  # type: ignore[call-overload]


def _copy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, upload: zipfile.ZipFile) -> None:
    sent = copy.copy(member)
    sent.compress_type = zipfile.ZIP_DEFLATED if _shrinks(archive, member) else zipfile.ZIP_STORED
    with archive.open(member) as reader, upload.open(sent, "w") as writer:
        shutil.copyfileobj(reader, writer)


def _shrinks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """Weights, images and archives hardly do, and take the longest to compress."""
    if member.file_size <= SAMPLE_BYTES:
        return True
    with archive.open(member) as file:
        sample = file.read(SAMPLE_BYTES)
    return len(zlib.compress(sample, level=1)) < WORTHWHILE_SHARE * len(sample)
