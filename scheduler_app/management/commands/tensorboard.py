import argparse
import os
import re
import secrets
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import CommandParser
from django.db.models import QuerySet

from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.models import Board, Experiment, JobRun
from scheduler_app.models.connections import skipped_if_cut_off
from scheduler_app.reports.exports.tensorboard_file import EventFile, check_tensorboard
from scheduler_app.reports.formats import pairs
from scheduler_app.units import counted

POLL_SECONDS = 1


class Command(RoundhouseCommand):
    help = "Serve TensorBoard for an experiment on loopback until Ctrl-C, or write its event files."
    needs = Needs.VIEWER
    writes = ("output",)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("id", metavar="ID", help="An experiment, such as 7")
        parser.add_argument(
            "--output", type=Path, metavar="DIR", help="Only write event files, a folder a run"
        )
        parser.add_argument("--until-stdin-closes", action="store_true", help=argparse.SUPPRESS)

    def handle(self, *, id: str, output: Path | None, until_stdin_closes: bool, **options: Any) -> None:
        check_tensorboard()
        if output:
            self._export(JobRun.named(id), output)
        elif self.caller.is_remote:
            raise BadInput(
                "A server's TensorBoard cannot be reached from here. Add --output DIR, and view that."
            )
        elif url := Board.url_of(experiment := Experiment.find(id)):
            self.stdout.write(url)
        else:
            done = _told_to_end(or_input_closed=until_stdin_closes)
            with tempfile.TemporaryDirectory(dir=settings.ROUNDHOUSE_HOME, prefix="tensorboard-") as folder:
                self._serve(experiment, LogFolder(Path(folder)), done)

    def _export(self, runs: QuerySet[JobRun], output: Path) -> None:
        with self.caller.writing(output) as folder:
            logs = LogFolder(folder)
            try:
                logs.update(runs)
            except OSError as error:
                raise BadInput(
                    f"Cannot write to {output}: {error.strerror}. Choose another --output."
                ) from None
        self.stdout.write(f"Wrote the event files of {counted(len(logs.files), 'run')} to {output}.")

    def _serve(self, experiment: Experiment, logs: "LogFolder", done: threading.Event) -> None:
        board = Board.for_this_process(experiment, _launch(logs.folder))
        row = Board.objects.filter(pk=board.pk)
        self.stdout.write(board.url)
        self.stdout.flush()
        try:
            while not done.is_set():
                with skipped_if_cut_off():
                    if not row.exists():
                        break
                    logs.update(experiment.runs.filter(rounds_done__gt=0), done)
                time.sleep(POLL_SECONDS)  # `done.wait` could deadlock with the signal handler.
        finally:
            row.delete()


class LogFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[int, EventFile] = {}

    def update(self, runs: QuerySet[JobRun], done: threading.Event | None = None) -> None:
        for pk, seq in runs.values_list("pk", "last_seq"):
            if done and done.is_set():
                return
            if (pk not in self.files or self.files[pk].seq != seq) and (run := runs.filter(pk=pk).first()):
                self._append(run)

    def _append(self, run: JobRun) -> None:
        events = self.files.setdefault(run.pk, EventFile(run))
        # TensorBoard names a curve after its folder.
        swept = pairs({name: run.params.get(name) for name in run.experiment.settings["sweep"]})
        folder = self.folder / re.sub(r"[^\w.,=+ -]", "_", f"{run} {swept}"[:100].strip(), flags=re.ASCII)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / events.name).open("wb" if events.seq is None else "ab") as file:
            events.append_news(run, file)


def _launch(folder: Path) -> str:
    from tensorboard import program

    board = program.TensorBoard()
    board.configure(
        logdir=str(folder),
        host="127.0.0.1",
        port=0,
        # TensorBoard has no sign-in, so only those who are shown this URL can find it.
        path_prefix=f"/{secrets.token_urlsafe(12)}",
        load_fast="false",  # Fast loading would start a second process, with an open port of its own.
        reload_interval=2,
    )
    return board.launch()


def _told_to_end(*, or_input_closed: bool) -> threading.Event:
    done = threading.Event()

    # Standard input closes even if the server that started this process is killed.
    def watch_input() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        done.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: done.set())
    if or_input_closed:
        threading.Thread(target=watch_input, daemon=True).start()
    return done
