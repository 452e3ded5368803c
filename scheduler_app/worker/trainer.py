"""The process that runs the job. It answers the coordinator's requests, one at a time."""

from __future__ import annotations

import math
import os
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scheduler_app.wire.codec import Codec
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.data import open_data
from scheduler_app.worker.job import Job, JobError, derive_seed, describe, seed_everything
from scheduler_app.worker.measuring import LARGEST_TRIED, largest_batch, release_memory, traced
from scheduler_app.worker.outputs import Outputs
from scheduler_app.worker.replica import Replica
from scheduler_app.worker.resources import cpu_name, cpus
from scheduler_app.worker.starting_weights import load_starting_weights
from scheduler_app.worker.steps import Stepper

PROGRESS_SECONDS = 0.1


def serve(channel: Channel, setup: dict[str, Any]) -> None:
    try:
        trainer = Trainer(channel, setup)
        handlers = {
            "send_weights": trainer.send_weights,
            "train": trainer.train,
            "evaluate": trainer.evaluate,
            "send_files": trainer.send_files,
        }
        while True:
            request = channel.receive()
            handlers[request["type"]](request)
    except BaseException as error:  # sys.exit() in a job is its fault too
        channel.send("error", **describe(error, setup["folder"]))


class Trainer:
    def __init__(self, channel: Channel, setup: dict[str, Any]) -> None:
        self.channel, self.rank = channel, setup["rank"]
        self.settings = settings = setup["settings"]
        self.reported_at = 0.0
        torch.set_num_threads(setup["threads"] or min(torch.get_num_threads(), math.ceil(cpus())))
        self.device = _pick_device(settings["gpus"])
        if setup["gpus"] and self.device.type != "cuda":
            channel.send(
                "warning",
                text=f"torch {torch.__version__} cannot use this node's GPU, so it trains on the CPU.",
            )

        self.job = self._load_job(setup)
        self.data = open_data(self.job, settings, self._report_progress)
        max_batch = self._find_max_batch() if setup["measures"] and settings["find_max_batch"] else None
        self.traced_round = (
            min(1, settings["rounds"] - 1) if setup["measures"] and settings["profile"] else None
        )
        self.model = self._make_model(setup["init_file"])
        self.replica = Replica(self.model, self.device, Codec(settings["compress"]))
        self.stepper = Stepper(self.job, self.model, settings)
        self.data.batches({"ranges": [], "cursor": setup["cursor"]})  # winding forward holds up no round
        self.outputs = Outputs(Path(setup["output_dir"]))
        if self.data.size is None and settings["nodes"] > 1 and not self.job.takes("make_data", "rank"):
            channel.send(
                "warning",
                text="make_data returns an iterable but takes no rank, so every worker may train on the "
                "same batches. Split it by rank and world_size, or return a Dataset.",
            )
        channel.send(
            "ready",
            pid=os.getpid(),
            environment=_environment(self.device) | {"max_batch": max_batch},
            tensors=[asdict(spec) for spec in self.replica.layout.specs],
            dataset_size=self.data.size,
            evaluates=self.job.has("evaluate"),
            writes_files=settings["profile"]
            or any(self.job.takes(function, "output_dir") for function in self.job.functions),
        )

    def send_weights(self, request: dict[str, Any]) -> None:
        size, data = self.replica.everything(frozen=request["frozen"])
        self.channel.send("weights", data, size=size)

    def train(self, request: dict[str, Any]) -> None:
        self.replica.settle(request["verdict"])
        digest = self.replica.receive_base(self.channel, request["sync"])
        self.channel.send("synced", digest=digest)
        if digest != request["digest"]:
            return
        if request["verdict"] == "not finite":
            self.stepper.reset_optimizer()

        self.reported_at = time.monotonic()
        batches = self.data.batches(request["lease"])
        seed_everything(derive_seed(self.settings["seed"], request["round"], self.rank))
        with ExitStack() as tracing:
            on_step: Callable[[], None] = self._report_progress
            if request["round"] == self.traced_round:
                on_step = tracing.enter_context(traced(self.outputs.folder, on_step))
            began = time.monotonic()
            summary = self.stepper.train_round(request["round"], batches, on_step).summary()
            seconds = time.monotonic() - began
        self.replica.check_frozen(now=request["evaluation_follows"])
        buffers, size, data = self.replica.update()
        identity = {"ticket": request["ticket"], "digest": digest, "cursor": self.data.cursor}
        self.channel.send("update", data, **identity, **summary, seconds=seconds, buffers=buffers, size=size)

    def evaluate(self, request: dict[str, Any]) -> None:
        self.replica.receive_for_evaluation(self.channel)
        seed_everything(derive_seed(self.settings["seed"], "evaluate"))
        self.model.eval()
        with torch.no_grad():
            result = self.job.call("evaluate", model=self.model)
        if not isinstance(result, Mapping):
            raise JobError(
                f'evaluate returned {type(result).__name__}. Return a dict, such as {{"accuracy": 0.9}}.'
            )
        metrics = {str(name): _number(name, value) for name, value in result.items() if value is not None}
        self.channel.send("evaluation", metrics=metrics)

    def send_files(self, request: dict[str, Any]) -> None:
        self.outputs.send(self.channel)

    def _load_job(self, setup: dict[str, Any]) -> Job:
        cache_dir = Path(setup["cache_dir"])
        cache_dir.mkdir(parents=True, exist_ok=True)
        context = {name: self.settings[name] for name in ("seed", "lr", "batch_size")}
        context |= {"rank": self.rank, "world_size": self.settings["nodes"], "device": self.device}
        context |= {
            "epoch": 0,
            "start_step": 0,
            "cache_dir": cache_dir,
            "output_dir": Path(setup["output_dir"]),
        }
        seed_everything(self.settings["seed"])
        job = Job(setup, context)
        if job.has("prepare"):
            self.channel.send("status", state="BUILDING", text="Running the job's prepare")
            job.prepare()
        self.channel.send("status", state="STARTING", text="Loading the model and data")
        return job

    def _make_model(self, init_file: str | None) -> nn.Module:
        seed_everything(self.settings["seed"])
        model = self.job.call("make_model")
        if not isinstance(model, nn.Module):
            raise JobError(f"make_model returned {type(model).__name__}. Return an nn.Module.")
        if init_file:
            load_starting_weights(model, Path(init_file))
        return model.to(self.device)

    def _find_max_batch(self) -> int | None:
        self.channel.send("status", state="STARTING", text="Finding the largest batch that fits")
        plain = self.settings | {"accumulate": 1, "local_steps": 2, "round_seconds": None, "compile": False}
        lease = {"ranges": [[0, self.settings["batch_size"]]], "cursor": (0, 0)}
        try:
            batch = next(self.data.batches(lease), None)
            found = largest_batch(
                Stepper(self.job, self._make_model(None), plain), batch, self.settings["mem"]
            )
        except Exception as error:  # a job may well insist on its own batch size
            self.channel.send("warning", text=f"The largest batch could not be measured: {error}")
            return None
        finally:
            release_memory()
        if found == LARGEST_TRIED:
            self.channel.send("warning", text=f"A batch of {found:,} fits, and no larger one is tried.")
        return found

    def _report_progress(self) -> None:
        if (now := time.monotonic()) - self.reported_at > PROGRESS_SECONDS:
            self.reported_at = now
            self.channel.send("progress")


def _number(name: object, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise JobError(
            f"{name} in evaluate's dict is not one number. Write other results to output_dir."
        ) from None


def _pick_device(gpus_wanted: int | None) -> torch.device:
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("mps" if gpus_wanted != 0 and torch.backends.mps.is_available() else "cpu")


def _environment(device: torch.device) -> dict[str, Any]:
    cuda = device.type == "cuda"
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if cuda else None,
        "cudnn": str(torch.backends.cudnn.version()) if cuda else None,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if cuda else cpu_name(),
        "threads": torch.get_num_threads(),
    }
