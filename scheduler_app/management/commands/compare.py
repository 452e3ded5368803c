from argparse import ArgumentParser
from typing import Any

from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.reports.compare.choosing import LEFT_OUT, choose_runs
from scheduler_app.reports.compare.comparison import Comparison
from scheduler_app.reports.compare.reaching import Question
from scheduler_app.reports.tables import to_csv


class Command(RoundhouseCommand):
    help = "Compare runs: the steps, minutes and dollars that each took to reach a level of a metric."
    needs = Needs.VIEWER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("ids", metavar="ID", nargs="+", help="Runs, such as 7.2, or whole experiments")
        parser.add_argument(
            "--metric", metavar="NAME", default="", help="By default, the one that ranks them"
        )
        parser.add_argument(
            "--level", metavar="VALUE", default="", help="By default, the best that all reached"
        )
        parser.add_argument(
            "--against", metavar="ID", default="", help="By default, the first run with the fewest workers"
        )
        parser.add_argument(
            "--better",
            choices=["higher", "lower"],
            default="",
            help="By default, as the metric's name suggests",
        )
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--json", action="store_true", help="Print one JSON document")
        form.add_argument("--csv", action="store_true", help="Print what each took as CSV")

    def handle(self, ids: list[str], **options: Any) -> None:
        self.release_abandoned()
        chosen = choose_runs(ids)
        chosen.check()
        if chosen.left_out:
            self.aside.say(LEFT_OUT, "yellow")
        question = Question(options["metric"], options["level"], options["against"], options["better"])
        comparison = Comparison(chosen.runs, question)
        if options["json"]:
            self.print_json(comparison.document())
        elif options["csv"]:
            self.screen.write(to_csv(comparison.race_table()))
        else:
            self.show(comparison)

    def show(self, comparison: Comparison) -> None:
        screen = self.screen
        if comparison.differing:
            screen.show([*table_lines(comparison.differences_table(), screen.width), []])
        screen.show([*table_lines(comparison.results_table(), screen.width), []])
        screen.say(comparison.goal, "bold")
        if comparison.race.level is None:
            return
        screen.show([*table_lines(comparison.race_table(), screen.width), []])
        for sentence in comparison.verdicts:
            screen.say(sentence)
        for sentence in comparison.caveats:
            screen.say(sentence, "dim")
