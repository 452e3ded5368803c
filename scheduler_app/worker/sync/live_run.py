"""What a worker's `run` does for jobs and scripts alike."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor

import roundhouse
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.tensors import HOST, bytes_of
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.errors import JobError
from scheduler_app.worker.metrics.tally import for_later
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.sync import kept_state
from scheduler_app.worker.sync.hook import Sync
from scheduler_app.worker.sync.protocol import WorkerProtocol

PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels


class LiveRun(roundhouse.Run):
    sync: Sync[WorkerProtocol]
    _has_kept_state = False

    def __init__(
        self, channel: Channel, setup: m.Setup, group: Group, device: torch.device, output: Path, cache: Path
    ) -> None:
        super().__init__(device, output, cache)
        self.channel = channel
        self.setup = setup
        self.group = group
        self.rank = setup.rank * group.size + group.index
        self.world_size = setup.training["nodes"] * group.size

    @property
    def has_finished(self) -> bool:
        return False

    def log(self, *, eval: bool = False, **values: Any) -> None:
        numbers = self._numbers(values)
        if not (eval or self.has_finished):
            self.sync.tally.note(numbers)
        elif numbers and (leader := self.sync.leader):
            step = self._step

            def result() -> m.Result:
                return m.Result({name: float(value) for name, value in numbers.items()})

            def points() -> m.Curves:
                return m.Curves({f"eval/{name}": [(step, float(value))] for name, value in numbers.items()})

            # After the finish the script may end at any moment, and the background thread with it.
            for make in (points, result):
                self.channel.send(make()) if self.has_finished else leader.send_later(make)

    def adopt_optimizers(self, optimizers: Sequence[Any], path: Path) -> None:
        """Gives them the state that was kept at a stop, and has theirs kept at the next."""
        self._has_kept_state = bool(self._step) and kept_state.take_up(path, optimizers)
        self.group.all_gather(None)  # all have read it
        if leader := self.sync.leader:
            path.unlink(missing_ok=True)
            leader.keep_state = lambda: kept_state.keep(path, optimizers)

    def note_optimizer_start(self, step: int) -> None:
        if step and self.group.leads and not self.has_finished:
            how = "has the state that it kept" if self._has_kept_state else "starts afresh"
            self.channel.send(
                m.Note(f"Worker {self.setup.rank} goes on at step {step:,}, and its optimizer {how}.")
            )

    def _numbers(self, values: dict[str, Any]) -> dict[str, Any]:
        """Text and images are saved, and the rest returned."""
        numbers: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                numbers[name] = for_later(value)
            elif isinstance(value, str) or hasattr(value, "save") or getattr(value, "ndim", 0) > 1:
                self._save_sample(name, value)
            elif value is not None:
                numbers[name] = _number(name, value)
        return numbers

    @property
    def _keeps_samples(self) -> bool:
        return self.rank == 0

    def _save_sample(self, name: str, value: Any) -> None:
        if not self._keeps_samples:
            return
        folder = self.output_dir / "samples" / quote(name, safe=" ").replace(".", "%2E")
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            (folder / f"{self._step}.txt").write_text(value, "utf-8", "replace")
        elif hasattr(value, "save"):
            value.save(folder / f"{self._step}.png")
        else:
            (folder / f"{self._step}.png").write_bytes(_png(name, torch.as_tensor(value).detach().to(HOST)))


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise JobError(f"run.log's {name} is not one number, text or an image. Log its .mean().") from None


def _png(name: str, image: Tensor) -> bytes:
    """A node need not have an image library."""
    image = image[None] if image.ndim == 2 else image
    image = image.movedim(0, -1) if len(image) in PNG_COLOUR_TYPES else image
    if image.ndim != 3 or image.shape[2] not in PNG_COLOUR_TYPES or not image.numel():
        raise JobError(f"run.log's {name} is not an image. Give one of shape (H, W), (C, H, W) or (H, W, C).")
    pixels = (image.float().clamp(0, 1) * 255).round() if image.is_floating_point() else image
    height, width, channels = image.shape
    rows = pixels.to(torch.uint8).reshape(height, -1)
    rows = torch.nn.functional.pad(rows, (1, 0))  # each row begins with its filter: none
    header = struct.pack(">IIBBBBB", width, height, 8, PNG_COLOUR_TYPES[channels], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(bytes_of(rows)), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
