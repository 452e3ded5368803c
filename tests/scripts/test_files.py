"""What a script has saved is never lost, however its worker, its coordinator or its run ends."""

import io
import os
import signal
import stat
import zipfile

import pytest
from django.conf import settings
from safetensors.torch import load_file

from scheduler_app import actions
from scheduler_app.backends.cloud.budget import headroom
from scheduler_app.engine.files import delivery, file_store
from scheduler_app.engine.sessions import script_session, worker_files
from scheduler_app.models import Experiment, JobRun
from tests.commands.conftest import command  # noqa: F401
from tests.dashboard.people import person, with_session
from tests.sshd import add_node
from tests.support import is_alive, until
from tests.training import exported, journal, printed, resume, source, tools, warnings
from tests.vast import RENTING

JOINS = """
    import roundhouse, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = roundhouse.join(model, optimizer)

    def train(steps):
        for step in range(run.step, steps):
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
"""


@pytest.fixture
def only_at_the_end(monkeypatch):
    monkeypatch.setattr(script_session, "FILES_SECONDS", 3600)


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def left_on_this_machine(run):
    return list(settings.ROUNDHOUSE_HOME.glob(f"node/work/*-{run}-*"))


def test_a_stop_fetches_what_was_saved_and_sets_half_a_save_aside(script, tmp_path, only_at_the_end):
    saving = """
        import sqlite3
        if os.path.exists("out"):
            rows = sqlite3.connect("runs.db").execute("select * from loss").fetchall()
            note(found=sorted(map(str, Path("out").rglob("*.pt"))), rows=rows)
            sys.exit()
        database = sqlite3.connect("runs.db")
        database.executescript("create table loss(value); insert into loss values (7)")
        os.makedirs("out/step-1"), os.makedirs("out/step-2")
        Path("out/step-1/model.pt").write_text("whole")
        print("half", file=(half := open("out/step-2/model.pt", "w")), end="", flush=True)
        os.utime(half.name, (0, 0))  # it has stood still for long
        note()
        wait_for("never")
    """
    with script.started(saving) as run:
        until(lambda: journal(tmp_path))
        actions.stop(JobRun.named(run.label))

    assert (run.state, texts(run.files_folder / "out")) == ("KILLED", {"step-1/model.pt": "whole"})
    assert texts(run.folder / "versions") == {"unfinished/out/step-2/model.pt": "half"}
    assert not left_on_this_machine(run)
    assert resume(run).state == "FINISHED"
    assert journal(tmp_path)[-1] == {"found": ["out/step-1/model.pt"], "rows": [[7]]}


def test_a_killed_script_s_successor_has_its_whole_files_as_they_were_and_so_has_the_user(
    script,
    tmp_path,
    only_at_the_end,
    command,  # noqa: F811
):
    run = script("""
        def facts():
            paths = [path for path in Path().rglob("*") if path.suffix not in (".py", ".pyc")]
            files = {str(path): path.stat() for path in paths if path.is_file()}
            links = {str(path): os.readlink(path) for path in paths if path.is_symlink()}
            return {name: [status.st_mtime_ns, status.st_mode] for name, status in files.items()} | links

        if once():
            for epoch in (10, 9):
                os.mkdir(f"epoch-{epoch}"), Path(f"epoch-{epoch}/model.pt").write_text(str(epoch))
                os.utime(f"epoch-{epoch}/model.pt", ns=(0, 10**18 + epoch))
            os.symlink("epoch-10", "latest"), os.symlink(Path("epoch-9/model.pt").absolute(), "best.pt")
            Path("run.sh").touch(0o750), Path("train.log").write_text("1")
            Path("last.pt").write_text("first")
            note(**facts() | {"best.pt": "epoch-9/model.pt"})
            half = open("epoch-11.pt", "w")
            os.kill(os.getpid(), signal.SIGKILL)
        note(**facts())
        note(newest=max(["epoch-9", "epoch-10"], key=lambda name: os.stat(name).st_mtime_ns))
        Path("last.pt").write_text("second"), Path("train.log").write_text("12")
    """)

    before, after, newest = journal(tmp_path)
    assert (run.state, after, newest) == ("FINISHED", before, {"newest": "epoch-10"})
    assert "--versions DIR" in command("export", run.label, "--files", "out").out
    command("export", run.label, "--files", "out", "--versions", "versions")
    assert texts(tmp_path / "versions") == {"before-restart-1/last.pt": "first", "unfinished/epoch-11.pt": ""}

    browser = with_session(person("viewer", "viewer"))
    zipped = b"".join(browser.get(f"/runs/{run}/files.zip"))
    link = zipfile.ZipFile(io.BytesIO(zipped)).getinfo("latest")
    assert stat.S_ISLNK(link.external_attr >> 16)
    assert b"".join(browser.get(f"/runs/{run}/files/before-restart-1/last.pt?versions")) == b"first"
    assert "before-restart-1/last.pt" in browser.get(f"/runs/{run}/").text
    out = tmp_path / "out"
    assert [(out / name).read_text() for name in ("latest/model.pt", "best.pt", "last.pt")] == [
        "10",
        "9",
        "second",
    ]
    assert (out / "latest").is_symlink() and (out / "epoch-9/model.pt").stat().st_mtime_ns == 10**18 + 9
    assert (out / "run.sh").stat().st_mode == before["run.sh"][1]


