"""The few lines that `python -c` runs on a node: they fetch the worker program unless it is cached.

Arguments: the node's folder, the program's hash, and a marker that sets our bytes off from a login's.
"""

import hashlib
import os
import sys
from pathlib import Path


def load(home: Path, digest: str, marker: str) -> None:
    program = home / "programs" / (digest + ".zip")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    program.parent.mkdir(exist_ok=True)
    cached = program.exists() and hashlib.sha256(program.read_bytes()).hexdigest() == digest
    os.write(1, marker.encode() + (b"+" if cached else b"-"))
    if not cached:
        size, content = int.from_bytes(read(4), "little"), program.with_suffix("." + marker)
        content.write_bytes(read(size))
        content.replace(program)
    sys.path[:] = [str(program)] + [path for path in sys.path if path]

    from scheduler_app.worker.supervisor import main

    main(str(home))


def read(size: int) -> bytes:
    content = b""
    while len(content) < size:
        content += os.read(0, size - len(content)) or sys.exit()
    return content


if __name__ == "__main__":
    if sys.hexversion < 0x030A0000:
        sys.exit(sys.executable + " is older than Python 3.10. Name a newer one with --python.")
    load(Path(sys.argv[1]).expanduser().absolute(), sys.argv[2], sys.argv[3])
