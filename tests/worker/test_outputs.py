"""Which of a running script's files are taken for finished. The writer is a real process."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.worker import outputs
from scheduler_app.worker.spawn import Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files are open")

OBEYS = """
import os, sys
def write(name):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    (file := open(name, "ab", buffering=0)).write(b"x")
    return file
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class Script:
    def __init__(self, process, folder):
        self.process, self.trainer = process, Trainer(process.pid, None)
        setup = SimpleNamespace(most_file_bytes=1000, data=[])
        self.outputs = outputs.Outputs(folder, folder.with_name("copy"), setup, [self.trainer])

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def kill(self):
        os.kill(self.process.pid, signal.SIGKILL)
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)

    def ask(self):
        """The files that come back, and those that are said to be gone."""
        parts, said = [], []
        self.outputs.send(SimpleNamespace(write=parts.append, send=said.append), m.SendFiles([], True))
        bodies = (part[frames.HEADER.size :][: frames.HEADER.unpack_from(part)[1]] for part in parts)
        return [frames.parse_message(body)["name"] for body in bodies], said[-1].removed


@pytest.fixture
def script(tmp_path):
    (folder := tmp_path / "job").mkdir()
    (folder / "train.py").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OBEYS], cwd=folder, **pipes) as process:
        yield Script(process, folder)


@pytest.mark.parametrize("moment", ["in the middle of the request", "before it", "and waited for"])
def test_a_killed_script_s_half_written_file_does_not_replace_the_whole_one(script, monkeypatch, moment):
    script.do("write('model.pt').close()")
    assert script.ask() == (["model.pt"], [])
    script.do("half, log = write('model.pt'), write('train.log')")

    if moment == "in the middle of the request":
        look = outputs.files_being_written
        monkeypatch.setattr(outputs, "files_being_written", lambda: script.kill() or look())
    else:
        script.kill()
    if moment == "and waited for":
        script.trainer.wait()

    assert script.ask() == (["train.log"], [])


def test_a_checkpoint_comes_whole_and_the_old_one_stays_until_then(script):
    script.do("write('out/1/weights').close()")
    assert [script.ask(), script.ask()] == [([], []), (["out/1/weights"], [])]

    for name in ("config", "unet/weights", "vae/weights"):
        script.do(f"write('out/2/{name}').close(); os.path.exists('out/1') and os.system('rm -r out/1')")
        assert script.ask() == ([], [])

    assert script.ask() == (["out/2/config", "out/2/unet/weights", "out/2/vae/weights"], ["out/1/weights"])


def test_a_folder_that_never_stands_still_is_not_held_for_ever(script, monkeypatch):
    script.do("write('samples/1.png').close()")
    assert script.ask() == ([], [])
    monkeypatch.setattr(outputs, "SETTLING_SECONDS", 0)
    script.do("write('samples/2.png').close()")

    assert script.ask() == (["samples/1.png", "samples/2.png"], [])


def test_what_a_script_wrote_before_its_error_comes_at_once(script):
    script.do("write('out/weights').close(); sys.exit(3)")

    assert (script.trainer.wait(), script.ask()) == (3, (["out/weights"], []))