def test_a_file_that_was_damaged_at_the_coordinator_is_not_put_back(script):
    run = script("note(); Path('model.pt').write_text('good'); sys.exit(1)", max_restarts=0)
    path = run.files_folder / "model.pt"
    modified = path.stat().st_mtime_ns
    path.write_text("evil")
    os.utime(path, ns=(modified, modified))

    assert "model.pt is damaged" in resume(run).message


def test_a_failure_on_several_nodes_brings_every_rank_s_files_and_the_lower_rank_wins(
    script, only_at_the_end
):
    failing = """
        train(4)
        Path("same.pt").write_text(str(run.rank)), Path(f"own-{run.rank}.pt").write_text("own")
        once(f"saved-{run.rank}"), wait_for("saved-0"), wait_for("saved-1")
        run.finish()
        1 / 0 if run.rank else wait_for("never")
    """
    run = script(JOINS, failing, nodes=2, min_nodes=2, local_steps=2)

    assert (run.state, run.reason) == ("FAILED", "job_error")
    assert texts(run.files_folder) == {"same.pt": "0", "own-0.pt": "own", "own-1.pt": "own"}
    assert not (run.folder / "versions").exists()


def test_past_the_limit_the_model_comes_back_and_the_run_fails_until_the_rest_is_seen_to(
    script, tmp_path, monkeypatch
):
    monkeypatch.setattr(file_store, "MAX_SCRIPT_BYTES", 10)
    run = script(
        "note(); Path('model.pt').write_text('model'); Path('images.raw').write_text('newer images')"
    )

    [folder] = left_on_this_machine(run)
    assert (run.state, texts(run.files_folder)) == ("FAILED", {"model.pt": "model"})
    assert "1 file of worker 0 did not come back" in run.message and str(folder / "job") in run.message
    [left] = folder.rglob("images.raw")
    assert f"{left.parent} on " in run.message
    left.unlink()
    assert (resume(run).state, len(journal(tmp_path)), left_on_this_machine(run)) == ("FINISHED", 1, [])


def test_a_job_s_files_wait_on_the_node_while_the_coordinator_has_no_room(train, tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "KEPT_FREE", 1 << 60)
    code = "def evaluate(output_dir): once() and (output_dir / 'notes').write_text('kept'); return {}"
    run = train(source(tools(tmp_path), code), nodes=1, rounds=1)
    assert run.state == "FAILED" and "the coordinator's disk has no room" in run.message

    monkeypatch.undo()
    assert (resume(run).state, texts(run.files_folder)) == ("FINISHED", {"notes": "kept"})


def test_an_output_dir_over_the_limit_fails_the_run_and_what_fits_comes_back(train):
    run = train(
        """
        def evaluate(output_dir):
            open(output_dir / "big", "w").truncate(2**30 + 1), (output_dir / "small").write_text("kept")
            return {}
    """,
        nodes=1,
        rounds=1,
    )

    assert (run.state, texts(run.files_folder)) == ("FAILED", {"small": "kept"})
    assert "limit of 1 GiB" in run.message and (left_on_this_machine(run)[0] / "output/big").exists()


