from argparse import ArgumentParser
from typing import Any

from scheduler_app.actions import renting
from scheduler_app.backends.cloud.budget import STAY_ON
from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.reports.formats import one_line
from scheduler_app.reports.tables.renting import offers_csv, offers_table
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import MAX_RUNS

SET_THE_TRAFFIC = ["steps", "local_steps", "compress", "merge_on"]


class Command(RoundhouseCommand):
    help = (
        "Search vast.ai, and show what `train --backend vast` would rent with the same flags. Rents nothing."
    )
    usage = "[--nodes N] [--gpu-type NAME] [--max-price USD] [more filters] [--limit N] [--csv]"
    needs = Needs.RENTER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--limit", metavar="N", type=int, default=15, help="Offers to show (15)")
        parser.add_argument("--csv", action="store_true", help="Print the table as CSV")
        add_setting_flags(parser, [*renting.FILTERS, *SET_THE_TRAFFIC])

    def handle(self, limit: int, csv: bool, **options: Any) -> None:
        if limit < 1:
            raise BadInput(f"limit cannot be {limit}: it must be 1 or more.")
        [wanted] = renting.planned_runs(Outline(), given_settings(options))
        runs = [wanted] * min(wanted.concurrency, MAX_RUNS)
        offers, quote = renting.search(*runs)
        if kept := renting.kept_for(self.caller.user):
            _, quote = renting.search(*runs, kept=kept)
        if csv:
            self.screen.write(offers_csv(offers[:limit]))
            return
        self.screen.show([*table_lines(offers_table(offers[:limit]), self.screen.width), []])
        traffic = f"{wanted.traffic:g} GB each way"
        if wanted.may_merge_on_node:
            traffic = "a worker's traffic. The first machine merges, and also pays for the others'"
        self.screen.say(f"$/H includes {wanted.disk:g} GB of disk; ALL-IN adds {traffic}.", "dim")
        self.screen.say(
            "SPEED is vast.ai's DLPerf score (~ is a guess); SPEED/$ divides it by ALL-IN.", "dim"
        )
        who = "A run" if wanted.concurrency == 1 else f"{wanted.concurrency} runs at once"
        self.screen.say(one_line(f"{who} would rent {quote}"), "bold")
        self.screen.say(STAY_ON)
