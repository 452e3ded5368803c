"""Every public name of every release still exists. names.py writes the lists."""

import os
import subprocess
import sys
from pathlib import Path

from tests.services import NONE
from tests.stored.names import read
from tests.support import ROOT

RELEASES = ["1.names.txt"]


def test_no_released_name_is_gone():
    command = [sys.executable, "-m", "tests.stored.names"]
    today = read(subprocess.check_output(command, cwd=ROOT, env=os.environ | NONE, text=True))

    for release in RELEASES:
        released = read(Path(__file__).with_name(release).read_text())
        assert released.keys() - today.keys() == set()
        assert {
            subject: gone for subject, names in released.items() if (gone := names - today[subject])
        } == {}
