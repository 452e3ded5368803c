"""The built-in training loop, which runs a job's functions over the hook in hook.py."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from scheduler_app.protocol import messages as m
from scheduler_app.protocol.tensors import HOST
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.errors import JobError, describe
from scheduler_app.worker.jobs.data import Batch, StreamedData, open_data
from scheduler_app.worker.jobs.hook import JobSync
from scheduler_app.worker.jobs.job import Job, derive_seed, seed_everything
from scheduler_app.worker.jobs.job_run import JobRun
from scheduler_app.worker.jobs.measuring import (
    LARGEST_TRIED,
    Trace,
    bf16_warning,
    largest_batch,
    release_memory,
)
from scheduler_app.worker.jobs.steps import Stepper, begin_training, evaluating
from scheduler_app.worker.metrics.devices import environment_of, forget_peak_memory
from scheduler_app.worker.model.group import Group, join_group
from scheduler_app.worker.model.starting_weights import load_starting_weights
from scheduler_app.worker.resources import cpus
from scheduler_app.worker.sync.job_protocol import JobProtocol, Start
from scheduler_app.worker.sync.leader import PROGRESS_SECONDS, Leader
from scheduler_app.worker.sync.replica import Replica

PEER_DEATH_SECONDS = 1.0


def serve(channel: Channel, setup: m.Setup, workspace: m.Workspace) -> None:
    in_group = setup.processes > 1
    try:
        JobLoop(channel, setup, workspace).run()
    except BaseException as error:  # sys.exit() in a job is its fault too
        if in_group:  # a peer's death raises here too, and the supervisor must report that first
            time.sleep(PEER_DEATH_SECONDS)
        channel.send(describe(error, workspace.folder))
        # Stay alive: if this process exits, its peers' collectives raise and hide the real error.
        while in_group:
            time.sleep(PEER_DEATH_SECONDS)


class JobLoop:
    def __init__(self, channel: Channel, setup: m.Setup, workspace: m.Workspace) -> None:
        self.channel = channel
        self.setup = setup
        self.settings = setup.training
        self.output_dir = Path(workspace.output_dir)
        self.kept_state = Path(workspace.kept_state)
        self._reported_at = 0.0
        self._round = -1
        self._trace: Trace | None = None
        # torch's own choice does not know a container's limit.
        torch.set_num_threads(setup.threads or min(torch.get_num_threads(), math.ceil(cpus())))
        self.device = _pick_device(self.settings["gpus"], workspace.index)
        group = join_group(setup.processes, workspace, self.device)
        self.group = group
        self.rank = setup.rank * group.size + group.index
        if setup.gpus and self.device.type != "cuda":
            self._tell(
                m.Warn(f"torch {torch.__version__} cannot use this node's GPU, so it trains on the CPU.")
            )
        if self.settings["precision"] == "bf16" and (warning := bf16_warning(self.device)):
            self._tell(m.Warn(warning))

        self.handle = JobRun(channel, setup, group, self.device, self.output_dir, Path(workspace.cache_dir))
        self.job = self._load_job(workspace)
        self.data = open_data(self.job, self.settings, group, self._report_progress)
        self.measures = setup.measures and group.leads
        max_batch = self._find_max_batch() if self.measures and self.settings["find_max_batch"] else None
        self.model = self._make_model(workspace.starting_weights)
        self.data.restart(setup.cursors)
        self.stepper = Stepper(self.job, self.model, self.settings, group)
        state = self.stepper.state
        self._has_stepped = False
        replica = Replica(state, state.describe(), self.device, setup) if group.leads else None
        if len(set(group.all_gather(self.data.size))) > 1:
            raise JobError("make_data's length differs between processes. Return the whole Dataset on each.")
        pids = group.all_gather(os.getpid())
        leader = self._make_leader(pids, replica, max_batch) if replica else None
        self.sync = self.handle.sync = JobSync(self, state, self.device, group, leader)

    def run(self) -> NoReturn:
        sync = self.sync
        self.stepper.measure = self._measure
        sync.start()
        self.handle.adopt_optimizers(self.stepper.optimizers.all, self.kept_state)
        while True:
            self.stepper.optimizers.set_rates(self.handle.step, sync.countdown.progress)
            step = self._careful_step if sync.countdown.train.careful else self._step
            if not step():
                sync.end_interval()
                continue
            if not self._has_stepped and self._optimizers_have_state():
                self.handle.note_optimizer_start(self.handle.step)
            self._has_stepped = True
            if self._trace:
                self._trace.count_step()
            self.handle._count_step()
            if sync.fragments > 1:  # a merge or an evaluation may come after any step
                self.stepper.optimizers.eval()
            sync.after_step(self.handle.step)

    def begin_interval(self, start: Start) -> None:
        if start.was_reset:
            self.stepper.optimizers.forget()
        if start.cursors is not None:
            self.data.restart(start.cursors)
        if start.cursors is not None or not start.train.seconds:  # by the clock, each counts its own steps
            self.handle._step = self.sync.countdown.step
        self.handle.world_size = start.train.nodes * self.group.size
        self.job.context.update(lr=start.train.lr, world_size=self.handle.world_size)
        self.stepper.optimizers.steer(start.train.lr)
        self.data.extend(start.ranges)
        if start.train.round != self._round or start.cursors is not None:
            self._round = start.train.round
            seed_everything(derive_seed(self.settings["seed"], self._round, self.rank))
        if self.measures and self.settings["profile"] and self._round >= self.setup.traced_round:
            self._trace = self._trace or Trace(self.output_dir)

    def end_interval(self) -> m.Cursor:
        self.stepper.optimizers.eval()
        if self._trace and self.sync.countdown.train.ends_round:
            self._trace.stop()
        return self.data.cursor

    def _optimizers_have_state(self) -> bool:
        return any(getattr(optimizer, "state", None) for optimizer in self.stepper.optimizers.all)

    def _measure(self) -> None:
        optimizers = self.stepper.optimizers.all
        for index in range(len(optimizers)):
            self.sync.curves.measure(optimizers, index, self.handle.step + 1, self.stepper.optimizers.scale)

    def _batches(self) -> Iterator[Batch]:
        """Those of one step."""
        for _ in range(self.settings["accumulate"]):
            batch = self.data.take()
            if batch is None:
                return
            self.sync.tally.batches += 1
            yield batch

    def _step(self) -> bool:
        return self.stepper.step(self._batches(), self.sync.tally)

    def _careful_step(self) -> bool:
        described = [(batch, self.data.describe(batch)) for batch in self._batches()]
        batches = [batch for batch, _ in described]
        if batches and self.stepper.careful_step(batches, self.sync.tally):
            which = " or ".join(name for _, name in described)
            text = f"The loss or gradient is not finite on {which}. That batch is skipped: check the data."
            self.channel.send(m.Warn(text))
        return bool(batches)

    def _evaluate(self) -> dict[str, float]:
        seed = self.settings["seed"]
        seed_everything(derive_seed(seed, "evaluate"))
        logged: dict[str, Any] = {}
        self.handle.results = logged
        with torch.no_grad(), evaluating(self.model):
            result = self.job.call("evaluate", model=self.model)
        self.handle.results = None
        if not isinstance(result, Mapping):
            raise JobError(
                f'evaluate returned {type(result).__name__}. Return a dict, such as {{"accuracy": 0.9}}.'
            )
        # With overlap, the round goes on from here.
        seed_everything(derive_seed(seed, self._round, self.rank, "evaluated"))
        return {
            str(name): _number(name, value)
            for name, value in {**logged, **result}.items()
            if value is not None
        }

    # Starting.

    def _tell(self, message: m.FromWorker) -> None:
        if self.group.leads:
            self.channel.send(message)

    def _load_job(self, workspace: m.Workspace) -> Job:
        settings = self.settings
        context: dict[str, Any] = {
            "seed": settings["seed"],
            "lr": settings["lr"],
            "batch_size": settings["batch_size"],
            "rank": self.rank,
            "world_size": settings["nodes"] * self.group.size,
            "device": self.device,
            "epoch": 0,
            "start_step": 0,
            "rh_run": self.handle,
            "cache_dir": Path(workspace.cache_dir),
            "output_dir": self.output_dir,
        }
        seed_everything(settings["seed"])
        job = Job(self.setup, workspace, context)
        if job.has("prepare"):
            self._tell(m.Status("BUILDING", "Running the job's prepare"))
            job.prepare()
        self._tell(m.Status("STARTING", "Loading the model and data"))
        return job

    def _make_model(self, starting_weights: str | None) -> nn.Module:
        seed_everything(self.settings["seed"])
        model = self.job.call("make_model")
        if not isinstance(model, nn.Module):
            raise JobError(f"make_model returned {type(model).__name__}. Return an nn.Module.")
        is_lazy = any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))
        batch = self._any_batch() if is_lazy else None
        if batch:
            seed_everything(self.settings["seed"])
            Stepper(self.job, _placed(model, self.device), self._plain_settings(), Group()).give_shapes(batch)
        model = _placed(model, self.device)  # first, since bitsandbytes packs its weights on the way
        if starting_weights:
            load_starting_weights(model, Path(starting_weights))
        begin_training(model)
        return model

    def _any_batch(self) -> Batch | None:
        self.data.restart([(0, 0)] * self.group.size)
        self.data.extend([(0, self.settings["batch_size"] * self.group.size)])
        return self.data.take()

    def _plain_settings(self) -> m.Training:
        plain = self.settings.copy()
        plain["accumulate"] = 1
        plain["compile"] = False
        return plain

    def _find_max_batch(self) -> int | None:
        self._tell(m.Status("STARTING", "Finding the largest batch that fits"))
        try:
            stepper = Stepper(self.job, self._make_model(None), self._plain_settings(), Group())
            found = largest_batch(stepper, self._any_batch(), self.settings["mem"], self.group.size)
        except Exception as error:  # a job may well insist on its own batch size
            self._tell(m.Warn(f"The largest batch could not be measured: {error}"))
            return None
        finally:
            release_memory()
            forget_peak_memory(self.device)
        if found == LARGEST_TRIED:
            self._tell(m.Warn(f"A batch of {found:,} fits, and no larger one is tried."))
        return found

    def _report_progress(self) -> None:
        now = time.monotonic()
        if now - self._reported_at > PROGRESS_SECONDS:
            self._reported_at = now
            self.channel.send(m.Progressing())

    def _make_leader(self, pids: list[int], replica: Replica, max_batch: int | None) -> Leader[JobProtocol]:
        job = self.job
        if self.data.size is None and job.context["world_size"] > 1 and not job.takes("make_data", "rank"):
            text = (
                "make_data returns an iterable but takes no rank, so every worker may train on the "
                "same batches. Split it by rank and world_size, or return a Dataset."
            )
            self._tell(m.Warn(text))
        if (
            isinstance(self.data, StreamedData)
            and self.data.is_unbatched
            and not job.takes("make_data", "batch_size")
        ):
            text = (
                "batch-size has no effect: each item of make_data's IterableDataset is taken for a batch. If "
                "they are single samples, add `collate = torch.utils.data.default_collate`."
            )
            self._tell(m.Warn(text))
        may_write_files = any(
            job.takes(function, name) for function in job.functions for name in ("output_dir", "rh_run")
        )
        ready = m.Ready(
            pids=pids,
            environment=environment_of(self.device) | {"max_batch": max_batch},
            tensors=list(replica.layout.specs),
            dataset_size=self.data.size,
            evaluates=job.has("evaluate"),
            writes_files=self.settings["profile"] or may_write_files,
            optimizers=[type(optimizer).__name__ for optimizer in self.stepper.optimizers.all],
        )
        return Leader(self.channel, replica, JobProtocol(replica, ready), self._evaluate)


def _pick_device(gpus_wanted: int | None, index: int) -> torch.device:
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available():
        return torch.device("cuda", index)
    return torch.device("mps" if gpus_wanted != 0 and torch.backends.mps.is_available() else "cpu")


def _placed(model: nn.Module, device: torch.device) -> nn.Module:
    """A model that the job has spread over devices stays so. A quantized one may refuse any move."""
    places = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    is_spread = len(places - {HOST}) > 1
    is_there = places == {device} and device != HOST
    return model if is_spread or is_there else model.to(device)


def _number(name: object, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise JobError(
            f"{name} in evaluate's dict is not one number. Write other results to output_dir."
        ) from None