def test_a_stop_does_not_wait_for_a_node_that_is_dead(script, tmp_path, monkeypatch, only_at_the_end):
    monkeypatch.setattr(worker_files, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr("scheduler_app.backends.local.EXIT_SECONDS", 0.1)
    saving = "note(supervisor=os.getppid(), found=os.path.exists('model.pt')); once() or sys.exit()"
    with script.started(saving, "Path('model.pt').write_text('saved'); note(); wait_for('never')") as run:
        until(lambda: len(journal(tmp_path)) == 2 and JobRun.find(run.label).state == "RUNNING")
        os.kill(journal(tmp_path)[0]["supervisor"], signal.SIGSTOP)
        actions.stop(JobRun.named(run.label))

    assert run.state == "KILLED" and "does not answer" in warnings(run)[-1]
    assert resume(run).state == "FINISHED"
    assert journal(tmp_path)[-1]["found"] and texts(run.files_folder) == {"model.pt": "saved"}


def test_a_budget_stop_fetches_the_files_before_the_machine_goes(
    script, start_vast, tmp_path, only_at_the_end
):
    vast = start_vast(price_factor=200)
    given = RENTING | {"nodes": 1, "budget": 1000, "cpus": None}
    with script.started("Path('model.pt').write_text('saved'); note(); wait_for('never')", **given) as run:
        until(lambda: journal(tmp_path))
        budget = 1000 - headroom(run.experiment_id) + 0.01
        Experiment.objects.update(settings=run.experiment.settings | {"budget": budget})

    assert (run.reason, texts(run.files_folder)) == ("budget", {"model.pt": "saved"})
    assert not vast.instances and vast.spent() <= budget


@pytest.fixture
def orphan(spawn, sshd, tmp_path):
    """Runs a script over SSH, and kills its coordinator once each worker has made a note."""

    def start(*parts, nodes=1, flags=()):
        add_node(sshd.line, slots=nodes)
        (path := tmp_path / "train.py").write_text(source(tools(tmp_path), *parts))
        coordinator = spawn("run", path, "--backend", "inventory", "--nodes", nodes, *flags)
        until(lambda: len(journal(tmp_path)) == nodes and JobRun.objects.filter(state="RUNNING").exists())
        coordinator.kill()
        coordinator.wait()
        return JobRun.objects.get()

    return start


SAVES_LATE = """
    note(pid=os.getpid(), supervisor=os.getppid())
    wait_for("go")
    print("said to nobody")
    Path("model.pt").write_text("done")
"""


@pytest.mark.parametrize("meanwhile", ["runs on", "ends", "ends, and its worker too"])
def test_a_new_coordinator_attaches_to_a_script_and_does_not_run_it_again(
    orphan, tmp_path, spawn, sshd, meanwhile
):
    run = orphan(SAVES_LATE)
    [started] = journal(tmp_path)
    if meanwhile != "runs on":
        (tmp_path / "go").touch()
        until(lambda: any("Exited" in path.read_text() for path in sshd.home.rglob("ledger.json")))
    if meanwhile == "ends, and its worker too":
        os.kill(started["supervisor"], signal.SIGTERM)  # it leaves just as after orphan-timeout
        until(lambda: not is_alive(started["supervisor"]))
    coordinator = spawn("resume", run.label)
    until(lambda: run.workers.filter(attempt=2, pid=started["pid"]).exists())
    (tmp_path / "go").touch()
    coordinator.communicate()

    run.refresh_from_db()
    assert (run.state, texts(run.files_folder), len(journal(tmp_path))) == (
        "FINISHED",
        {"model.pt": "done"},
        1,
    )
    assert "said to nobody" in printed(run) or meanwhile == "ends, and its worker too"
    assert not list(sshd.home.rglob("ledger.json"))


def test_a_new_coordinator_attaches_to_scripts_that_have_their_final_weights(orphan, tmp_path):
    ending = """
        from safetensors.torch import save_file
        train(6), run.finish(), note(), wait_for("go")
        run.log(eval=True, score=0.5)
        save_file(model.state_dict(), "final.safetensors"), Path(f"own-{run.rank}").touch()
    """
    run = orphan(JOINS, ending, nodes=2, flags=["--local-steps", 2, "--min-nodes", 2])
    (tmp_path / "go").touch()
    run = resume(run)

    assert (run.state, run.result, len(journal(tmp_path))) == ("FINISHED", {"score": 0.5}, 2)
    assert sorted(path.name for path in run.files_folder.iterdir()) == ["final.safetensors", "own-0", "own-1"]
    assert load_file(run.files_folder / "final.safetensors")["weight"].equal(exported(run)["weight"])


@pytest.mark.cold
def test_a_script_that_is_mended_in_its_training_is_replaced_only_once_its_files_are_in(orphan, tmp_path):
    training = """
        train(4)
        if once():
            note(), wait_for("go"), Path("model.pt").write_text("first"), note(), wait_for("never")
        note(found=Path("model.pt").read_text()), Path("model.pt").write_text("second")
    """
    run = orphan(JOINS, training, flags=["--local-steps", 2])
    (tmp_path / "go").touch()
    until(lambda: len(journal(tmp_path)) == 2)
    with (tmp_path / "train.py").open("a") as script:
        script.write("# mended")
    run = resume(run, job=actions.snapshot(tmp_path / "train.py", []))

    assert (run.state, journal(tmp_path)[-1]) == ("FINISHED", {"found": "first"})
    assert texts(run.files_folder) == {"model.pt": "second"}
    assert texts(run.folder / "versions") == {"before-restart-1/model.pt": "first"}


def test_a_run_is_no_success_if_its_only_model_holds_a_secret(script, monkeypatch):
    monkeypatch.setenv("PROJECT", "my-own-project")
    run = script('Path("model.pt").write_bytes(b"\\0" + os.environ["PROJECT"].encode())', env=["PROJECT"])

    assert run.state == "FAILED" and "--env NAME=VALUE" in run.message and "They stay in" in run.message
