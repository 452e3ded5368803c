"""The user's job file: importing it, calling its functions, and seeding them."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import os
import random
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from scheduler_app.protocol.contract import COMMON_ARGUMENTS, FUNCTIONS, own_arguments
from scheduler_app.protocol.messages import Setup, Workspace
from scheduler_app.worker.folders import file_times, link_files
from scheduler_app.worker.jobs.collating import Collating
from scheduler_app.worker.processes import locked


class Job:
    def __init__(self, setup: Setup, workspace: Workspace, context: dict[str, Any]) -> None:
        self.setup = setup
        self.workspace = workspace
        self.context = context  # the common arguments; `epoch` and `start_step` change as it trains
        module = _new_module(Path(workspace.folder), setup.entry)
        self.module = module
        self.collating = Collating(vars(module))
        # Watching slows imports down, and most jobs have nothing to watch.
        may_collate = b"collate" in Path(workspace.folder, setup.entry).read_bytes()
        with self.collating.watched() if may_collate else nullcontext():
            module.__spec__.loader.exec_module(module)
        self.functions = {
            name: getattr(module, name) for name in FUNCTIONS if callable(getattr(module, name, None))
        }
        self.signatures = {
            name: inspect.signature(found).parameters for name, found in self.functions.items()
        }
        self.own = {
            name: own_arguments(name, {key: _is_required(parameter) for key, parameter in signature.items()})
            for name, signature in self.signatures.items()
        }
        self.parameters = {name: self._parameters_for(name) for name in self.functions}
        self.common = {
            name: [argument for argument in COMMON_ARGUMENTS if argument in signature]
            for name, signature in self.signatures.items()
        }

    def has(self, function: str) -> bool:
        return function in self.functions

    def takes(self, function: str, argument: str) -> bool:
        return argument in self.signatures.get(function, ())

    def call(self, function: str, **own: Any) -> Any:
        own = {theirs: own[ours] for ours, theirs in self.own[function].items()}
        common = {name: self.context[name] for name in self.common[function]}
        return self.functions[function](**self.parameters[function], **common, **own)

    def prepare(self) -> None:
        """Runs `prepare` unless this code, with these parameters and this data, has done so on this node.

        Each worker has a folder of its own, so what `prepare` writes there is kept for the others too.
        """
        cache = Path(self.workspace.cache_dir)
        folder = Path(self.workspace.folder)
        data = sorted((source["name"], source["digest"]) for source in self.setup.data)
        identity = repr((self.setup.bundle, self.parameters["prepare"], *data))
        kept = cache / f".prepare-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        with locked(cache):
            if not kept.exists():
                before = file_times(folder)
                self.call("prepare")
                written = [name for name, time in file_times(folder).items() if before.get(name) != time]
                draft = kept.with_suffix(".part")
                link_files(written, folder, draft)
                draft.rename(kept)
            link_files(file_times(kept), kept, folder)

    def _parameters_for(self, function: str) -> dict[str, Any]:
        given = self.setup.training["params"]
        defaults = self.setup.defaults
        values = {}
        for name, declared in self.signatures[function].items():
            if name in self.own[function].values() or name in COMMON_ARGUMENTS:
                continue
            if name in given:
                as_tuple = isinstance(declared.default, tuple) and isinstance(given[name], list)
                values[name] = tuple(given[name]) if as_tuple else given[name]
            elif declared.default is declared.empty and name in defaults:
                values[name] = self._default_elsewhere(name, defaults[name])
        return values

    def _default_elsewhere(self, name: str, fallback: Any) -> Any:
        """A function that gives a parameter no default shares that of the first one that does."""
        declared = (signature[name] for signature in self.signatures.values() if name in signature)
        return next(
            (parameter.default for parameter in declared if parameter.default is not parameter.empty),
            fallback,
        )


def _is_required(argument: inspect.Parameter) -> bool:
    return argument.default is argument.empty and argument.kind is not argument.VAR_KEYWORD


def _new_module(folder: Path, entry: str) -> Any:
    """The job's module, before its code has run."""
    os.chdir(folder)
    sys.path.insert(1, str(folder))
    name = Path(entry).stem
    if "." in name or name in sys.modules or name in sys.stdlib_module_names:
        # A child process that is spawned imports the job by its name, so it needs a file of that name.
        name = "roundhouse_job"
        with suppress(FileExistsError):
            (folder / f"{name}.py").symlink_to(entry)
    spec = importlib.util.spec_from_file_location(name, folder / entry)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module

    def from_the_job(attribute: str) -> Any:
        """What the job pickled when it was run by hand names __main__ as the home of its classes."""
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(module, attribute)

    vars(sys.modules["__main__"])["__getattr__"] = from_the_job
    return module


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_everything(seed: int) -> None:
    random.seed(seed)
    # Without a GPU in use, torch.manual_seed takes a stack trace for each kind that might come into use.
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
