"""Which of a running script's files are taken for finished. The writer is a real process."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.worker.node import outputs
from scheduler_app.worker.node.file_ledger import Ledger

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files are open")

OBEYS = """
import os, sys, time
def write(name):
    time.sleep(0.01)  # a file's time is no finer than the kernel's tick
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    (file := open(name, "ab", buffering=0)).write(b"x")
    return file
def save(*names):
    for name in names:
        write(name).close()
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class Script:
    def __init__(self, process, folder):
        self.process = process
        setup = SimpleNamespace(most_file_bytes=1000, data=[], args=[])
        self.outputs = outputs.Outputs(folder, folder.with_name("copy"), setup, Ledger(0, ""))
        self.outputs.ledger.given = self.outputs.find()

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    def kill(self):
        """As the supervisor sees it, thanks to the witness."""
        self.outputs.note_end(was_killed=True)
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def fail(self):
        self.process.wait()
        self.outputs.ledger.has_failed = True
        self.outputs.note_end(was_killed=False)

    def ask(self, which="finished", refused=()):
        """The files that come back whole, and those that are said to be gone."""
        written = []
        self.outputs.send(written.append, m.SendFiles([], which))
        self.outputs.confirm(m.FilesKept(list(refused)))
        bodies = (part[frames.HEADER.size :][: frames.HEADER.unpack_from(part)[1]] for part in written)
        *parts, self.sent = map(frames.parse_message, bodies)
        self.unfinished = sorted(part["name"] for part in parts if part["is_unfinished"])
        return sorted(part["name"] for part in parts if not part["is_unfinished"]), self.sent["removed"]


@pytest.fixture
def clock(monkeypatch):
    clock, began = SimpleNamespace(now=0), time.time()
    monkeypatch.setattr(
        outputs, "time", SimpleNamespace(time=lambda: began + clock.now, monotonic=time.monotonic)
    )
    return clock


@pytest.fixture
def script(tmp_path, clock, monkeypatch):
    for name in (
        "pause_descendants",
        "continue_descendants",
    ):  # those of this process include others' servers
        monkeypatch.setattr(outputs.processes, name, lambda: None)
    (folder := tmp_path / "job").mkdir()
    (folder / "train.py").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OBEYS], cwd=folder, **pipes) as process:
        yield Script(process, folder)


@pytest.mark.parametrize("moment", ["in the middle of the request", "before it"])
def test_a_killed_script_s_half_written_file_does_not_replace_the_whole_one(script, monkeypatch, moment):
    script.do("write('model.pt').close()")
    assert script.ask() == (["model.pt"], [])
    script.do("half, log = write('model.pt'), write('train.log')")

    if moment == "in the middle of the request":
        look = outputs.processes.files_being_written

        def kill_first():
            monkeypatch.setattr(outputs.processes, "files_being_written", look)
            script.kill()
            return look()

        monkeypatch.setattr(outputs.processes, "files_being_written", kill_first)
    else:
        script.kill()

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
    script.fail()

    assert (script.ask("last"), script.unfinished) == ((["whole.pt"], []), ["cut.pt"])


def test_what_a_script_wrote_before_its_error_comes_at_once(script):
    script.do("write('out/weights').close(); sys.exit(3)")

    script.fail()

    assert script.ask("last") == (["out/weights"], [])


def test_a_folder_that_lacks_files_of_the_one_before_waits_through_a_pause(script, clock):
    script.do("save('out/step-9/model.pt', 'out/step-9/state.json')")
    script.ask(), script.ask()
    script.do(
        "os.system('rm -r out/step-9'); save('out/step-10/model.pt'); os.symlink('step-10', 'out/latest')"
    )
    for clock.now in (3, 6, 60):
        assert script.ask() == ([], [])
    script.do("save('out/step-10/state.json')")

    assert script.ask() == (
        ["out/latest", "out/step-10/model.pt", "out/step-10/state.json"],
        ["out/step-9/model.pt", "out/step-9/state.json"],
    )


