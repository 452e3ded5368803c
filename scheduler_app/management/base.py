"""What all our commands share: short help, plain errors and exit statuses."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from django.core.management.base import BaseCommand, CommandError, CommandParser

from roundhouse.client import servers
from scheduler_app.disk import DiskFull, noticing_full_disk
from scheduler_app.errors import BadInput, RoundhouseError, suggestion
from scheduler_app.management.caller import Caller, Needs
from scheduler_app.management.overview import typed
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.reports.formats import plain
from scheduler_app.units import counted

if TYPE_CHECKING:
    from roundhouse.client.connection import Connection
    from scheduler_app.models.rentals import RentalQuerySet

NOT_FINISHED, BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


class Parser(CommandParser):
    hint = ""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, unknown = self.parse_known_args(args, namespace)
        if unknown:
            self._refuse(f"unrecognized arguments: {' '.join(unknown)}.{self._advice_on(unknown[0])}")
        return options

    def error(self, message: str) -> NoReturn:
        self._refuse(f"{message}.")

    def _refuse(self, complaint: str) -> NoReturn:
        raise CommandError(f"{complaint} See `{self.prog} --help`.", returncode=BAD_INPUT)

    def _advice_on(self, unknown: str) -> str:
        advice = ""
        if unknown.startswith("--"):
            flag = unknown.split()[0].partition("=")[0].removeprefix("--")
            shown = [action for action in self._actions if action.help != argparse.SUPPRESS]
            spellings = [spelling for action in shown for spelling in action.option_strings]
            flags = [spelling.lstrip("-") for spelling in spellings if len(spelling) > 2]
            advice = suggestion(flag, flags, prefix="--")
            if "param" in flags and not self.hint:
                advice += f" A parameter of the job is set with --param {flag}=VALUE."
        return f"{advice} {self.hint}" if self.hint else advice


class RoundhouseCommand(BaseCommand):
    """Turns our errors into a message and an exit status: 2 for bad input, 1 for the rest.

    `screen` is standard output and `aside` standard error. remote/__init__.py explains how a command
    works against a server elsewhere.
    """

    requires_system_checks: list[str] = []
    needs: Needs | None = None  # Without it, the command is for this machine whatever server is chosen.
    reads: tuple[str, ...] = ()  # the options that name the caller's files
    writes: tuple[str, ...] = ()
    caller = Caller()
    unknown_flag_hint = ""
    usage: str | None = None  # This replaces argparse's list of every flag.

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = Parser(
            prog=typed(subcommand),
            usage=self.usage and f"%(prog)s {self.usage}",
            description=self.help,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32),
            **kwargs,
        )
        parser.hint = self.unknown_flag_hint
        # Django's own options still work, but stay out of the help.
        for flag in ("--settings", "--pythonpath"):
            parser.add_argument(flag, help=argparse.SUPPRESS)
        for flag in ("--traceback", "--no-color", "--force-color"):
            parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
        parser.add_argument("--verbosity", type=int, default=1, help=argparse.SUPPRESS)
        self.add_arguments(parser)
        return parser

    def parse(self, argv: list[str]) -> dict[str, Any]:
        return vars(self.create_parser(argv[0], argv[1]).parse_args(argv[2:]))

    def needs_for(self, options: dict[str, Any]) -> Needs:
        return self.needs or Needs.STAFF

    @contextmanager
    def prepare(self, connection: "Connection", options: dict[str, Any]) -> Iterator[list[str]]:
        """Surrounds the server's part with what must be done here. Gives any arguments to add for it."""
        yield []

    @contextmanager
    def reading_input(self) -> Iterator[None]:
        """Surrounds the server's part from when that first asks for input."""
        yield

    def forward(self, argv: list[str], options: dict[str, Any]) -> NoReturn:
        """Runs the command on the chosen server, and exits as it did."""
        from roundhouse.client.connection import Connection
        from scheduler_app.management.remote.forwarding import Forwarder

        with closing(Connection(servers.find(servers.choice()))) as connection:
            self.aside.say(f"Server: {connection.server}, as {connection.user}", "dim")
            with self.prepare(connection, options) as added:
                reads, writes = (
                    [str(options[name]) for name in names if options.get(name) is not None]
                    for names in (self.reads, self.writes)
                )
                forwarder = Forwarder(self.screen, self.aside, reads, writes, self.reading_input)
                status = forwarder.run(connection, [sys.argv[0], argv[1], *added, *argv[2:]])
                raise KeyboardInterrupt if status == INTERRUPTED else SystemExit(status)

    def run_from_argv(self, argv: list[str]) -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
        try:
            options = self.parse(argv)
            self.execute(*options.pop("args", ()), argv=argv, **options)
            sys.stdout.flush()
        except CommandError as error:
            if "--traceback" in argv:
                raise
            Screen(sys.stderr).show([[("Error: ", "bold red"), (plain(str(error)), "")]])
            if "--json" in argv and error.returncode == BAD_INPUT:
                print(json.dumps({"error": str(error)}))
            sys.exit(error.returncode)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except BrokenPipeError:
            # Otherwise Python's last flush fails again, and says so.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(BROKEN_PIPE)

    def execute(self, *args: Any, argv: list[str] | None = None, **options: Any) -> Any:
        colour = not options.get("no_color")
        self.screen = Screen(options.get("stdout") or sys.stdout, colour=colour)
        self.aside = Screen(options.get("stderr") or sys.stderr, colour=colour)
        try:
            if argv and self.needs and servers.choice() != servers.LOCAL:
                self.forward(argv, options)
            self.caller.check(self.needs_for(options), options.get("id"))
            return super().execute(*args, **options)
        except DiskFull:
            raise  # `main` has more advice for this error.
        except RoundhouseError as error:
            status = BAD_INPUT if isinstance(error, BadInput) else NOT_FINISHED
            raise CommandError(str(error), returncode=status) from None

    def release_abandoned(self) -> None:
        """Releases abandoned runs if it can. A command that only reads must still work on a full disk."""
        from scheduler_app import actions

        try:
            with noticing_full_disk():
                actions.release_abandoned()
        except DiskFull as error:
            self.aside.say(f"{error} Until then, a run whose coordinator is gone shows as live.", "yellow")

    def confirm_waits_over(self) -> None:
        """A machine destroys itself at the end of its wait, and only a listing tells us so."""
        from scheduler_app.models import Rental

        if Rental.objects.overdue().exists():
            from scheduler_app.actions import panic

            with suppress(DiskFull), noticing_full_disk():
                panic.release_overdue()

    def release_unneeded(self) -> None:
        """Destroys the machines that no run needs, and warns of those that are not confirmed gone."""
        from scheduler_app.actions import panic

        if released := panic.release_unneeded():
            self.screen.say(f"Released {counted(released, 'rented machine')}.")
        self.warn_of_billing()

    def own_rentals(self) -> "RentalQuerySet":
        """Those of the caller's experiments. Staff own them all."""
        from scheduler_app.models import Rental

        owned = {} if self.caller.is_staff else {"experiment__owner": self.caller.user}
        return Rental.objects.filter(**owned)

    def warn_of_billing(self) -> None:
        from scheduler_app.models.connections import wait_for_database
        from scheduler_app.reports.money.costs import still_billing
        from scheduler_app.reports.money.waits import waits

        wait_for_database()  # A server's main thread has not used its connection since it started.
        if waiting := waits(self.own_rentals()):
            advice = f"Still billing; `{typed('nodes release --waiting')}` ends that:"
            self.aside.say("\n  ".join([advice, *map(str, waiting)]), "yellow")
        if warnings := still_billing():
            advice = f"May still be billing; `{typed('nodes release --all')}` destroys all of ours:"
            self.aside.say("\n  ".join([advice, *warnings]), "bold red")

    def agrees(self, question: str) -> bool:
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def print_json(self, document: Any) -> None:
        self.screen.write(
            json.dumps(document, allow_nan=False, indent=2 if self.screen.width else None) + "\n"
        )
