import sys
from argparse import ArgumentParser
from functools import partial
from typing import Any

from scheduler_app import actions
from scheduler_app.actions.renting import PriceNotShown
from scheduler_app.actions.steering import CHANGEABLE_WHILE_LIVE
from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.models import JobRun
from scheduler_app.reports.formats import one_line
from scheduler_app.units import counted


class Command(RoundhouseCommand):
    help = "Change a live run at its next round, with no restart. Length and budget are new totals."
    needs = Needs.OWNER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "id", metavar="ID", help="An experiment, such as 7, or one of its runs, such as 7.2"
        )
        parser.add_argument("--yes", action="store_true", help="Accept the price of more machines")
        add_setting_flags(parser, CHANGEABLE_WHILE_LIVE, defaults=None)

    def handle(self, id: str, yes: bool, **options: Any) -> None:
        runs = JobRun.named(id)
        changes = given_settings(options)
        check_growth = partial(self.caller.check, Needs.OWNER_WITH_BACKEND, id)
        try:
            changed = actions.steer(runs, changes, shown_hourly=0, check_growth=check_growth)
        except PriceNotShown as price:
            self.screen.say(one_line(f"The run would then rent {price.quote}"), "bold")
            if not (yes or self._agrees()):
                raise BadInput("Nothing was changed. To accept that price, add --yes.") from None
            changed = actions.steer(runs, changes, shown_hourly=price.quote.hourly, check_growth=check_growth)
        self.screen.say(f"Changed {counted(len(changed), 'run')}, from the next round on.")

    def _agrees(self) -> bool:
        if not sys.stdin.isatty():
            return False
        self.screen.write("Go on? [y/N] ")
        return sys.stdin.readline().strip().lower() in ("y", "yes")
