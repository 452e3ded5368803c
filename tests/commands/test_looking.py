"""The commands that only read or mark records."""

import csv
import io
import os
import pty
import subprocess
from contextlib import suppress

import pytest
from rich.cells import cell_len

from scheduler_app.management.terminal.screen import text_of
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.models import Coordinator, Experiment, Output
from scheduler_app.reports.tables import Listing, experiments_table
from tests.reports.stored import (
    HARMLESS,
    HOSTILE,
    START,
    add_event,
    add_round,
    add_round_events,
    store,
    store_run,
)
from tests.support import run_command


def test_status_hides_ended_experiments_until_asked(command):
    assert "train mnist" in command("status").out
    store(name="old")
    assert "--all" in command("status").out
    store(name="waiting", state="PENDING")
    assert "old" not in command("status").out
    heading, first, second = command("status", "--all", "--users").out.splitlines()
    assert heading.split()[:6] == ["ID", "USER", "PROJECT", "STATE", "AGE", "TYPE"]
    assert ("● PENDING" in first, "✓ FINISHED" in second) == (True, True)
    assert [
        experiment["name"] for experiment in command("status", "--all", "--json").document["experiments"]
    ] == [
        "waiting",
        "old",
    ]


def test_status_of_a_set_sorts_pages_and_exports(command):
    experiment = store(*({"params": {"lr": lr}} for lr in (0.1, 0.2, 0.3)))
    for run, value in zip(experiment.runs.all(), (0.5, None, 0.9), strict=True):
        run.summaries.create(name="eval/f1", last=value, lowest=value, highest=value)
    done = command("status", experiment, "--sort", "highest:f1", "--desc", "--per-page", 2)
    assert "TensorBoard: OFFLINE" in done.out
    assert [line.split()[0] for line in done.out.splitlines()[-2:]] == [f"{experiment}.3", f"{experiment}.1"]
    assert "Page 1 of 2" in done.err
    rows = csv.DictReader(io.StringIO(command("status", experiment, "--metric", "f1", "--csv").out))
    assert [row["LAST"] for row in rows] == ["0.5", "", "0.9"]


def test_a_run_whose_owner_is_gone_does_not_show_as_running(command):
    gone = Coordinator.for_this_process(takes_queue=False)
    Coordinator.objects.update(process_start="earlier")
    run = store_run(state="RUNNING", queued=False)
    gone.runs.add(run)
    assert "✗ FAILED (interrupted)" in command("status", run).out


def test_a_pipe_gets_every_row_whole(command):
    for _ in range(60):
        store(params={"text": "x" * 300})
    lines = command("status", "--all", "--long").out.splitlines()
    assert len(lines) == 61
    assert all(line.endswith("text=" + "x" * 300) for line in lines[1:])


@pytest.mark.parametrize("width", [70, 80, 100, 200])
def test_in_a_terminal_a_table_fits_and_breaks_no_figure(db, width):
    params = {f"name{index}": index for index in range(9)}
    store(name="模型" * 40, params=params, result={"accuracy": 0.91234})
    lines = list(text_of(table_lines(experiments_table(Listing(), long=True), width)))
    assert max(cell_len(line.rstrip()) for line in lines) <= width
    assert all(f"{name}={value}" in "".join(lines) for name, value in params.items())
    assert "accuracy=0.91234" in "".join(lines)


@pytest.mark.parametrize(
    "arguments",
    [
        "status -al",
        "status {}",
        "logs {}",
        "logs {} -f",
        "report {}",
        "report {} --format log",
        "report {} --format gantt",
        "delete {} -y",
    ],
)
def test_other_peoples_text_stays_text(command, arguments):
    run = store_run(name=HOSTILE, project=HOSTILE, params={HOSTILE: HOSTILE}, state="FAILED", message=HOSTILE)
    worker = run.workers.create(rank=0, message=HOSTILE, node_name=HOSTILE, state="FAILED")
    add_round_events(run, 0, at=0, seconds=1, error=HOSTILE)
    add_round(run)
    run.output.create(worker=worker, time=START, text=HOSTILE)
    done = command(*arguments.format(run.experiment).split())
    assert done.status == 0
    assert HARMLESS in done.out
    assert done.out.replace("\n", "").isprintable()


def test_logs_joins_each_workers_pieces_into_lines(command):
    run = store_run()
    first, second = (run.workers.create(rank=rank) for rank in (0, 1))
    add_event(run, "note", 0, {"text": "begin"})
    pieces = [
        (first, "hel"),
        (second, " 1%\r 99%\r"),
        (first, "lo \x1b[3"),
        (second, "\n"),
        (first, "1mred\nunended"),
    ]
    for seconds, (worker, text) in enumerate(pieces):
        run.output.create(worker=worker, time=START + seconds + 1, text=text)
    add_event(run, "note", 4.5, {"text": "between"})
    assert [line[11:] for line in command("logs", run).out.splitlines()] == [
        "note   begin",
        "worker 1 │  99%",
        "note   between",
        "worker 0 │ hello red",
        "worker 0 │ unended",
    ]
    assert (
        command("logs", f"{run}.1").out
        == command("logs", run, "--rank", 1).out
        == "[   4.00s] worker 1 │  99%\n"
    )
    assert "note" not in command("logs", run, "--no-events").out


