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
        self.said = said
        self.outputs.send(SimpleNamespace(write=parts.append, send=said.append), m.SendFiles([], True))
        bodies = (part[frames.HEADER.size :][: frames.HEADER.unpack_from(part)[1]] for part in parts)
        return [frames.parse_message(body)["name"] for body in bodies], said[-1].removed


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(outputs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def script(tmp_path, clock):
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

    for name in ("merges.txt", "unet/weights", "vae/weights"):
        script.do(f"write('out/2/{name}').close(); os.system('rm -rf out/1')")
        assert script.ask() == ([], [])

    whole = ["out/2/merges.txt", "out/2/unet/weights", "out/2/vae/weights"]
    assert script.ask() == (whole, ["out/1/weights"])


def test_a_long_save_holds_back_the_folders_around_it(script, clock):
    script.do("write('1/config').close(); large = write('1/unet/weights')")
    for clock.now in (0, 3, 300):
        assert script.ask() == ([], [])
    script.do("large.close(); write('1/optimizer').close()")
    clock.now = 303

    assert [script.ask()[0], script.ask()[0]] == [[], ["1/config", "1/optimizer", "1/unet/weights"]]


def test_a_folder_that_never_stands_still_is_not_held_for_ever(script, clock):
    script.do("write('samples/1.png').close(); write('out/model').close(); kept_open = write('out/runs.db')")
    assert script.ask() == ([], [])
    script.do("write('samples/2.png').close()")
    clock.now = 30
    assert script.ask() == (["samples/1.png", "samples/2.png"], [])
    clock.now = 600

    assert script.ask() == (["out/model"], [])


def test_a_file_that_an_error_cut_short_does_not_replace_the_whole_one(script):
    script.do("[write(name).close() for name in ('cut.pt', 'whole.pt')]")
    script.ask()
    script.do("write('whole.pt').close(); open('cut.pt', 'wb'); sys.exit(1)")
    script.trainer.wait()

    assert script.ask() == (["whole.pt"], [])
    assert script.said[0].text.startswith("'cut.pt' may be cut short")


def test_what_a_script_wrote_before_its_error_comes_at_once(script):
    script.do("write('out/weights').close(); sys.exit(3)")

    assert (script.trainer.wait(), script.ask()) == (3, (["out/weights"], []))
