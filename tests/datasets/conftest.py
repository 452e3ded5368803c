import random

import pytest

from scheduler_app.protocol.manifest import PIECE
from tests.scripts.conftest import script  # noqa: F401


def contents(folder):
    """Read without any of our code."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def corpus(tmp_path):
    """A folder with a file of several pieces, many small files, and awkward ones."""
    folder, chance = tmp_path / "corpus", random.Random(0)
    files = {f"images/{index % 7}/{index}.jpg": chance.randbytes(index) for index in range(600)}
    files |= {"tokens.bin": chance.randbytes(3 * PIECE + 5), ".zarray": b"{}", "lang=fr/é b.txt": b"oui"}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