def test_a_save_in_place_waits_for_the_weights_that_follow_but_not_for_the_best(script, clock):
    script.do("save('config.pkl', 'model.pt', 'optimizer.pt', 'best.pt')")
    script.ask()
    script.do("save('model.pt')")
    for clock.now in (3, 60):
        assert script.ask() == ([], [])
    script.do("save('optimizer.pt')")

    assert script.ask() == (["model.pt", "optimizer.pt"], [])


def test_weights_that_are_saved_only_once_hold_nothing_back_for_good(script):
    script.do("save('model.pt', 'teacher.pt')")
    script.ask()
    script.do("save('model.pt')")
    script.ask()
    script.do("save('model.pt')")

    assert script.ask() == (["model.pt"], [])


def test_a_kill_between_two_files_sets_that_save_aside_and_brings_the_one_before(script):
    script.do("database = write('runs.db'); save('1/a.pt', '1/b.pt', '2/a.pt', '2/b.pt', '3/a.pt')")
    script.kill()

    assert script.ask("last") == (["1/a.pt", "1/b.pt", "2/a.pt", "2/b.pt", "runs.db"], [])
    assert script.unfinished == ["3/a.pt"] and not script.outputs.must_stay()


def test_saves_that_follow_each_other_quickly_come_back_while_it_runs(script):
    script.do("save('out/checkpoint-1/model.pt', 'out/checkpoint-2/model.pt')")

    assert script.ask() == (["out/checkpoint-1/model.pt", "out/checkpoint-2/model.pt"], [])


def test_a_file_that_stays_open_keeps_no_old_checkpoint(script):
    script.do("kept_open = write('metrics.h5'); save('checkpoint-1.pt')")
    script.ask()
    script.do("save('checkpoint-2.pt'); os.remove('checkpoint-1.pt')")

    assert script.ask() == (["checkpoint-2.pt"], ["checkpoint-1.pt"])


def test_past_the_limit_weights_and_the_newest_come_and_the_rest_stays(script, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_OUTPUT_DIR_FILES", 3)
    script.do("save('first.pt', 'a.jpg', 'b.jpg', 'c.jpg')")
    assert script.ask()[0] == ["b.jpg", "c.jpg", "first.pt"]
    script.do("save('model.pt')")

    assert script.ask("all")[0] == ["model.pt"]
    assert (script.sent["spare"], script.sent["left"], script.outputs.must_stay()) == (["b.jpg"], 2, True)


def test_what_the_coordinator_refuses_stays_and_is_offered_again_at_the_end(script):
    script.do("save('model.pt')")
    script.ask(refused=["model.pt"])

    assert (script.ask(), script.outputs.must_stay()) == (([], []), True)
    assert (script.ask("all"), script.outputs.must_stay()) == ((["model.pt"], []), False)


def test_a_small_file_that_stays_open_does_not_hold_up_the_checkpoint_beside_it(script, clock):
    script.do("log = write('runs/exp1/metrics.json'); save('runs/exp1/last.pt')")
    assert script.ask() == ([], [])
    clock.now += outputs.LASTING_SECONDS + 1
    script.kill()

    assert (script.ask("last"), script.unfinished) == (
        (["runs/exp1/last.pt"], []),
        ["runs/exp1/metrics.json"],
    )


def test_an_error_long_after_a_smaller_save_leaves_that_whole(script, clock):
    script.do("save('checkpoint.pt', 'model.pt', 'epoch-1/model.pt', 'epoch-1/is_best')")
    script.ask("all")
    script.do("save('checkpoint.pt', 'epoch-2/model.pt'); sys.exit(1)")
    clock.now += 30
    script.fail()

    assert (script.ask("last"), script.unfinished) == ((["checkpoint.pt", "epoch-2/model.pt"], []), [])
