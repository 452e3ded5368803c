"""Scripts that never join, and the files that scripts write."""

import json

import pytest

from scheduler_app.engine.sessions import script_session
from scheduler_app.models import JobRun
from tests.commands.conftest import command  # noqa: F401
from tests.support import until
from tests.training import journal, printed

pytestmark = pytest.mark.cold


def test_it_runs_as_main_with_its_imports_files_and_arguments(transactional_db, command, tmp_path):  # noqa: F811
    (tmp_path / "src").mkdir()
    files = {
        "src/helper.py": "ANSWER = 42",
        "words.txt": "read",
        "other.txt": "left behind",
        "src/train-it.py": """
import json, multiprocessing, os, pickle, sys
import helper

class Own: pass

def child(own):
    return type(own).__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        made = pool.apply(child, [pickle.loads(pickle.dumps(Own()))])
    read, listed = open(sys.argv[1]).read(), sorted(os.listdir())
    seen = [sys.argv, helper.ANSWER, read, made, listed, "torch" in sys.modules]
    json.dump(seen, open("seen.json", "w"))
""",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    args = ["words.txt", "--json", "--lr={lr}", "$(touch x); *", "{{lr}} ${lr}", "--", ""]

    done = command("run", "src/train-it.py", "--sweep", "lr=1e-3,3.10", "--", *args)

    assert done.status == 0, done.out + done.err
    for run, value in zip(JobRun.objects.all(), (0.001, "3.10"), strict=True):
        argv = [
            "src/train-it.py",
            "words.txt",
            "--json",
            f"--lr={value}",
            "$(touch x); *",
            "{lr} ${lr}",
            "--",
            "",
        ]
        assert json.loads((run.files_folder / "seen.json").read_text()) == [
            argv, 42, "read", "Own", ["src", "words.txt"], False
        ]  # fmt: skip
        assert (run.params, [path.name for path in run.files_folder.iterdir()]) == (
            {"lr": value},
            ["seen.json"],
        )


def test_finished_files_come_back_while_it_runs_and_its_replacement_goes_on_from_them(
    script, tmp_path, monkeypatch
):
    monkeypatch.setattr(script_session, "FILES_SECONDS", 0.05)
    saving = """
        import shutil
        if Path("checkpoint-1").exists():
            same = Path("checkpoint-1/a.bin").read_bytes() == bytes(range(256)) * 9000
            note(found=sorted(map(str, Path().rglob("*.*"))), same=same)
            Path("checkpoint-3").mkdir(), Path("checkpoint-3/empty.bin").touch()
            shutil.rmtree("checkpoint-1")
            sys.exit()
        os.mkdir("checkpoint-1"), os.mkdir("checkpoint-2")
        Path("checkpoint-1/a.bin").write_bytes(bytes(range(256)) * 9000)
        half = open("checkpoint-2/b.bin", "wb")
        Path("checkpoint-2/a.bin").write_bytes(b"whole")
        print("saved", file=(log := open("train.log", "w")), flush=True)
        wait_for("go")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with script.started(saving) as run:
        until(lambda: (log := run.files_folder / "train.log").exists() and log.read_text() == "saved\n")
        until((run.files_folder / "checkpoint-1/a.bin").exists)
        until(lambda: JobRun.find(run.label).state == "RUNNING")
        (tmp_path / "go").touch()

    seen = json.loads((tmp_path / "journal").read_text())
    assert [name for name in seen["found"] if "pycache" not in name] == [
        "checkpoint-1/a.bin",
        "train.log",
        "train.py",
    ]
    assert (seen["same"], run.state, run.workers.count()) == (True, "FINISHED", 2)
    kept = sorted(str(path.relative_to(run.files_folder)) for path in run.files_folder.rglob("*"))
    assert kept == ["checkpoint-3", "checkpoint-3/empty.bin", "train.log"]


def test_an_exception_is_a_job_error_with_its_traceback_and_the_files_so_far(script):
    run = script(
        "import atexit; atexit.register(print, 'flushed')\nPath('so-far').touch()\ndef f(): 1 / 0\nf()"
    )

    assert (run.state, run.reason, run.workers.count()) == ("FAILED", "job_error", 1)
    assert run.message.startswith("train.py, line ") and "def f(): 1 / 0" in run.message
    assert "scheduler_app" not in run.message
    assert (run.files_folder / "so-far").exists() and "flushed" in printed(run)


def test_a_refusal_by_argparse_is_shown(script):
    run = script("import argparse; argparse.ArgumentParser().parse_args()", args=["--epohcs"])

    assert run.reason == "job_error" and "unrecognized arguments: --epohcs" in run.message


def test_ending_without_joining_is_an_error_on_several_nodes(script):
    assert "ended without joining the run" in script("", nodes=2).message


def test_one_that_stands_still_has_stalled_but_not_while_its_child_works(script, tmp_path):
    waiting = """
        import subprocess, threading
        work = "import time\\nend = time.time() + 5\\nwhile time.time() < end: pass"
        subprocess.run([sys.executable, "-c", work])
        note()
        threading.Event().wait()
    """
    run = script(waiting, stall_timeout=3, max_restarts=0)

    assert (run.state, len(journal(tmp_path))) == ("FAILED", 1) and "stall-timeout" in run.message
