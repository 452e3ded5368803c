import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from scheduler_app import notify
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.history import alerts
from scheduler_app.history.importing import Imported, import_logs
from scheduler_app.history.log_folders import IMPLEMENT_TYPES, INDEX
from scheduler_app.history.wording import regression_document, result_document, tally
from scheduler_app.management.base import NOT_FINISHED, RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.checking import result_lines
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.models.history import Outcome
from scheduler_app.units import counted

MOST_SENT_BYTES = 2 << 30
FACTS = {
    "framework": ("--framework-version", "V", "Orders the results; read from a name like log_1.8.0"),
    "commit": ("--commit", "C", "The framework's commit"),
    "branch": ("--branch", "B", "A side branch never enters the main one's baseline"),
    "cuda": ("--cuda", "X", "The CUDA version"),
    "cudnn": ("--cudnn", "Y", "The cuDNN version"),
    "device_type": ("--device-type", "D", "Such as V100"),
    "implement_type": ("--implement-type", "T", ", ".join(IMPLEMENT_TYPES) + "; read from the folder's name"),
    "image": ("--image", "I", "The Docker image"),
}


class Command(RoundhouseCommand):
    help = "Import PaddlePaddle benchmark logs into the history, and check them for regressions."
    usage = "DIR [facts] [--check] [--json]"
    needs = Needs.STAFF
    reads = ("folder",)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "folder", metavar="DIR", type=Path, help="The folder that holds index/, or a folder of those"
        )
        parser.add_argument("--check", action="store_true", help="Exit 1 on a regression")
        parser.add_argument("--json", action="store_true", help="Print one JSON document")
        facts = parser.add_argument_group("facts about the batch")
        for name, (flag, metavar, text) in FACTS.items():
            facts.add_argument(flag, dest=name, metavar=metavar, default="", help=text)

    def handle(self, folder: Path, **options: Any) -> None:
        if self.caller.is_remote and folder.name == INDEX:
            raise BadInput("Name the folder that holds index/, so that the logs beside it are sent too.")
        try:
            with self.caller.reading(folder, MOST_SENT_BYTES) as copy:
                imported = import_logs(copy, {name: options[name] for name in FACTS}, shown=folder)
        except OSError as error:
            raise BadInput(
                f"Cannot read {folder}: {error.strerror}. Name the folder that holds index/."
            ) from None
        alerts.announce()
        try:
            if options["json"]:
                self.print_json(document(imported))
            else:
                summarise(imported, self.screen)
        finally:
            notify.send_messages()
        if options["check"] and not (imported.results or imported.known):
            raise RoundhouseError("No file could be read, so nothing was checked.")
        if options["check"] and imported.regressions:
            sys.exit(NOT_FINISHED)


def document(imported: Imported) -> dict[str, Any]:
    return {
        "results": [result_document(result) for result in imported.results],
        "skipped": [{"file": name, "reason": reason} for name, reason in imported.skipped],
        "regressions": [regression_document(result) for result in imported.regressions],
        "already_imported": imported.known,
    }


def summarise(imported: Imported, screen: Screen) -> None:
    screen.show([("Skipped: ", "yellow"), (f"{name}: {reason}", "")] for name, reason in imported.skipped)
    others = [result for result in imported.results if result.verdict != Outcome.REGRESSION]
    screen.show(result_lines([*others, *imported.regressions]))
    counts = {
        "failed": sum(result.verdict == Outcome.FAILED for result in imported.results),
        "skipped": len(imported.skipped),
        "imported before": imported.known,
        "in place of a cut one": imported.replaced,
    }
    files = counted(len({result.case_id for result in imported.results}), "file")
    notes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    screen.say(f"Imported {files}" + (f" ({notes})." if notes else "."))
    screen.say(tally(imported.results, len(imported.regressions)))
