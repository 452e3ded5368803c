"""What every process of a worker does: load the job, and train its share of each round."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scheduler_app.worker.channel import Channel
from scheduler_app.worker.data import open_data
from scheduler_app.worker.group import Group, join_group
from scheduler_app.worker.job import Job, JobError, derive_seed, seed_everything
from scheduler_app.worker.measuring import LARGEST_TRIED, largest_batch, peak_memory, release_memory, traced
from scheduler_app.worker.resources import cpus
from scheduler_app.worker.starting_weights import load_starting_weights
from scheduler_app.worker.steps import Stepper
from scheduler_app.worker.tally import summarize

PROGRESS_SECONDS = 0.1


class Learner:
    def __init__(self, channel: Channel, setup: dict[str, Any]) -> None:
        self.channel, self.settings, self.output_dir = channel, setup["settings"], Path(setup["output_dir"])
        self.reported_at = 0.0
        threads = setup["threads"] or min(torch.get_num_threads(), math.ceil(cpus()))
        torch.set_num_threads(max(1, threads // setup["processes"]))
        self.device = _pick_device(self.settings["gpus"], setup["index"])
        self.group = group = join_group(setup, self.device)
        self.rank = setup["rank"] * group.size + group.index
        if setup["gpus"] and self.device.type != "cuda":
            self.warn(f"torch {torch.__version__} cannot use this node's GPU, so it trains on the CPU.")

        self.job = self._load_job(setup)
        self.data = open_data(self.job, self.settings, group, self._report_progress)
        measures = setup["measures"] and group.leads
        self.max_batch = self._find_max_batch() if measures and self.settings["find_max_batch"] else None
        self.traced_round = (
            min(1, self.settings["rounds"] - 1) if measures and self.settings["profile"] else None
        )
        self.model = self._make_model(setup["init_file"])
        # Winding forward now holds up no round.
        self.data.batches({"ranges": [], "cursors": setup["cursors"]})

    def get_ready(self) -> list[int]:
        """Waits for the others, and returns everyone's process id."""
        self.stepper = Stepper(self.job, self.model, self.settings, self.group)
        if len(set(self.group.everyones(self.data.size))) > 1:
            raise JobError("make_data's length differs between processes. Return the whole Dataset on each.")
        return self.group.everyones(os.getpid())

    def train(self, request: dict[str, Any]) -> dict[str, Any]:
        """Trains from the leader's weights, and returns the figures of the whole worker."""
        self.group.follow_leader(self.model)
        if request["verdict"] == "not finite":
            self.stepper.reset_optimizer()
        self.reported_at = time.monotonic()
        batches = self.data.batches(request["lease"])
        seed_everything(derive_seed(self.settings["seed"], request["round"], self.rank))
        with ExitStack() as tracing:
            on_step: Callable[[], None] = self._report_progress
            if request["round"] == self.traced_round:
                on_step = tracing.enter_context(traced(self.output_dir, on_step))
            began = time.monotonic()
            totals = self.stepper.train_round(request["round"], batches, on_step).totals()
            seconds = time.monotonic() - began
        own = (totals, self.data.cursor, peak_memory(self.device))
        all_totals, cursors, peaks = zip(*self.group.everyones(own), strict=True)
        return summarize(all_totals) | {"seconds": seconds, "cursors": cursors, "peak_memory": max(peaks)}

    def warn(self, text: str) -> None:
        if self.group.leads:
            self.channel.send("warning", text=text)

    def _announce(self, state: str, text: str) -> None:
        if self.group.leads:
            self.channel.send("status", state=state, text=text)

    def _load_job(self, setup: dict[str, Any]) -> Job:
        cache_dir = Path(setup["cache_dir"])
        cache_dir.mkdir(parents=True, exist_ok=True)
        context = {name: self.settings[name] for name in ("seed", "lr", "batch_size")}
        context |= {"rank": self.rank, "world_size": self.settings["nodes"] * self.group.size}
        context |= {"device": self.device, "epoch": 0, "start_step": 0}
        context |= {"cache_dir": cache_dir, "output_dir": self.output_dir}
        seed_everything(self.settings["seed"])
        job = Job(setup, context)
        if job.has("prepare"):
            self._announce("BUILDING", "Running the job's prepare")
            job.prepare()
        self._announce("STARTING", "Loading the model and data")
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
        self._announce("STARTING", "Finding the largest batch that fits")
        plain = self.settings | {"accumulate": 1, "local_steps": 2, "round_seconds": None, "compile": False}
        lease = {"ranges": [[0, self.settings["batch_size"]]], "cursors": [(0, 0)]}
        try:
            batch = next(self.data.batches(lease), None)
            found = largest_batch(
                Stepper(self.job, self._make_model(None), plain, Group()), batch, self.settings["mem"]
            )
        except Exception as error:  # a job may well insist on its own batch size
            self.warn(f"The largest batch could not be measured: {error}")
            return None
        finally:
            release_memory()
        if found == LARGEST_TRIED:
            self.warn(f"A batch of {found:,} fits, and no larger one is tried.")
        return found

    def _report_progress(self) -> None:
        if (now := time.monotonic()) - self.reported_at > PROGRESS_SECONDS:
            self.reported_at = now
            self.channel.send("progress")


def _pick_device(gpus_wanted: int | None, index: int) -> torch.device:
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available():
        return torch.device("cuda", index)
    return torch.device("mps" if gpus_wanted != 0 and torch.backends.mps.is_available() else "cpu")
