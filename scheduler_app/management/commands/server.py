import getpass
import io
import os
import socket
import sys
import webbrowser
from argparse import ArgumentParser, BooleanOptionalAction
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from roundhouse.client import Unauthorized, servers
from roundhouse.client.connection import Connection
from roundhouse.client.errors import Unreachable
from roundhouse.client.servers import LOCAL, Server
from scheduler_app import __version__
from scheduler_app.backends.cloud.provider import AccountError
from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.overview import typed
from scheduler_app.management.remote.forwarding import Forwarder
from scheduler_app.management.remote.installing import CPU_TORCH_INDEX, Installer
from scheduler_app.management.terminal.screen import Screen

HERE = "this machine's data folder"


class Command(RoundhouseCommand):
    help = "Put a server on another machine, choose the one that commands use, or list them."

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="verb", metavar="COMMAND", prog=parser.prog)

        def verb(name: str, help: str) -> ArgumentParser:
            return verbs.add_parser(name, help=help, description=help)

        install = verb("install", "Install or upgrade a server over SSH, without root, and use it")
        install.add_argument("line", help='In quotes: "ssh me@vm", or a name from ~/.ssh/config')
        install.add_argument("--name", default="", help="What to call it (its address)")
        install.add_argument("--python", metavar="PATH", default="", help="There; otherwise one is found")
        install.add_argument(
            "--vast-key", action=BooleanOptionalAction, help="Copy your vast.ai key there; otherwise it asks"
        )
        install.add_argument(
            "--torch-index", metavar="URL", default=CPU_TORCH_INDEX, help="For torch without CUDA (PyTorch's)"
        )

        use = verb("use", "Choose the server that commands go to")
        use.add_argument("which", metavar="URL|NAME|local", help="A URL needs ROUNDHOUSE_TOKEN, or asks")
        use.add_argument("--name", default="", help="What to call a URL (its host)")

        verb("open", "Open the chosen server's dashboard").add_argument(
            "--no-browser", action="store_true", help="Only print the link"
        )

    def handle(self, verb: str | None, **options: Any) -> None:
        getattr(self, f"do_{verb or 'list'}")(**options)

    def do_list(self, **_: Any) -> None:
        places = {LOCAL: HERE} | {name: server.ssh or server.url for name, server in servers.saved().items()}
        if (chosen := servers.choice()) not in places:
            chosen = servers.find(chosen).name
            places.setdefault(chosen, "from ROUNDHOUSE_SERVER")
        room = max(map(len, places))
        for name, place in places.items():
            self.screen.say(f"{'*' if name == chosen else ' '} {name:<{room}}  {place}")

    def do_install(
        self, line: str, name: str, python: str, vast_key: bool | None, torch_index: str, **_: Any
    ) -> None:
        login = SshLine.parse(line)
        known = (server for server in servers.saved().values() if server.ssh)
        before = next((server for server in known if SshLine.parse(server.ssh).same_login(login)), None)
        name = name or (before.name if before else login.name)
        self.check_free(name, before)
        installer = Installer(str(login), self.screen.say)
        python, has_pip = installer.find_python(python)
        variables = self.credentials_to_copy(name, vast_key, is_upgrade=bool(before))
        self.screen.say(f"Sending Roundhouse {__version__} to {name}, for {python}.")
        installed = installer.install(python, has_pip, variables, torch_index)

        server = Server(
            name, f"http://127.0.0.1:{installed.port}", before.token if before else "", str(login)
        )
        try:
            connection = Connection(server)
        except Unauthorized:
            server = replace(server, token=installer.new_token(installed, socket.gethostname()[:100]))
            connection = Connection(server)
        connection.close()
        if installed.after_reboot:
            self.screen.say(f"The server is running, and {installed.after_reboot} starts it after a reboot.")
        else:
            self.screen.say(
                "The server is running, but will not come back after a reboot: that account can use neither "
                f"systemd nor cron. After one, run this again, or there: {installed.script} start",
                "yellow",
            )
        self.choose(server, connection)
        self.screen.show([[("Its dashboard: ", "dim"), (typed("server open"), "")]])

    def do_use(self, which: str, name: str, **_: Any) -> None:
        if which == LOCAL:
            return self.choose(None, None)
        server = servers.find(which)
        is_new = server.name not in servers.saved()
        if name or is_new:
            before = server
            server = replace(server, name=name or urlsplit(server.url).netloc)
            self.check_free(server.name, before)
        if not server.token and sys.stdin.isatty():
            token = getpass.getpass(f"A token from {server.url}/accounts/tokens/: ")
            server = replace(server, token=servers.find(which, token).token)
        with closing(Connection(server)) as connection:
            url = urlsplit(server.url)
            if url.scheme == "http" and connection.may_use_proxy:
                self.aside.say(
                    "Without https, your token and secrets cross the network unencrypted.", "yellow"
                )
            return self.choose(server, connection)

    def do_open(self, no_browser: bool, **_: Any) -> None:
        if (chosen := servers.choice()) == LOCAL:
            raise BadInput(f"No server is chosen. `{typed('serve')}` opens this machine's own dashboard.")
        with closing(Connection(servers.find(chosen))) as connection:
            link = connection.url + (self.sign_in_path(connection) if connection.server.ssh else "/")
            self.screen.say(f"The dashboard of {connection.server}:\n\n  {link}\n")
            if not no_browser:
                webbrowser.open(link)
            if connection.tunnel:
                self.screen.say("It can be reached until Ctrl-C. Runs go on after that.")
                with suppress(KeyboardInterrupt):
                    connection.tunnel.process.wait()
                    raise Unreachable(f"Lost the link to the server {connection.server}. Its runs go on.")

    def sign_in_path(self, connection: Connection) -> str:
        """Only staff get a link. The others sign in with their password."""
        if connection.role != "staff":
            return "/"
        printed = io.StringIO()
        Forwarder(Screen(printed), self.aside, [], []).run(connection, ["roundhouse", "token", "--link"])
        return urlsplit(printed.getvalue().strip()).path

    def credentials_to_copy(self, name: str, wanted: bool | None, *, is_upgrade: bool) -> dict[str, str]:
        provider = get_provider()
        try:
            credentials = provider.credentials()
        except AccountError as error:
            if wanted:
                raise BadInput(str(error)) from None
            return {}
        if wanted is None and not is_upgrade:
            if not sys.stdin.isatty():
                self.screen.say(f"Your {provider.name} key stays here. To rent from there, add --vast-key.")
            else:
                wanted = self.agrees(
                    f"Copy your {provider.name} key to {name}, so that it can rent? "
                    "Whoever can log in there as you could spend your credit."
                )
        return credentials if wanted else {}

    def check_free(self, name: str, own: Server | None) -> None:
        servers.check_name(name)
        if name in servers.saved() and not (own and own.name == name):
            raise BadInput(f"Another server is called {name}. Give this one another --name.")

    def choose(self, server: Server | None, connection: Connection | None) -> None:
        servers.choose(server)
        where = f"{server}, as {connection.user} ({connection.role})" if connection else HERE
        self.screen.say(f"Commands now use {where}.")
        if os.environ.get("ROUNDHOUSE_SERVER", "").strip():
            self.aside.say("In this shell ROUNDHOUSE_SERVER wins over that, until you unset it.", "yellow")
