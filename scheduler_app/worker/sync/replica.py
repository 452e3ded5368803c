"""A worker's copy of the model, as the Weights of weights.py: taking in merges, and measuring what training
changed.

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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from scheduler_app.protocol.checksum import with_checksum
from scheduler_app.protocol.codec import Codec, update_size
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.protocol.layout import OUTSIDE, Fragment, Layout, TensorSpec, as_real
from scheduler_app.protocol.messages import Base, Setup, Train
from scheduler_app.protocol.tensors import HOST, bytes_of, digest_of, same_bytes
from scheduler_app.worker.model.copier import Copier
from scheduler_app.worker.model.model_state import EXTRA_STATE, ModelState, fits
from scheduler_app.worker.sync.weights import Encoded, Source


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
        self.stretches = []
        for tensor, grouped in groupby(fragment.pieces, lambda piece: piece.tensor):
            pieces = list(grouped)
            within = slice(pieces[0].within.start, pieces[-1].within.stop)
            local = slice(pieces[0].local.start, pieces[-1].local.stop)
            self.stretches.append(Stretch(tensor, within, local))
        self.base = torch.zeros(fragment.count, dtype=torch.float32, device=HOST)
        self.residual = self.base.new_zeros(fragment.count if lossy else 0)
        self.next_residual = torch.zeros_like(self.residual)  # if the last update is merged
        self.was_merged = False  # that update, although its base may have to be sent again
        self.interval = -1  # the last that merged it
        self.lock = threading.Lock()  # between the thread that receives and the one that trains
        self.sent: Tensor | None = None  # the weights behind an update whose merge is not back yet
        self.held_back: Tensor | None = None  # of its change, which the last update left for later ones
        self.shift: Tensor | None = None  # what merges have yet to add to the model


class Replica:
    def __init__(
        self, state: ModelState, specs: list[TensorSpec], device: torch.device, setup: Setup
    ) -> None:
        self.state = state
        self.device = device
        self.setup = setup
        self.codec = Codec(setup.training["compress"])
        self.is_lossy = self.codec.lossy
        self.layout = Layout(specs, setup.most_fragments)
        tensors = state.tensors()
        self.copier = Copier(tensor.device for tensor in tensors.values())
        self._trainable = [tensors[spec.name] for spec in self.layout.trainable]
        self.parts = [Part(fragment, lossy=self.is_lossy) for fragment in self.layout.fragments]
        self.fragments = len(self.parts)
        self.overlaps = self.fragments > 1
        # Buffers travel with the last fragment, under its lock.
        self._base_buffers = [spec.empty() for spec in self.layout.buffers]
        self._sent_buffers: list[Tensor] = []
        # Those that are not yet in the model, with what was sent of each.
        self._merged_buffers: dict[int, Tensor | None] = {}
        self._changed: set[str] | None = set()  # since the last `take_changed`
        self._incoming = torch.empty(CHUNK, dtype=torch.uint8, device=HOST)

    @property
    def tensors(self) -> list[TensorSpec]:
        return self.layout.specs

    def described_as(self, specs: list[TensorSpec]) -> Replica:
        """A new one, since an update of this one may still be on its way out."""
        self.state.adopt(specs, self.layout.specs)
        replica = Replica(self.state, specs, self.device, self.setup)
        if any(part.held_back is not None for part in self.parts):
            replica._hold_back(self._held_back_by_tensor())
        return replica

    def _held_back_by_tensor(self) -> dict[str, Tensor]:
        parts = [
            torch.zeros_like(part.base) if part.held_back is None else part.held_back for part in self.parts
        ]
        names = [spec.name for spec in self.layout.trainable]
        return dict(zip(names, self.layout.split(torch.cat(parts)), strict=True))

    def _hold_back(self, changes: dict[str, Tensor]) -> None:
        """A script that was ahead of the last merge keeps those steps, where the shapes still fit."""
        flat = torch.zeros(self.layout.count, dtype=torch.float32, device=HOST)
        for spec, tensor in zip(self.layout.trainable, self.layout.split(flat), strict=True):
            if spec.name in changes and changes[spec.name].shape == tensor.shape:
                tensor.copy_(changes[spec.name])
        for part in self.parts:
            part.held_back = flat[part.fragment.flat]

    # For the thread that receives.

    def receive_base(self, source: Source, message: Base) -> bool:
        part = self.parts[message.fragment]
        part.was_merged |= message.merged_yours
        if message.form == "lost":
            return False
        base = self._read_base(source, part, message.form)
        buffers = {index: _received(source, self.layout.buffers[index].empty()) for index in message.buffers}
        if message.digest and digest_of(base) != message.digest:
            return False

        with part.lock:
            answered = part.sent if part.was_merged else None
            if self.overlaps:
                start = self._rounded(part, part.base) if answered is None else answered
                shift = torch.sub(self._rounded(part, base), start, out=self.copier.empty_like(base))
                part.shift = shift if part.shift is None else shift.add_(part.shift)
            if part.was_merged:
                part.residual, part.next_residual = part.next_residual, part.residual
            part.base = base
            part.interval = message.interval
            part.sent = None
            part.was_merged = False
            for index, buffer in buffers.items():
                self._base_buffers[index] = buffer
                self._merged_buffers[index] = None if answered is None else self._sent_buffers[index]
        return True

    def _read_base(self, source: Source, part: Part, form: str) -> Tensor:
        # With overlap other threads may still be reading the old base, so it is replaced and not changed.
        base = torch.empty_like(part.base) if self.overlaps else part.base
        if form == "whole":
            source.receive_into(bytes_of(base))
        elif form == "own":
            for span in self._spans(part):
                base[span.local].copy_(self._joined(span))
        else:
            for piece in part.fragment.pieces:
                encoded = _received(source, self._incoming[: self.codec.size(piece)])
                torch.add(part.base[piece.local], self.codec.decode(piece, encoded), out=base[piece.local])
        return base

    def receive_exact(self, source: Source) -> Values:
        fragments = [_received(source, torch.empty_like(part.base)) for part in self.parts]
        return Values(fragments, [_received(source, spec.empty()) for spec in self.layout.buffers])

    def base_values(self) -> Values:
        return Values([part.base for part in self.parts], list(self._base_buffers))

    def base_bytes(self) -> list[memoryview]:
        values = self.base_values()
        return [bytes_of(tensor) for tensor in (*values.fragments, *values.buffers)]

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

    @property
    def has_changed(self) -> bool:
        return self._changed != set()

    def take_changed(self) -> list[str] | None:
        """The names of the tensors that were written to since the last call. None stands for all."""
        changed, self._changed = self._changed, set()
        return None if changed is None else sorted(changed)

    def awaits_merge(self, train: Train) -> bool:
        return any(self.parts[fragment].sent is not None for fragment in train.fragments)

    def take_update(self, train: Train, shares: Mapping[int, float]) -> Callable[[], Encoded]:
        """With overlap it is encoded from a copy, while training goes on."""
        changes: list[Iterator[memoryview]] = []
        buffers = self._buffers() if self.fragments - 1 in train.fragments else []
        base_buffers = self._base_buffers
        for fragment, share in shares.items():
            part = self.parts[fragment]
            with part.lock:
                part.held_back = None
                values = self._pieces(part)
                if self.overlaps or share < 1:
                    sent = self._weights_to_send(part, share)
                    values = iter(sent.split([piece.count for piece in part.fragment.pieces]))
                if self.overlaps:
                    is_too_late = part.interval >= train.number  # it has been merged without this
                    part.sent = None if is_too_late else sent
                if self.overlaps and part is self.parts[-1]:
                    buffers = [self.copier.to_host(buffer.detach().clone()) for buffer in buffers]
                    self._sent_buffers = buffers
                    base_buffers = list(self._base_buffers)
                changes.append(self._encoded_change(part, part.base, values))

        def encode() -> Encoded:
            self.copier.wait()
            on_host = enumerate(buffer.detach().cpu() for buffer in buffers)
            changed = {
                index: buffer for index, buffer in on_host if not same_bytes(buffer, base_buffers[index])
            }
            size = update_size(self.layout, self.codec, train.fragments, list(changed))
            data = chain(*changes, map(bytes_of, changed.values()))
            return Encoded(list(changed), size, with_checksum(data))

        return encode

    def changed_tensors(self, *, thoroughly: bool) -> list[TensorSpec] | None:
        before = self.layout.specs
        now = self.state.describe(before, thoroughly=thoroughly)
        is_same = {spec.name: spec for spec in now} == {spec.name: spec for spec in before}
        return None if is_same else now

    def _weights_to_send(self, part: Part, share: float) -> Tensor:
        self._apply_merge(part)
        self.copier.wait()  # for the last copy, so that the device never holds two
        weights = self._snapshot(part)
        if share == 1:
            return weights
        self.copier.wait()
        part.held_back = (weights - self._rounded(part, part.base)).mul_(1 - share)
        return weights.sub_(part.held_back)

    def forget_update(self, fragment: int) -> None:
        self.parts[fragment].sent = None

    def forget_merges(self) -> None:
        for part in self.parts:
            part.interval = -1
            part.sent = part.shift = part.held_back = None
            part.was_merged = False

    def ignore_merges(self) -> None:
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
        self._changed = None

    def load_exact(self, values: Values) -> None:
        """A tensor that the script has changed meanwhile, as by pruning it, is left alone."""
        for part, exact in zip(self.parts, values.fragments, strict=True):
            base, exact = self._rounded(part, part.base), self._rounded(part, exact)
            for stretch in part.stretches:
                if self._holds(stretch, base[stretch.local]):
                    self._write([stretch], exact[stretch.local], Tensor.copy_)
                    if self.codec.lossy:
                        part.residual[stretch.local] += exact[stretch.local] - base[stretch.local]
        self._changed = None

    def holds(self, values: Values) -> bool:
        for part, fragment in zip(self.parts, values.fragments, strict=True):
            rounded = self._rounded(part, fragment)
            if not all(self._holds(stretch, rounded[stretch.local]) for stretch in part.stretches):
                return False
        return True

    def _holds(self, stretch: Stretch, values: Tensor) -> bool:
        """But for rounding, since merges are added to the model."""
        held = self._real(stretch.tensor).reshape(-1)[stretch.within]
        rounding = 4 * max(torch.finfo(held.dtype).eps, torch.finfo(values.dtype).eps) * values.abs().max()
        return bool((held.to(HOST, torch.float32) - values).abs().max() <= rounding)

    @contextmanager
    def holding(self, values: Values) -> Iterator[None]:
        """Lends the model other weights. Without overlap it keeps them, since the base is loaded next."""
        if not self.overlaps:
            self.load(values)
            yield
            return
        weights = [weight.detach().to(HOST, copy=True) for weight in self._trainable]
        buffers = [buffer.detach().to(HOST, copy=True) for buffer in self._buffers()]
        changed = self._changed
        self.load(values)
        yield
        for tensor, saved in zip(self._trainable, weights, strict=True):
            tensor.data.copy_(saved)
        self._write_buffers(buffers)
        self._changed = changed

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
            shift = self.copier.to_device(part.shift[span.local], span.device)
            self._write(span.stretches, shift, Tensor.add_)
        part.shift = None
        names = [self.layout.trainable[stretch.tensor].name for stretch in part.stretches]
        if part is self.parts[-1] and self._merged_buffers:
            self._apply_merged_buffers()
            names += [spec.name for spec in self.layout.buffers]
        if self._changed is not None:
            self._changed.update(names)

    def _apply_merged_buffers(self) -> None:
        tensors = self.state.tensors()
        for index, sent in self._merged_buffers.items():
            spec = self.layout.buffers[index]
            if not fits(tensors.get(spec.name), spec):
                continue
            tensor = tensors[spec.name]
            _merge_into(tensor.data, self._base_buffers[index], sent)
            # Extra state may be a copy. What is no tensor cannot be merged, and stays the worker's.
            if spec.name.endswith(EXTRA_STATE) and not spec.name.startswith(OUTSIDE):
                self.state.write(spec.name, tensor, tensor)
        self._merged_buffers = {}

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
            as_held = base[piece.local].to(now.device).to(self._real(piece.tensor).dtype)
            change = as_held.float() - now.float()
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


def _received(source: Source, tensor: Tensor) -> Tensor:
    source.receive_into(bytes_of(tensor))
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
