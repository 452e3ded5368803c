import asyncio
import sys
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from typing import Any

from scheduler_app.actions import inventory, renting
from scheduler_app.backends.ssh.line import SshLine, absolute
from scheduler_app.backends.ssh.listing import MAX_BYTES, Entry, read_listing
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.management.base import NOT_FINISHED, RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.models import Node, Rental
from scheduler_app.reports import tables
from scheduler_app.reports.formats import one_line
from scheduler_app.reports.tables.renting import rentals_table
from scheduler_app.reports.text.node_facts import describe
from scheduler_app.units import counted


class Command(RoundhouseCommand):
    help = "The inventory: your own machines, and the rented ones."
    needs = Needs.STAFF
    reads = ("file",)

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="verb", metavar="COMMAND", prog=parser.prog)

        def verb(name: str, help: str) -> ArgumentParser:
            return verbs.add_parser(name, help=help, description=help)

        add = verb("add", "Add a machine, or update one, and check it")
        add.add_argument("line", help='In quotes: "ssh -p 2222 root@host", or a name from ~/.ssh/config')
        add.add_argument("--key", metavar="FILE", help="Private key; otherwise as ssh would choose")
        add.add_argument("--python", metavar="PATH", default="", help="On the node; otherwise one is found")
        add.add_argument("--slots", metavar="N", type=int, help="Workers at once (one per GPU, or 1)")
        add.add_argument("--name", default="", help="What to call it (its address)")
        add.add_argument("--folder", metavar="PATH", default="", help="For its caches (~/.cache/roundhouse)")

        verb("list", "Show the machines").add_argument("--csv", action="store_true", help="Print CSV")

        check = verb("check", "Connect, and show what each has or why it cannot be used")
        check.add_argument("names", metavar="NAME", nargs="*", help="All enabled machines by default")
        check.add_argument("--forget-host-key", action="store_true", help="Trust the keys now shown")

        listing = verb("import", "Add and check the machines in a file")
        listing.add_argument("file", help="ssh lines, or a CSV file with a host column; - for stdin")
        listing.add_argument("--no-check", action="store_true", help="Leave the checks until first use")

        verb("remove", "Take machines out of the inventory").add_argument("names", metavar="NAME", nargs="+")

        release = verb("release", "Destroy rented machines")
        release.add_argument(
            "names", metavar="NAME", nargs="*", help="Or an instance's id; a run replaces it"
        )
        release.add_argument(
            "--all",
            action="store_true",
            help="Stop the renting runs, and destroy all with this installation's label",
        )
        release.add_argument(
            "--waiting",
            action="store_true",
            help="Only those that wait for a next run: yours, or all for staff",
        )
        release.add_argument(
            "--forget", action="store_true", help="Only mark it as gone, for an account that is out of reach"
        )

    def needs_for(self, options: dict[str, Any]) -> Needs:
        if options["verb"] == "release" and options["waiting"]:
            return Needs.VIEWER  # It touches only the caller's own.
        return Needs.VIEWER if options["verb"] in (None, "list") else Needs.STAFF

    def handle(self, verb: str | None, **options: Any) -> None:
        if verb != "release":  # Releasing machines must work even without the database.
            self.release_abandoned()
        getattr(self, f"do_{verb or 'list'}")(**options)

    def do_add(
        self, line: str, key: str | None, python: str, slots: int | None, name: str, folder: str, **_: Any
    ) -> None:
        login = SshLine.parse(line)
        if key:
            if not Path(key).expanduser().is_file():
                where = " on the server" * self.caller.is_remote
                raise BadInput(f"There is no key file {key}{where}. Give the path of a private key.")
            login = replace(login, keys=(absolute(key), *login.keys))
        [node] = inventory.add([Entry(login, name.strip(), python, folder, slots)])
        if self.check_nodes([node]):
            self.screen.say(f"Added, with {counted(node.slots, 'slot')}. Train with --backend inventory.")
        else:
            self.screen.say(f"It stays listed. Fix that and add it again, or run `nodes remove {node}`.")
            sys.exit(NOT_FINISHED)

    def do_list(self, csv: bool = False, **_: Any) -> None:
        self.confirm_waits_over()
        table = tables.nodes_table(staff=self.caller.is_staff)
        if csv:
            self.screen.write(tables.to_csv(table))
        else:
            self.screen.show(table_lines(table, self.screen.width))
            if rentals := Rental.objects.open():
                self.screen.show([[], *table_lines(rentals_table(rentals), self.screen.width)])
        self.warn_of_billing()

    def do_check(self, names: list[str], forget_host_key: bool, **_: Any) -> None:
        if forget_host_key and not names:
            raise BadInput("Name the node whose host key is to be forgotten.")
        nodes = list(map(inventory.find, names)) or list(Node.objects.filter(enabled=True).exclude(ssh=""))
        if not nodes:
            raise BadInput('There is no machine to check. Add one with: nodes add "ssh user@host"')
        if forget_host_key:
            inventory.forget_host_keys(nodes)
        if not self.check_nodes(nodes):
            sys.exit(NOT_FINISHED)

    def do_import(self, file: str, no_check: bool, **_: Any) -> None:
        try:
            listing = read_listing(self.read(file), "stdin" if file == "-" else file)
            nodes = inventory.add(listing.entries)
        except OSError as error:
            raise BadInput(f"Cannot read {file}: {error.strerror}.") from None
        except BadInput as error:
            raise BadInput(f"Nothing was imported. {error}") from None
        self.screen.say(f"Imported {counted(len(nodes), 'node')}.")
        if listing.unread:
            self.screen.say(f"Columns that were not read: {one_line(', '.join(listing.unread))}.")
        if no_check:
            self.screen.say(
                "\n".join(f"{node}: {node.ssh} ({counted(node.slots, 'slot')})" for node in nodes)
            )
        elif not self.check_nodes(nodes):
            sys.exit(NOT_FINISHED)

    def read(self, file: str) -> bytes:
        if file == "-":
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with self.caller.reading(Path(file), MAX_BYTES) as path, path.open("rb") as source:
            return source.read(MAX_BYTES + 1)

    def do_remove(self, names: list[str], **_: Any) -> None:
        for node in list(map(inventory.find, names)):
            inventory.remove(node)
            self.screen.say(f"Removed {node}.")

    def do_release(self, names: list[str], all: bool, waiting: bool, forget: bool, **_: Any) -> None:
        if all + waiting + bool(names) != 1 or (forget and not names):
            raise BadInput(
                "Name the machines to release, or give only --all or --waiting. `nodes list` shows them."
            )
        if waiting:
            self.end_waits()
            return
        if forget:
            renting.forget(list(map(renting.find_rental, names)))
            self.screen.say(
                "Marked as gone. One that was rented from here is still destroyed if it is ever listed "
                "again. Check in vast.ai's console that nothing is left."
            )
            return
        self.release(names)

    def release(self, names: list[str]) -> None:
        from scheduler_app.actions import panic

        self.screen.outlive_reader()  # A pipe into `head` must not end the release.
        release = panic.Release(names, tell=lambda sentence: self.screen.say(one_line(sentence)))
        release.record()
        release.finish()
        if release.recorded:
            self.warn_of_billing()
        if release.problem:
            raise RoundhouseError(release.problem)

    def end_waits(self) -> None:
        if ended := renting.end_waits(self.own_rentals()):
            self.release([str(rental) for rental in ended])
        else:
            self.screen.say("No machine of yours is waiting.")

    def check_nodes(self, nodes: list[Node]) -> bool:
        """Checks the nodes, and returns whether all of them can be used."""
        asyncio.run(inventory.check_all(nodes))
        for node in nodes:
            mark = ("✗ ", "red") if node.problem else ("✓ ", "green")
            text = one_line(node.problem) or describe(node.known)
            self.screen.show([[mark, (node.name, "bold"), (f": {text}", "")]])
        return not any(node.problem for node in nodes)
