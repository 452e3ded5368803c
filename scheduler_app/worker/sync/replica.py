"""A worker's copy of the model: taking in merges, and measuring what training changed.

Beside the model's weights x, the worker keeps the base b that all workers share. An update is b - x, plus the
residual: what compression left out of earlier ones.

Without overlap x becomes the new base after each merge. With overlap training goes on meanwhile, so x moves
by the new base minus the weights that were sent, which keeps the progress made since. If the merge passed the
worker over, x moves by the new base minus the old, which keeps all its progress for its next update.

All of this is in host memory. The devices hold at most a copy of one fragment on its way out, and one on
its way in. A fragment may lie on several, and partly on the host.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from scheduler_app.protocol.checksum import with_checksum
from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.layout import OUTSIDE, Fragment, Layout, TensorSpec, as_real
from scheduler_app.protocol.messages import Base, Setup, Train
from scheduler_app.protocol.tensors import HOST, bytes_of, digest_of, same_bytes
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.model.copier import Copier
from scheduler_app.worker.model.model_state import EXTRA_STATE, ModelState, fits

# The buffers that changed, the size of the data, and the data with a checksum after it.
Encoded = tuple[list[int], int, Iterator[memoryview]]


@dataclass(frozen=True)
class Values:
    fragments: list[Tensor]
    buffers: list[Tensor]


class Stretch(NamedTuple):
    """As much of one trainable tensor as lies in a fragment."""

    tensor: int
    within: slice  # of that tensor, flattened
    local: slice  # of the fragment


class Span(NamedTuple):
    """Neighbouring stretches on one device, which are copied as one."""

    device: torch.device
    stretches: list[Stretch]

    @property
    def local(self) -> slice:
        return slice(self.stretches[0].local.start, self.stretches[-1].local.stop)


class Part:
    """What the worker keeps of one fragment."""

    def __init__(self, fragment: Fragment, *, lossy: bool) -> None:
        self.fragment = fragment
        runs = [list(pieces) for _, pieces in groupby(fragment.pieces, lambda piece: piece.tensor)]
        self.stretches = [
            Stretch(
                run[0].tensor,
                slice(run[0].within.start, run[-1].within.stop),
                slice(run[0].local.start, run[-1].local.stop),
            )
            for run in runs
        ]
        self.base = torch.zeros(fragment.count, dtype=torch.float32, device=HOST)
        # The second is what the residual becomes if the last update is merged.
        self.residual, self.next_residual = (self.base.new_zeros(fragment.count * lossy) for _ in range(2))
        self.was_merged = False
        self.interval = -1  # the last that merged it
        self.lock = threading.Lock()  # between the thread that receives and the one that trains
        self.sent: Tensor | None = None  # the weights behind an update whose merge is not back yet
        self.held_back: Tensor | None = None  # of its change, which the last update left for later ones
        self.shift: Tensor | None = None  # what merges have yet to add to the model


class Replica:
    def __init__(
        self, state: ModelState, specs: list[TensorSpec], device: torch.device, setup: Setup
    ) -> None:
        self.state, self.device, self.setup = state, device, setup
        self.codec = codec = Codec(setup.training["compress"])
        self.layout = Layout(specs, setup.most_fragments)
        tensors = state.tensors()
        self.copier = Copier(tensor.device for tensor in tensors.values())
        self._trainable = [tensors[spec.name] for spec in self.layout.trainable]
        self.parts = [Part(fragment, lossy=codec.lossy) for fragment in self.layout.fragments]
        self.overlaps = len(self.parts) > 1
        self.merged_through = -1
        self.spoiled: set[int] = set()  # fragments whose base does not have its digest
        # Buffers travel with the last fragment, under its lock.
        self._base_buffers = [spec.empty() for spec in self.layout.buffers]
        self._sent_buffers: list[Tensor] = []
        # Those that are not yet in the model, with what was sent of each.
        self._merged_buffers: dict[int, Tensor | None] = {}
        self._changed: set[str] | None = set()
        self._incoming = torch.empty(CHUNK, dtype=torch.uint8, device=HOST)

    # For the thread that receives.

    def receive_base(self, channel: Channel, message: Base) -> bool:
        """False if the result does not have the digest."""
        part = self.parts[message.fragment]
        # With overlap other threads may still be reading the old base, so it is replaced and not changed.
        base = torch.empty_like(part.base) if self.overlaps else part.base
        if message.form == "whole":
            channel.receive_into(bytes_of(base))
        elif message.form == "own":
            for span in self._spans(part):
                base[span.local].copy_(self._joined(span))
        else:
            for piece in part.fragment.pieces:
                channel.receive_into(bytes_of(encoded := self._incoming[: self.codec.size(piece)]))
                torch.add(part.base[piece.local], self.codec.decode(piece, encoded), out=base[piece.local])
        buffers = {index: _received(channel, self.layout.buffers[index].empty()) for index in message.buffers}
        part.was_merged |= message.merged_yours
        if message.digest and digest_of(base) != message.digest:
            self.spoiled.add(message.fragment)
            return False

        with part.lock:
            is_answer = part.was_merged and part.sent is not None
            if self.overlaps:
                start = part.sent if is_answer and part.sent is not None else self._rounded(part, part.base)
                shift = torch.sub(self._rounded(part, base), start, out=self.copier.empty_like(base))
                part.shift = shift if part.shift is None else shift.add_(part.shift)
            if part.was_merged:
                part.residual, part.next_residual = part.next_residual, part.residual
            part.base, part.interval, part.sent, part.was_merged = base, message.interval, None, False
            for index, buffer in buffers.items():
                self._base_buffers[index] = buffer
                self._merged_buffers[index] = self._sent_buffers[index] if is_answer else None
        self.spoiled.discard(message.fragment)
        self.merged_through = max(self.merged_through, message.interval)
        return True

    def receive_exact(self, channel: Channel) -> Values:
        fragments = [_received(channel, torch.empty_like(part.base)) for part in self.parts]
        return Values(fragments, [_received(channel, spec.empty()) for spec in self.layout.buffers])

    def base_values(self) -> Values:
        return Values([part.base for part in self.parts], list(self._base_buffers))

    # For the thread that trains.

    def load_base(self) -> None:
        for part in self.parts:
            with part.lock:
                weights = part.base if part.held_back is None else part.held_back.add_(part.base)
                self._write(part.stretches, weights, Tensor.copy_)
                part.sent = part.shift = part.held_back = None
                if part is self.parts[-1]:
                    self._write_buffers(self._base_buffers)
                    self._merged_buffers = {}
        self._changed = None

    def apply_merges(self) -> None:
        for part in self.parts:
            if part.shift is not None:
                with part.lock:
                    self._apply_merge(part)

    def take_changed(self) -> list[str] | None:
        """The names of the tensors that were written to since the last call. None stands for all."""
        changed, self._changed = self._changed, set()
        return None if changed is None else sorted(changed)

    def awaits_merge(self, train: Train) -> bool:
        return any(self.parts[fragment].sent is not None for fragment in train.fragments)

    def take_update(self, train: Train, share_of: Callable[[int], float]) -> Callable[[], Encoded]:
        """Returns what encodes it. With overlap that works on a copy, while training goes on."""
        changes: list[Iterator[memoryview]] = []
        buffers = self._buffers() if len(self.parts) - 1 in train.fragments else []
        base_buffers = self._base_buffers
        for fragment in train.fragments:
            part, share = self.parts[fragment], share_of(fragment)
            with part.lock:
                values, part.held_back = self._pieces(part), None
                if self.overlaps or share < 1:
                    sent = self._weights_to_send(part, share)
                    values = iter(sent.split([piece.count for piece in part.fragment.pieces]))
                if self.overlaps:
                    part.sent = sent if part.interval < train.number else None
                    if part is self.parts[-1]:
                        buffers = self._sent_buffers = [
                            self.copier.to_host(buffer.detach().clone()) for buffer in buffers
                        ]
                        base_buffers = list(self._base_buffers)
                changes.append(self._encoded_change(part, part.base, values))

        def encode() -> Encoded:
            self.copier.wait()
            on_host = enumerate(buffer.detach().cpu() for buffer in buffers)
            changed = {
                index: buffer for index, buffer in on_host if not same_bytes(buffer, base_buffers[index])
            }
            size = sum(
                self.codec.total_size(self.layout.fragments[fragment].pieces) for fragment in train.fragments
            )
            size += self.layout.buffer_bytes(list(changed))
            data = chain(*changes, map(bytes_of, changed.values()))
            return list(changed), size, with_checksum(data)

        return encode

    def _weights_to_send(self, part: Part, share: float) -> Tensor:
        self._apply_merge(part)
        self.copier.wait()  # for the last copy, so that the device never holds two
        weights = self._snapshot(part)
        if share == 1:
            return weights
        self.copier.wait()
        held_back = (weights - self._rounded(part, part.base)).mul_(1 - share)
        part.held_back = None if self.overlaps else held_back  # a shift leaves it in the model anyway
        return weights.sub_(held_back)

    def forget_merges(self) -> None:
        """Another coordinator counts its intervals from 0, and sends the whole base."""
        self.merged_through = -1
        self.spoiled.clear()
        for part in self.parts:
            part.interval, part.sent, part.shift, part.was_merged = -1, None, None, False
            part.held_back = None

    def ignore_merges(self) -> None:
        """The model stays as it is, so the next update holds all that sets it apart from the new base."""
        self._merged_buffers = {}
        for part in self.parts:
            part.shift = None

    def forget_residuals(self) -> None:
        for part in self.parts:
            part.residual.zero_()

    def load(self, values: Values) -> None:
        for part, fragment in zip(self.parts, values.fragments, strict=True):
            self._write(part.stretches, fragment, Tensor.copy_)
        self._write_buffers(values.buffers)

    def load_exact(self, values: Values) -> None:
        """In place of the base, which the model holds. What sets them apart must not pass for training.

        A tensor that the script has changed meanwhile, as by pruning it, is left alone.
        """
        for part, exact in zip(self.parts, values.fragments, strict=True):
            base, exact = self._rounded(part, part.base), self._rounded(part, exact)
            for stretch in part.stretches:
                if self._holds(stretch, base[stretch.local]):
                    self._write([stretch], exact[stretch.local], Tensor.copy_)
                    if self.codec.lossy:
                        part.residual[stretch.local] += exact[stretch.local] - base[stretch.local]
        self._changed = None

    def _holds(self, stretch: Stretch, values: Tensor) -> bool:
        """But for rounding, since merges are added to the model."""
        held = self._real(stretch.tensor).reshape(-1)[stretch.within]
        rounding = 4 * max(torch.finfo(held.dtype).eps, torch.finfo(values.dtype).eps) * values.abs().max()
        return bool((held.to(HOST, torch.float32) - values).abs().max() <= rounding)

    @contextmanager
    def holding(self, values: Values) -> Iterator[None]:
        """Lends the model other weights. Without overlap it keeps them, since the base is loaded next."""
        own = None
        if self.overlaps:
            buffers = [buffer.detach().to(HOST, copy=True) for buffer in self._buffers()]
            own = [weight.detach().to(HOST, copy=True) for weight in self._trainable], buffers
        self.load(values)
        yield
        if own:
            for tensor, saved in zip(self._trainable, own[0], strict=True):
                tensor.data.copy_(saved)
            self._write_buffers(own[1])

    def everything(self, *, frozen: bool) -> tuple[int, Iterator[memoryview]]:
        """The size and bytes of the trainable weights as fp32, the buffers, and perhaps the frozen ones."""
        size, others = self.as_they_are(self.layout.buffers + (self.layout.frozen if frozen else []))
        weights = (bytes_of(self._real(index).float()) for index in range(len(self._trainable)))
        return 4 * self.layout.count + size, chain(weights, others)

    def as_they_are(self, specs: list[TensorSpec]) -> tuple[int, Iterator[memoryview]]:
        """The size and bytes of those tensors, or of none if one has another shape."""
        tensors = self.state.tensors()
        specs = specs if all(fits(tensors.get(spec.name), spec) for spec in specs) else []
        return sum(spec.nbytes for spec in specs), (bytes_of(tensors[spec.name]) for spec in specs)

    def _apply_merge(self, part: Part) -> None:
        if part.shift is None:
            return
        for span in self._spans(part):
            self._write(
                span.stretches, self.copier.to_device(part.shift[span.local], span.device), Tensor.add_
            )
        part.shift, names = None, [self.layout.trainable[index].name for index, _, _ in part.stretches]
        if part is self.parts[-1] and self._merged_buffers:
            tensors = self.state.tensors()
            for index, sent in self._merged_buffers.items():
                spec = self.layout.buffers[index]
                if fits(tensors.get(spec.name), spec):
                    _merge_into((tensor := tensors[spec.name]).data, self._base_buffers[index], sent)
                    # Extra state may be a copy. What is no tensor cannot be merged, and stays the worker's.
                    if spec.name.endswith(EXTRA_STATE) and not spec.name.startswith(OUTSIDE):
                        self.state.write(spec.name, tensor, tensor)
            names += [spec.name for spec in self.layout.buffers]
            self._merged_buffers = {}
        if self._changed is not None:
            self._changed.update(names)

    def _write(
        self, stretches: list[Stretch], values: Tensor, how: Callable[[Tensor, Tensor], object]
    ) -> None:
        """`values` are those of the stretches, end to end."""
        sizes = [stretch.local.stop - stretch.local.start for stretch in stretches]
        for stretch, value in zip(stretches, values.split(sizes), strict=True):
            tensor = self._real(stretch.tensor)
            flat = tensor.reshape(-1)
            how(flat[stretch.within], value)
            if not tensor.is_contiguous():
                tensor.copy_(flat.view(tensor.shape))

    def _write_buffers(self, values: list[Tensor]) -> None:
        tensors = self.state.tensors() if values else {}
        for spec, value in zip(self.layout.buffers, values, strict=True):
            if fits(tensors.get(spec.name), spec) or spec.name.endswith(EXTRA_STATE):
                self.state.write(spec.name, tensors[spec.name], value)

    def _spans(self, part: Part) -> list[Span]:
        by_device = groupby(part.stretches, lambda stretch: self._trainable[stretch.tensor].device)
        return [Span(device, list(stretches)) for device, stretches in by_device]

    def _joined(self, span: Span) -> Tensor:
        """Its weights as one new fp32 tensor on its device."""
        return torch.cat(
            [self._real(index).reshape(-1)[within].float() for index, within, _ in span.stretches]
        )

    def _snapshot(self, part: Part) -> Tensor:
        """The fragment's weights as they are now, on the host. They may be read after the copier's `wait`."""
        spans = self._spans(part)
        if len(spans) == 1:
            return self.copier.to_host(self._joined(spans[0]))
        return torch.cat([self._joined(span).cpu() for span in spans])  # This waits, but few fragments do.

    def _pieces(self, part: Part) -> Iterator[Tensor]:
        for index, pieces in groupby(part.fragment.pieces, lambda piece: piece.tensor):
            flat = self._real(index).reshape(-1)
            yield from (flat[piece.within] for piece in pieces)

    def _rounded(self, part: Part, base: Tensor) -> Tensor:
        """The base as the model holds it.

        Measured from anything else, a cast's error would pass for learning.
        """
        types = [self._real(index).dtype for index, _, _ in part.stretches]
        if all(dtype.itemsize >= 4 for dtype in types):
            return base
        return torch.cat(
            [
                base[local].to(dtype).float()
                for dtype, (_, _, local) in zip(types, part.stretches, strict=True)
            ]
        )

    def _encoded_change(self, part: Part, base: Tensor, values: Iterable[Tensor]) -> Iterator[memoryview]:
        residual, next_residual = part.residual, part.next_residual
        for piece, now in zip(part.fragment.pieces, values, strict=True):
            change = base[piece.local].to(now.device).to(self._real(piece.tensor).dtype).float() - now.float()
            if self.codec.lossy:
                change += residual[piece.local].to(now.device)
            encoded = self.codec.encode(piece, change)
            if self.codec.lossy:
                next_residual[piece.local] = change - self.codec.decode(piece, encoded)
            yield bytes_of(encoded)

    def _real(self, index: int) -> Tensor:
        return as_real(self._trainable[index].data)

    def _buffers(self) -> list[Tensor]:
        """One that has changed its shape counts as unchanged, until the run has followed."""
        tensors = self.state.tensors() if self.layout.buffers else {}
        pairs = zip(self.layout.buffers, self._base_buffers, strict=True)
        return [tensors[spec.name] if fits(tensors.get(spec.name), spec) else base for spec, base in pairs]


def _received(channel: Channel, tensor: Tensor) -> Tensor:
    channel.receive_into(bytes_of(tensor))
    return tensor


def _merge_into(buffer: Tensor, merged: Tensor, sent: Tensor | None) -> None:
    """Running statistics and counters keep what happened since they were sent. Other buffers are replaced."""
    merged = merged.to(buffer.device, non_blocking=True)
    is_counter = buffer.ndim == 0 and buffer.dtype != torch.bool and not buffer.is_complex()
    if sent is not None and (is_counter or (buffer.is_floating_point() and buffer.itemsize > 1)):
        moved = merged + (buffer - sent.to(buffer.device, non_blocking=True))
        # A variance must stay positive, and an infinite mask has no difference.
        is_harmed = ((moved <= 0) & (merged > 0) & (buffer > 0)) | moved.isnan()
        merged = torch.where(is_harmed, merged, moved)
    buffer.copy_(merged)
