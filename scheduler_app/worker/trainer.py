"""A process that runs the job. The leader answers the coordinator's requests, one at a time."""

from __future__ import annotations

import platform
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from scheduler_app.wire.codec import Codec
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.job import JobError, derive_seed, describe, seed_everything
from scheduler_app.worker.learner import Learner
from scheduler_app.worker.outputs import Outputs
from scheduler_app.worker.replica import Replica
from scheduler_app.worker.resources import cpu_name

PEER_DEATH_SECONDS = 1.0


def serve(channel: Channel, setup: dict[str, Any]) -> None:
    in_group = setup["processes"] > 1
    try:
        learner = Learner(channel, setup)
        if learner.group.leads:
            Leader(channel, learner).serve()
        learner.get_ready()
        while True:
            learner.train(learner.group.leaders({}))
    except BaseException as error:  # sys.exit() in a job is its fault too
        if in_group:  # a peer's death raises here too, and the supervisor must report that first
            time.sleep(PEER_DEATH_SECONDS)
        channel.send("error", **describe(error, setup["folder"]))
        while in_group:  # leaving would raise in the others
            channel.read_frame()


class Leader:
    def __init__(self, channel: Channel, learner: Learner) -> None:
        self.channel, self.learner = channel, learner
        self.job, self.model, self.settings = learner.job, learner.model, learner.settings
        self.replica = Replica(self.model, learner.device, Codec(self.settings["compress"]))
        self.outputs = Outputs(learner.output_dir)

    def serve(self) -> None:
        self._report_ready()
        handlers = {
            "send_weights": self.send_weights,
            "train": self.train,
            "evaluate": self.evaluate,
            "send_files": self.send_files,
        }
        while True:
            request = self.channel.receive()
            handlers[request["type"]](request)

    def send_weights(self, request: dict[str, Any]) -> None:
        size, data = self.replica.everything(frozen=request["frozen"])
        self.channel.send("weights", data, size=size)

    def train(self, request: dict[str, Any]) -> None:
        self.replica.settle(request["verdict"])
        digest = self.replica.receive_base(self.channel, request["sync"])
        self.channel.send("synced", digest=digest)
        if digest != request["digest"]:
            return
        figures = self.learner.train(self.learner.group.leaders(request))
        self.replica.check_frozen(now=request["evaluation_follows"])
        buffers, size, data = self.replica.update()
        self.channel.send(
            "update", data, ticket=request["ticket"], digest=digest, **figures, buffers=buffers, size=size
        )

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

    def _report_ready(self) -> None:
        learner, job = self.learner, self.job
        pids = learner.get_ready()
        if learner.data.size is None and job.context["world_size"] > 1 and not job.takes("make_data", "rank"):
            learner.warn(
                "make_data returns an iterable but takes no rank, so every worker may train on the "
                "same batches. Split it by rank and world_size, or return a Dataset."
            )
        self.channel.send(
            "ready",
            pids=pids,
            environment=_environment(learner.device) | {"max_batch": learner.max_batch},
            tensors=[asdict(spec) for spec in self.replica.layout.specs],
            dataset_size=learner.data.size,
            evaluates=job.has("evaluate"),
            writes_files=self.settings["profile"]
            or any(job.takes(function, "output_dir") for function in job.functions),
        )


def _number(name: object, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise JobError(
            f"{name} in evaluate's dict is not one number. Write other results to output_dir."
        ) from None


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
