"""Commands that really train."""

import json
import re
import signal

import pytest
from safetensors.numpy import load_file

from scheduler_app.models import Coordinator, JobRun
from tests.reports.stored import HARMLESS, HOSTILE
from tests.support import ROOT, run_command, until

pytestmark = pytest.mark.django_db(transaction=True)

SHORT = ("--rounds", 3, "--local-steps", 2)
ENDLESS = ("--rounds", 10**6, "--local-steps", 20)


def test_train_then_extend_and_export(command, write_job, tmp_path):
    job = write_job(f"""
        from pathlib import Path
        measure = evaluate

        def evaluate(model, device, output_dir):
            print({HOSTILE!r})
            Path(output_dir, "notes.txt").write_text("hello")
            return measure(model, device)
    """)
    done = command(
        "train", job, *SHORT, "--param", "hidden=5", "--best", "accuracy:max", "--output", "model.safetensors"
    )
    run = JobRun.objects.get()
    assert (done.status, done.err) == (0, "")
    assert re.findall(r"round (\d) end \(2/2 survived", done.out) == ["0", "1", "2"]
    for words in (
        f"│ {HARMLESS}",
        "\ntotal ",
        "Final |W|",
        "samples/s",
        "✓ FINISHED run",
        "roundhouse resume",
    ):
        assert words in done.out
    assert "\x1b" not in done.out
    assert load_file(tmp_path / "model.safetensors")["0.weight"].shape == (5, 4)
    assert not Coordinator.objects.exists()

    done = command("resume", run, "--rounds", 5, "--json", "--output", "longer.safetensors")
    assert done.status == 0
    assert [merged["number"] for merged in done.document["runs"][0]["rounds"]] == [0, 1, 2, 3, 4]
    assert re.findall(r"round (\d) end", done.err) == ["3", "4"]
    assert done.document == command("status", run, "--json").document

    assert command("export", run, "again.safetensors", "--files", "out/files").status == 0
    longer, again = (load_file(tmp_path / f"{name}.safetensors")["0.weight"] for name in ("longer", "again"))
    assert (longer == again).all()
    assert (tmp_path / "out/files/notes.txt").read_text() == "hello"
    assert command("export", run, "best.safetensors", "--best").status == 0
    assert load_file(tmp_path / "best.safetensors")["0.weight"].shape == (5, 4)
    assert "not torch.load" in command("export", run, "model.pt").out


def test_a_job_error_shows_the_users_own_traceback(command, write_job, tmp_path):
    job = write_job("""
        def compute_loss(model, batch):
            raise ValueError("[red]my own mistake")
    """)
    done = command("train", job, *SHORT, "--output", "model.safetensors")
    assert done.status == 1
    ending = done.out.rpartition("✗ FAILED (job_error)")[2]
    assert re.search(r'tiny\.py", line \d+, in compute_loss', ending)
    assert "ValueError: [red]my own mistake" in ending
    assert "resume" not in ending and ending.endswith("train JOB SETTINGS\n")
    assert not (tmp_path / "model.safetensors").exists()


def test_a_yaml_sweep_saves_each_finished_run_and_reports_the_failed_one(command, write_job, tmp_path):
    write_job("""
        def evaluate(model, device, score=0.0):
            assert score >= 0
            return {"score": score, "nan": float("nan"), "inf": float("-inf")}
    """)
    (tmp_path / "sets").mkdir()
    (tmp_path / "sets/exp.yaml").write_text(
        "job: ../tiny.py\nnodes: 1\nrounds: 50\nconcurrency: 2\nbest: eval/score:max\n"
        "sweep:\n  score: [1, -1, 3e0]\n"
    )
    done = command("train", "sets/exp.yaml", *SHORT, "--json", "--output", "m.safetensors")
    label, runs = done.document["id"], done.document["runs"]
    assert (done.status, done.document["state"]) == (1, "FINISHED")
    assert [run["reason"] for run in runs] == [None, "job_error", None]
    assert (runs[2]["result"], len(runs[2]["rounds"])) == ({"score": 3, "nan": "NaN", "inf": "-Infinity"}, 3)
    assert sorted(path.name for path in tmp_path.glob("m-*")) == [
        f"m-{label}.{n}.safetensors" for n in (1, 3)
    ]
    assert f"Best by highest eval/score: run {label}.3" in done.err
    assert f"export {label}.3 model.safetensors --best" in done.err
    assert "AssertionError" in done.err
    by_score = command("status", label, "--sort", "last:score", "--desc").out.splitlines()[-3:]
    assert [line.split()[0][-1] for line in by_score] == ["3", "1", "2"]
    assert command("status", label, "--sort", "highest:nan").status == 0


def test_the_starter_job_learns_and_is_never_overwritten(command):
    assert "roundhouse train job.py" in command("init").out
    assert command("init").status == 2
    assert command("train", "job.py", "--json").document["runs"][0]["result"]["accuracy"] > 0.9


def test_the_sweep_in_the_docs_is_accepted(command, tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)[1]
    (tmp_path / "search.yaml").write_text(example)
    assert len(command("train", "search.yaml", "--detach", "--json").document["runs"]) == 12


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [("ctrl-c", 130, "KILLED"), ("stop", 1, "KILLED"), ("sigterm", 1, "FAILED")],
)
def test_a_run_that_is_ended_keeps_its_work_and_says_how_to_go_on(
    spawn, write_job, tmp_path, ending, status, state
):
    with (tmp_path / "log").open("w") as log, (tmp_path / "followed").open("w") as followed:
        train = spawn("train", write_job(), *ENDLESS, "--nodes", 1, "--json", stderr=log)
        run = until(JobRun.objects.filter(rounds_done__gte=1).first)
        logs = spawn("logs", run, "-f", stdout=followed)
    until(lambda: "round 0 end" in (tmp_path / "followed").read_text())
    if ending == "stop":
        assert run_command("stop", run).returncode == 0
        assert JobRun.objects.get().state == state
    else:
        train.send_signal(signal.SIGINT if ending == "ctrl-c" else signal.SIGTERM)
    assert json.loads(train.stdout.read())["state"] == state
    assert (train.wait(), logs.wait()) == (status, 0)
    assert JobRun.objects.get().checkpoints[0]["rounds"] >= 1
    for name in ("log", "followed"):
        text = (tmp_path / name).read_text()
        assert f"manage.py resume {run.experiment_id}" in text
        assert "Traceback" not in text


@pytest.mark.cold
def test_training_outlives_the_reader_of_its_log(spawn, write_job, tmp_path):
    train = spawn("train", write_job(), *SHORT, "--output", tmp_path / "model.safetensors")
    assert train.stdout.readline().startswith("Experiment")
    train.stdout.close()
    assert train.stderr.read() == ""
    assert train.wait() == 0
    assert load_file(tmp_path / "model.safetensors")


def test_a_run_that_is_counted_in_steps_is_shown_and_extended_in_steps(command, write_job):
    done = command("train", write_job(), *["--steps", "7", "--local-steps", "3"])
    run = JobRun.objects.get()

    assert "7 steps in rounds of 3 on 2 local workers" in done.out + done.err
    assert "7/7" in command("status", "--all").out
    assert "is counted in steps" in command("resume", run, "--rounds", 9).err
    assert f"resume {run.experiment_id} --steps 14" in done.out
    assert "has done 7 steps" in command("resume", run, "--steps", 7).err
    assert command("resume", run, "--steps", 12).status == 0
    assert [merged.steps for merged in run.rounds.all()] == [6, 6, 2, 6, 4]
