"""Python imports this at its start. It only watches the files, until the process imports torch."""

import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path


def start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    ours = sys.modules.pop("sitecustomize")
    with suppress(ModuleNotFoundError):  # the one that ours has hidden
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)
    if sys.hexversion < 0x030A0000 or "ROUNDHOUSE_HOST" not in os.environ:
        return
    # First, or another Roundhouse that the node has installed would be found.
    sys.path.insert(0, str(here.parents[3]))

    from scheduler_app.worker.commands.watching import watch
    from scheduler_app.worker.imports import when_imported

    watch()

    # The program may change both before it has its siblings started.
    environment, folder = dict(os.environ), str(Path.cwd())

    def attach(_: object) -> None:
        importlib.import_module("scheduler_app.worker.commands.guest").attach(environment, folder)

    when_imported("torch", attach)


if __name__ == "sitecustomize":
    start()
