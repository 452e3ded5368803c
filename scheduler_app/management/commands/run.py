import argparse
from pathlib import Path
from typing import Any

from scheduler_app.management.commands import train
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.script_words import split_at_dashes
from scheduler_app.spec.commands import EXAMPLE
from scheduler_app.spec.scripts import INAPPLICABLE, settings_for
from scheduler_app.spec.yaml_file import is_yaml


class Command(train.Command):
    help = "Run your own script or command, on 1 worker by default. A script's own arguments go after --."
    usage = (
        "SCRIPT [settings] [--output FILE] [--json] [--detach] [--dry-run] [--check] [-- ARGS]\n"
        "       %(prog)s [settings] -- COMMAND ..."
    )
    script_args: list[str] = []
    is_command = False
    unknown_flag_hint = "The script's own flags go after --. So does a whole command, without SCRIPT."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "source",
            metavar="SCRIPT",
            nargs="?",
            type=Path,
            help="A .py or .sh file, folder or zip, an example's name, or a YAML file",
        )
        self.add_training_arguments(parser)
        parser.add_argument(
            "--dry-run", action="store_true", help="Try a few steps on one worker, and project time and cost"
        )
        names = [name for name in settings_for(script=True) if name != "args"]
        add_setting_flags(parser, names, defaults={"nodes": 1})
        for name in INAPPLICABLE:  # so that they are refused with their reason
            parser.add_argument(f"--{name.replace('_', '-')}", nargs="?", const=True, help=argparse.SUPPRESS)

    def parse(self, argv: list[str]) -> dict[str, Any]:
        ours, self.script_args = split_at_dashes(argv)
        options = super().parse(ours)
        self.is_command = options["source"] is None
        if self.is_command and not self.script_args:
            self.create_parser(argv[0], argv[1]).error(f"give a SCRIPT, or after -- a command, {EXAMPLE}")
        return options | {"source": options["source"] or Path()}

    def flags(self, options: dict[str, Any]) -> dict[str, Any]:
        if self.is_command:
            return given_settings(options) | {"command": self.script_args}
        args = {} if is_yaml(options["source"]) and not self.script_args else {"args": self.script_args}
        return given_settings(options) | args