def test_a_live_log_thins_healthy_fast_rounds_and_nothing_else(command):
    run = store_run(settings={"rounds": 90})
    for number in range(90):
        at = number / 30 + (2 if number > 70 else 0)
        add_round_events(run, number, at, 2 if number == 70 else 1 / 30, error="died" if number == 50 else "")
        if number == 20:
            add_event(run, "note", at, {"text": "careful", "warning": True})
            add_event(run, "evaluate", at, {"metrics": {"f1": 0.5}}, round=number)
    live = command("logs", run, "-f").out
    for words in (
        "round 0 start",
        "careful",
        "f1=0.5",
        "FAILED: died",
        "round 50 end (1/2",
        "round 70 end",
        "round 71 start",
        "round 89 end",
    ):
        assert words in live
    assert "round 20 start" not in live
    assert live.count("\n") < 80
    assert command("logs", run).out.count(" start (") == 90


def test_report_writes_what_it_would_print(command, tmp_path):
    run = store_run()
    add_round_events(run, 0, at=0, seconds=1)
    add_round(run)
    for format, words in [("log", "agg    2 workers"), ("gantt", "█"), ("summary", "total")]:
        command("report", run, "--format", format, "--output", "report.txt")
        assert words in (tmp_path / "report.txt").read_text()
        assert (tmp_path / "report.txt").read_text() == command("report", run, "--format", format).out
    command("report", run, "--output", "report.html")
    assert "Training Run Report" in (tmp_path / "report.html").read_text()


def test_a_piped_monitor_prints_once(command):
    assert command("monitor").out == "Nothing is running.\n"
    run = store_run(state="RUNNING")
    assert run.label in command("monitor").out
    assert command("monitor", run, "--gpu").out == f"Run {run} uses no GPU.\n"


def test_a_detached_run_waits_and_can_be_stopped_and_deleted(command, write_job):
    done = command(
        "train", write_job(), "--detach", "--json", "--local_steps", 3, "--mem", "512MB", "--compile"
    )
    assert (done.status, done.document["state"]) == (0, "PENDING")
    assert "Start one with `serve`" in done.err
    spec = Experiment.objects.get().spec
    assert (spec.local_steps, spec.mem, spec.compile) == (3, 0.5, True)
    label = done.document["id"]
    assert "Waiting for a scheduler" in command("logs", label).out
    assert "Stopped 1 run" in command("stop", label).out
    assert command("status", label, "--json").document["state"] == "KILLED"
    assert "already ended" in command("stop", label).out
    assert command("delete", label, "--yes").status == 0
    assert not Experiment.objects.exists()


@pytest.mark.parametrize(
    ("arguments", "before", "after"),
    [(["logs", "-f"], "0:00:09 left", "2/10 rounds"), (["monitor"], "-/- |3.0", "1.5/8.0 |3.0")],
)
def test_a_terminal_is_kept_up_to_date_until_the_run_ends(spawn, arguments, before, after):
    run = store_run(state="RUNNING", settings={"cpus": 3})
    add_round(run)
    run.workers.create(rank=0, state="RUNNING")
    ours, theirs = pty.openpty()
    process = spawn(*arguments, run, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:

        def await_words(words):
            seen = b""
            while words.encode() not in seen:
                seen += terminal.read(4096)

        await_words(before)
        add_round(run)
        run.workers.update(usage={"cpu": 1.5, "cpus": 8})
        await_words(after)
        run.let_go("KILLED")
        await_words("KILLED")
        with suppress(OSError):  # how Linux says that the other end has closed
            terminal.read()
    assert process.wait() == 0


@pytest.mark.parametrize("name", ["status", "logs", "stop"])
def test_looking_imports_nothing_heavy(transactional_db, name):
    done = run_command(name, store(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "django" in imported
    assert not imported & {"torch", "asyncssh", "daphne"}


def test_a_reader_that_leaves_early_causes_no_traceback(spawn):
    run = store_run()
    add_event(run, "note", 0)
    Output.objects.create(run=run, worker=run.workers.create(rank=0), time=START, text="a line\n" * 50_000)
    logs = spawn("logs", run)
    head = subprocess.run(["head", "-1"], stdin=logs.stdout, capture_output=True, text=True, check=True)
    logs.stdout.close()
    assert head.stdout.startswith("[   0.00s]")
    assert logs.stderr.read() == ""
    assert logs.wait() == 141
