"""The `roundhouse` command."""

import gc
import os
import sys

from scheduler_app import __version__
from scheduler_app.errors import RoundhouseError, suggestion
from scheduler_app.management.overview import overview, typed

NEEDS_NO_DATABASE = {"help", "--help", "-h", "check", "init", "makemigrations", "migrate", "server"}


def main() -> None:
    if sys.argv[1:] in ([], ["help"], ["--help"], ["-h"]):
        print(overview())
        return
    if sys.argv[1:] in (["version"], ["--version"]):  # Django would give its own
        print(f"Roundhouse {__version__}")
        return
    try:
        _load_django()
        _check_command(sys.argv[2] if sys.argv[1] == "help" and sys.argv[2] != "--commands" else sys.argv[1])
        _run_command()
    except RoundhouseError as error:
        sys.exit(f"Error: {error}")


def host() -> None:
    """Runs a command that was typed on another machine. The server starts this."""
    _load_django()
    from dashboard import hosted_command

    sys.exit(hosted_command.main(*sys.argv[1:]))


def serve_one_client() -> None:
    """`roundhouse.Client()` starts this when no server is chosen."""
    _load_django()
    from dashboard.private_server import PrivateServer

    try:
        PrivateServer().serve()
    except RoundhouseError as error:
        sys.exit(str(error))


def _run_command() -> None:
    from django.conf import settings
    from django.core.management import execute_from_command_line

    from scheduler_app.disk import DiskFull, noticing_full_disk

    try:
        with noticing_full_disk():
            _prepare_database()
            execute_from_command_line()
    except DiskFull as error:
        if not (settings.ROUNDHOUSE_HOME / "rentals-key").exists():  # it has never rented
            raise
        advice = f"`{typed('nodes release --all')}` destroys rented machines even now."
        raise RoundhouseError(f"{error} {advice}") from None


def _prepare_database() -> None:
    if sys.argv[1] in NEEDS_NO_DATABASE or _goes_to_server(sys.argv[1]):
        return
    from django.db import Error

    from dashboard import database

    try:
        database.prepare()
    except (Error, OSError, database.Unreachable):
        if sys.argv[1:3] != ["nodes", "release"]:  # the way to stop paying does without the records
            raise


def _goes_to_server(name: str) -> bool:
    from django.core.management import get_commands, load_command_class

    from roundhouse.client import servers

    if servers.choice() == servers.LOCAL:
        return False
    if getattr(load_command_class(get_commands()[name], name), "needs", None):
        return True
    print(f"`{name}` uses this machine's data folder, and not the chosen server.", file=sys.stderr)
    return False


def _check_command(name: str) -> None:
    """Django would exit with 1, which here means that a run failed."""
    from django.core.management import get_commands

    if name not in {*get_commands(), *NEEDS_NO_DATABASE}:
        hint = suggestion(name, get_commands())
        print(f"Error: There is no command {name!r}.{hint} `{typed('--help')}` lists them.", file=sys.stderr)
        sys.exit(2)


def _load_django() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    try:
        import django
    except ImportError:
        sys.exit("Django is not installed here. Run scripts/setup, then: source .venv/bin/activate")

    # What is imported stays for good. Searching it for garbage would take a quarter of a short command.
    gc.disable()
    django.setup()
    gc.freeze()
    gc.enable()
