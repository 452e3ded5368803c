import sys
from argparse import ArgumentParser
from collections import Counter
from dataclasses import asdict
from typing import Any

from scheduler_app.actions import panic, selftest
from scheduler_app.engine.events import Kind
from scheduler_app.management.base import INTERRUPTED, NOT_FINISHED
from scheduler_app.management.caller import Needs
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.overview import typed
from scheduler_app.management.terminal.follower import Follower
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.management.terminal.tail import Wanted
from scheduler_app.management.training import TrainingCommand
from scheduler_app.models import Event, Experiment, State
from scheduler_app.models.connections import wait_for_database
from scheduler_app.reports.formats import one_line
from scheduler_app.reports.text.selftest_checks import Check, checks_of, surroundings
from scheduler_app.spec.effects import RENTING
from scheduler_app.spec.selftest import cases_named
from scheduler_app.spec.settings import Settings

STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


class Command(TrainingCommand):
    help = "Train a tiny job by every path that a backend's machines can take, and compare with a reference."
    usage = "[CHECK ...] [--backend B] [--gpus N] [--merge-on node] [renting settings] [--json]"
    needs = Needs.STAFF

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "checks", metavar="CHECK", nargs="*", help="Only these, such as gpu, compile or cpu/int8"
        )
        parser.add_argument("--json", action="store_true", help="Print one JSON document")
        renting = [name for name in RENTING if name != "keep_machines"]  # It checks that its machine goes.
        add_setting_flags(parser, ["backend", "cpus", "gpus", "merge_on", *renting])
        parser.set_defaults(detach=False, check=False, output=None)

    def handle(self, checks: list[str], **options: Any) -> None:
        cases = cases_named(checks)
        chosen = given_settings(options)
        interrupted = False
        with self.coordinating(options) as coordinator:
            experiment, skipped = selftest.start(
                cases, chosen, user=self.caller.user, coordinator=coordinator
            )
            if experiment:
                progress = Progress(experiment, self.aside)
                interrupted = (
                    self._run(progress, coordinator) if coordinator else self._watch(progress, experiment)
                )
                wait_for_database()
                panic.release_unneeded()

        results = checks_of(cases, experiment, skipped)
        states = {check.state for check in results}
        is_complete = experiment and not experiment.runs.exclude(state=State.FINISHED).exists()
        ok = bool(is_complete) and "failed" not in states and "passed" in states
        if self.json:
            self.print_json({"ok": ok, "checks": [asdict(check) for check in results]})
        self.report(surroundings(Settings.parse(chosen, partial=True).backend, experiment), results)
        if experiment and "failed" in states:
            self.log.say(f"The runs' logs: {typed(f'logs {experiment}')}", "dim")
        self.warn_of_billing()
        if not ok:
            sys.exit(INTERRUPTED if interrupted else NOT_FINISHED)

    def report(self, heading: list[str], results: list[Check]) -> None:
        width = max(len(check.name) for check in results)
        counts = Counter[str](check.state for check in results)
        self.log.show([*([(line, "")] for line in heading), []])
        self.log.show(
            [(f"{check.state:<9}", STYLES[check.state]), (f"{check.name:<{width}}  {check.detail}", "")]
            for check in results
        )
        self.log.show([[], [(", ".join(f"{counts[state]} {state}" for state in STYLES) + ".", "bold")]])


class Progress(Follower):
    """Says which check is under way, and passes on the notes, which tell of prices and of trouble."""

    def __init__(self, experiment: Experiment, screen: Screen) -> None:
        super().__init__(experiment.runs.all(), screen, Wanted())
        self.experiment = experiment
        self.said = set[str]()

    def catch_up(self) -> None:
        for run in self.runs.filter(attempt__gt=0):
            notes = Event.objects.filter(run=run, kind=Kind.NOTE).values_list("data__text", flat=True)
            for line in [f"Checking {run.params['check']} ({run.number} of {self.total})", *notes]:
                if line not in self.said:
                    self.said.add(line)
                    self.screen.say(one_line(line), "dim")
        selftest.stop_if_hopeless(self.experiment)

    def _pause(self) -> float:
        return 0.5
