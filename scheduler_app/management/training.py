"""What `train` and `resume` share: own some runs, follow them to the end, and save their models."""

import signal
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from django import db
from django.db.models import QuerySet

from scheduler_app import actions
from scheduler_app.backends import local
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.management.base import INTERRUPTED, NOT_FINISHED, RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.checking import check_runs
from scheduler_app.management.dry_run import report_dry_run
from scheduler_app.management.overview import typed
from scheduler_app.management.targets import save_model
from scheduler_app.management.terminal.follower import Follower, all_ended
from scheduler_app.management.terminal.summary import ending_lines, next_lines
from scheduler_app.management.terminal.tail import Wanted
from scheduler_app.models import Coordinator, Experiment, JobRun, State
from scheduler_app.models.connections import skipped_if_cut_off, wait_for_database
from scheduler_app.reports.exports.json_document import experiment_document
from scheduler_app.reports.formats import gist, one_line
from scheduler_app.reports.run.settings import length_of, method_of
from scheduler_app.spec.contents import summary_of
from scheduler_app.units import counted, size

if TYPE_CHECKING:
    from roundhouse.client.connection import Connection


class TrainingCommand(RoundhouseCommand):
    asked: tuple[Path, dict[str, Any]]  # The job and the flags, for the commands that a dry run advises.
    needs = Needs.OWNER_WITH_BACKEND
    writes: tuple[str, ...] = ("output",)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--output", metavar="FILE", help="Save the model as safetensors; a set saves one per run"
        )
        parser.add_argument(
            "--json", action="store_true", help="Print one JSON document; the log goes to stderr"
        )
        parser.add_argument("--detach", action="store_true", help="Queue it for a scheduler, and return")
        parser.add_argument("--check", action="store_true", help="Exit 1 on a regression against its history")

    def take_options(self, options: dict[str, Any]) -> None:
        if options["detach"] and options["output"] is not None:
            raise BadInput("With --detach nobody is here to write --output. Use `export` when it has ended.")
        if options["detach"] and options["check"]:
            raise BadInput("With --detach nobody waits for the result that --check needs. Leave one out.")
        self.checking = options["check"]
        self.detached = options["detach"]
        self.output = None if options["output"] is None else self.caller.writable(options["output"])
        self.json = options["json"]
        self.log = self.aside if self.json else self.screen
        self.screen.outlive_reader()  # A pipe into `head` must not end the run.
        self.aside.outlive_reader()

    @contextmanager
    def prepare(self, connection: "Connection", options: dict[str, Any]) -> Iterator[list[str]]:
        self.take_options(options)
        yield []

    @contextmanager
    def coordinating(self, options: dict[str, Any]) -> Iterator[Coordinator | None]:
        """Gives the owner for the runs, or None if they are to be queued, as a remote caller's always are."""
        self.take_options(options)
        is_queued = self.detached or self.caller.is_remote
        coordinator = None if is_queued else Coordinator.for_this_process(takes_queue=False)
        try:
            yield coordinator
        finally:
            if coordinator:  # A coordinator that still has runs is released once this process is gone.
                Coordinator.objects.filter(pk=coordinator.pk, runs=None).delete()

    def follower(self, runs: QuerySet[JobRun]) -> Follower:
        return Follower(runs, self.log, Wanted())

    def train_to_end(self, follower: Follower, coordinator: Coordinator | None) -> None:
        runs = follower.runs
        experiment = Experiment.objects.get(pk=runs[0].experiment_id)
        self._introduce(experiment, runs)
        if self.detached:
            self._leave_queued(experiment, runs)
            return
        if coordinator and experiment.settings["backend"] == "local":
            local.warm_up()  # Start early, because the first round waits for the worker's import of torch.
        interrupted = self._run(follower, coordinator) if coordinator else self._watch(follower, experiment)
        wait_for_database()  # This thread's connection lay idle meanwhile.
        self.log.show(ending_lines(runs, self.log.width))
        finished = runs.filter(state=State.FINISHED)
        saved = (
            [self._save(run, self.output, many=follower.total > 1) for run in finished] if self.output else []
        )
        measured = {}
        if not experiment.dry_run_of:
            self.log.show(next_lines(runs, exported=any(saved)))
        elif finished:
            measured = {"dry_run": report_dry_run(finished[0], self.log, *self.asked)}
        self.warn_of_billing()
        checked = {"regressions": check_runs(runs, self.log)} if self.checking else {}
        if self.json:
            self.print_json(experiment_document(experiment) | checked | measured)
        if interrupted or finished.count() < runs.count() or not all(saved) or checked.get("regressions"):
            sys.exit(INTERRUPTED if interrupted else NOT_FINISHED)

    def _introduce(self, experiment: Experiment, runs: QuerySet[JobRun]) -> None:
        if (count := runs.count()) > 1:
            plan = f"{counted(count, 'run')}, {min(count, experiment.settings['concurrency'])} at a time"
        else:
            spec = runs[0].spec
            length = length_of(spec, experiment.job.outline.kind)
            plan = f"{length} on {counted(spec.nodes, f'{spec.backend} worker')}{method_of(spec)}"
        self.log.show([[(f"Experiment {experiment}", "bold"), (f" ({gist(experiment.name)}): {plan}", "")]])
        outline = runs[0].job.outline
        for heading, text in summary_of(outline.contents, outline.layout).items():
            self.log.say(f"{heading}: {one_line(text)}", "dim")
        if data := ", ".join(f"{entry['name']} ({size(entry['size'])})" for entry in experiment.data):
            self.log.say(f"Goes as data: {one_line(data)}", "dim")

    def _leave_queued(self, experiment: Experiment, runs: QuerySet[JobRun]) -> None:
        waiting = runs.filter(state=State.PENDING).exclude(message="").first()
        self.log.say(f"Queued. {waiting.message}" if waiting else "Queued.")
        self.log.show([[("Follow it: ", "dim"), (typed(f"logs {experiment} -f"), "")]])
        if self.json:
            self.print_json(experiment_document(experiment))

    def _run(self, follower: Follower, coordinator: Coordinator) -> bool:
        """Trains, and returns whether Ctrl-C ended the training."""
        with follower.alongside():
            try:
                # It is slow to import, so bad input is refused before this.
                from scheduler_app.runner.headless import run_to_end

                return run_to_end(coordinator) == signal.SIGINT
            except KeyboardInterrupt:
                actions.stop(follower.runs.filter(owner=coordinator))
                return True

    def _watch(self, follower: Follower, experiment: Experiment) -> bool:
        """Follows a scheduler's training, and returns whether Ctrl-C ended it."""
        again = typed(f"logs {experiment} -f")
        self.aside.say(f"Ctrl-C stops it. If this machine leaves it goes on, and `{again}` finds it.", "dim")
        with follower.alongside():
            try:
                _wait_for_end(follower.runs)
            except KeyboardInterrupt:
                db.connection.close()  # It may have been in the middle of a query.
                actions.stop(follower.runs)
                _wait_for_end(follower.runs)
                return True
        return False

    def _save(self, run: JobRun, output: Path, *, many: bool) -> bool:
        target = output.with_name(f"{output.stem}-{run}{output.suffix}") if many else output
        try:
            self.log.say(save_model(run, target, caller=self.caller))
        except RoundhouseError as error:
            self.aside.say(f"The model of run {run} was not saved. {error}", "red")
            return False
        return True


def _wait_for_end(runs: QuerySet[JobRun]) -> None:
    while True:
        with skipped_if_cut_off():
            if all_ended(runs):
                return
