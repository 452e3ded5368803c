"""The few lines that `python -c` runs on a node: they fetch the worker program unless it is cached.

Arguments: the node's folder, the program's hash, a marker that sets our bytes off from a login's, the module
to run, and the name of the socket at which the stream's lanes would meet.
"""

import hashlib
import importlib
import os
import sys
import zipfile
from pathlib import Path


def load(home: Path, digest: str, marker: str) -> None:
    folder = home / "programs" / digest
    archive = folder / "program.zip"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    cached = archive.exists() and hashlib.sha256(archive.read_bytes()).hexdigest() == digest
    os.write(1, marker.encode() + (b"+" if cached else b"-"))
    if not cached:
        size = int.from_bytes(read(4), "little")
        write(archive, read(size), marker)
    unpack(archive, marker)
    sys.path[:] = [str(folder)] + [path for path in sys.path if path]


def unpack(archive: Path, marker: str) -> None:
    """Python keeps no bytecode of what it imports from a zip. Files that are damaged or gone are mended."""
    with zipfile.ZipFile(archive) as members:
        for name in members.namelist():
            path, content = archive.parent / name, members.read(name)
            if not path.exists() or path.read_bytes() != content:
                write(path, content, marker)


def write(path: Path, content: bytes, marker: str) -> None:
    """Other workers may be starting too, and must never see half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix("." + marker)
    draft.write_bytes(content)
    draft.replace(path)


def read(size: int) -> bytes:
    content = b""
    while len(content) < size:
        content += os.read(0, size - len(content)) or sys.exit()
    return content


if __name__ == "__main__":
    if sys.hexversion < 0x030A0000:
        sys.exit(sys.executable + " is older than Python 3.10. Name a newer one with --python.")
    folder, digest, marker, module, hub = sys.argv[1:]
    home = Path(folder).expanduser().absolute()
    load(home, digest, marker)
    importlib.import_module(module).main(str(home), hub)
