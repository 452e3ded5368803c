from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.overview import typed
from scheduler_app.management.terminal.summary import best_lines, breakdown_lines, message_lines
from scheduler_app.management.terminal.tables import field_lines, table_lines
from scheduler_app.models import Experiment, JobRun
from scheduler_app.reports import tables
from scheduler_app.reports.exports.json_document import experiment_document, experiment_heading
from scheduler_app.reports.tables import Listing, Table
from scheduler_app.reports.tables.listing import EVERY_ROW


class Command(RoundhouseCommand):
    help = "List experiments, or show one: a set's runs, or a run's workers."
    usage = "[ID] [--all] [--long] [--users] [--json | --csv] [filters]"
    needs = Needs.VIEWER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "id", metavar="ID", nargs="?", help="An experiment, such as 7, or a run, such as 7.2"
        )
        parser.add_argument("-a", "--all", action="store_true", help="Also those that have ended")
        parser.add_argument(
            "-l", "--long", action="store_true", help="With parameters, results and each set's runs"
        )
        parser.add_argument("-u", "--users", action="store_true", help="With who submitted each")
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--json", action="store_true", help="Print one JSON document")
        form.add_argument("--csv", action="store_true", help="Print the table as CSV")
        rows = parser.add_argument_group("Filter, sort and page")
        rows.add_argument("--project", metavar="NAME")
        rows.add_argument("--state", help="Such as running or failed")
        rows.add_argument("--user", metavar="NAME")
        rows.add_argument("--search", dest="text", metavar="WORDS", help="Such as resnet, or lr=0.1")
        rows.add_argument("--metric", metavar="NAME", help="Show its last, lowest and highest value")
        rows.add_argument(
            "--better", choices=["higher", "lower"], help="Which last value stands for a set: its best"
        )
        rows.add_argument(
            "--sort", metavar="KEY", help="A column, or last:METRIC, lowest:METRIC or highest:METRIC"
        )
        rows.add_argument("--desc", action="store_true", help="Largest first")
        rows.add_argument("--page", metavar="N")
        rows.add_argument("--per-page", metavar="N", help="50 in a terminal; a pipe gets every row")

    def handle(self, id: str | None, **options: Any) -> None:
        self.release_abandoned()
        self.confirm_waits_over()
        self.warn_of_billing()
        self.csv = options["csv"]
        listing = self.listing(options, ended=options["all"] or id is not None)
        if id is None:
            self.show_all(listing, options)
        elif options["json"]:
            self.print_json(experiment_document(Experiment.find(id)))
        elif JobRun.named(id).count() > 1:
            self.show_set(Experiment.find(id), listing)
        else:
            self.show_run(JobRun.find(id))

    def listing(self, options: dict[str, Any], *, ended: bool) -> Listing:
        paged = options["page"] or (self.screen.width and not options["json"] and not self.csv)
        sort = options["sort"] or ("id" if options["desc"] else "")
        chosen = {
            "ended": ended,
            "sort": f"-{sort}" if options["desc"] else sort,
            "per_page": options["per_page"] or (None if paged else EVERY_ROW),
        }
        return Listing.parse(options | chosen)

    def show_all(self, listing: Listing, options: dict[str, Any]) -> None:
        if options["json"]:
            experiments, paging = tables.find_experiments(listing)
            self.print_json(
                {"experiments": list(map(experiment_heading, experiments)), "page": asdict(paging)}
            )
            return
        table = tables.experiments_table(
            listing, long=options["long"], users=options["users"], whole=self.csv
        )
        self.show_table(table)
        if not table.rows and not self.csv:
            if not Experiment.objects.exists():
                self.screen.say(f"Try: {typed('train mnist')}", "dim")
            elif not listing.ended and not listing.state:
                self.screen.say("--all also lists those that have ended.", "dim")

    def show_set(self, experiment: Experiment, listing: Listing) -> None:
        table = tables.set_table(experiment, listing)
        if not self.csv:
            self.screen.show([*field_lines(tables.set_heading(experiment)), []])
        self.show_table(table)
        if not (self.csv or listing.is_filtered or listing.sort or listing.metric):
            self.screen.show(best_lines(experiment))

    def show_run(self, run: JobRun) -> None:
        if not self.csv:
            self.screen.show([*field_lines(tables.run_heading(run)), []])
            for section in (message_lines(run), breakdown_lines(run, self.screen.width)):
                if lines := list(section):
                    self.screen.show([*lines, []])
        self.show_table(tables.workers_table(run))
        if not self.csv and (processes := tables.processes_table(run)).rows:
            self.screen.show([[]])
            self.show_table(processes)

    def show_table(self, table: Table) -> None:
        if self.csv:
            self.screen.write(tables.to_csv(table))
        else:
            self.screen.show(table_lines(table, self.screen.width))
        if (paging := table.paging) and paging.pages > 1:
            self.aside.say(
                f"Page {paging.number:,} of {paging.pages:,}; {paging.total:,} in all. See --page.",
                "dim",
            )
