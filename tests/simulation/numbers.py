"""A model of one number for each fragment, as a worker holds it and as the coordinator merges it.

The numbers are complex. A step adds 1 to the real part, which so counts steps, and the worker's rank to the
imaginary part, which so shows whose steps they were.
"""

import struct
from dataclasses import dataclass

from scheduler_app.merging.versions import Push, Versions
from scheduler_app.protocol.checksum import CHECKSUM_BYTES, with_checksum
from scheduler_app.protocol.messages import Base, TensorInfo
from scheduler_app.worker.sync.weights import Encoded

START = 16 + 0j  # not 0, or a base that was never loaded would pass for a good one
NUMBER = 16  # bytes


def packed(numbers):
    return b"".join(struct.pack("2d", number.real, number.imag) for number in numbers)


def unpacked(data):
    return [complex(*parts) for parts in struct.iter_unpack("2d", data)]


def read_numbers(source, count):
    data = bytearray(count * NUMBER)
    source.receive_into(memoryview(data))
    return unpacked(data)


def digest_of(number):
    return repr(number + 0)


def described(fragments, name="weight"):
    return [TensorInfo(name, "trainable", "float32", (fragments,))]


@dataclass
class Part:
    """As worker/sync/replica.py has it."""

    base: float = 0.0
    interval: int = -1
    was_merged: bool = False
    sent: float | None = None
    held_back: float = 0.0
    shift: float = 0.0


class NumberWeights:
    def __init__(self, tensors, is_lossy, model=None):
        self.tensors = tensors
        self.is_lossy = is_lossy
        self.fragments = tensors[0].shape[0]
        self.model = model or [START] * self.fragments
        self.parts = [Part() for _ in range(self.fragments)]
        self.new_tensors = None  # once training has changed the model
        self.spoils_next_base = False

    # For the simulated loop.

    def add(self, steps, rank):
        self.model = [weight + steps * complex(1, rank) for weight in self.model]

    def steps_in_model(self):
        return [(weight - START).real for weight in self.model]

    def ranks_in_model(self):
        return [weight.imag for weight in self.model]

    def first_weights(self):
        return packed(self.model)

    def change_model(self, fragments):
        tensors = described(fragments, "changed")
        if tensors != self.tensors:
            self.new_tensors = tensors

    def described_as(self, tensors):
        """Each new fragment has some of every old one."""
        [tensor] = tensors
        mean = sum(self.model) / self.fragments
        [fragments] = tensor["shape"]
        weights = NumberWeights(described(fragments, tensor["name"]), self.is_lossy, [mean] * fragments)
        for part in weights.parts:
            part.held_back = sum(old.held_back for old in self.parts) / self.fragments
        if self.new_tensors != weights.tensors:
            weights.new_tensors = self.new_tensors
        return weights

    # For the protocol.

    def receive_base(self, source, message):
        part = self.parts[message.fragment]
        part.was_merged |= message.merged_yours
        if message.form == "lost":
            return False
        if message.form == "own":
            base = self.model[message.fragment]
        else:
            [base] = read_numbers(source, 1)
        if message.form == "step":
            base += part.base
            if self.spoils_next_base:
                self.spoils_next_base = False
                base += 1
        if message.digest and message.digest != digest_of(base):
            return False
        if self.fragments > 1:
            is_answer = part.was_merged and part.sent is not None
            part.shift += base - (part.sent if is_answer else part.base)
        part.base = base
        part.interval = message.interval
        part.sent = None
        part.was_merged = False
        return True

    def receive_exact(self, source):
        return read_numbers(source, self.fragments)

    def base_values(self):
        return [part.base for part in self.parts]

    def base_bytes(self):
        return [packed(self.base_values())]

    def load_base(self):
        self.model = [part.base + part.held_back for part in self.parts]
        for part in self.parts:
            part.sent = None
            part.shift = part.held_back = 0.0

    def apply_merges(self):
        for fragment, part in enumerate(self.parts):
            if part.shift:
                self.model[fragment] += part.shift
                part.shift = 0.0

    def awaits_merge(self, train):
        return any(self.parts[fragment].sent is not None for fragment in train.fragments)

    def take_update(self, train, shares):
        changes = []
        for fragment, share in shares.items():
            part = self.parts[fragment]
            self.model[fragment] += part.shift
            part.shift = 0.0
            part.held_back = (self.model[fragment] - part.base) * (1 - share) if share < 1 else 0.0
            sent = self.model[fragment] - part.held_back
            if self.fragments > 1:
                part.sent = sent if part.interval < train.number else None
            changes.append(part.base - sent)
        data = packed(changes)
        return lambda: Encoded([], len(data), with_checksum([data]))

    def changed_tensors(self, *, thoroughly):
        return self.new_tensors

    def forget_update(self, fragment):
        self.parts[fragment].sent = None

    def forget_merges(self):
        self.parts = [Part(part.base) for part in self.parts]

    def ignore_merges(self):
        for part in self.parts:
            part.shift = 0.0

    def forget_residuals(self):
        """Nothing is rounded."""

    def load(self, values):
        self.model = list(values)

    def load_exact(self, values):
        """The base is exact."""


class NumberMerger:
    def __init__(self, tensors, data, *, is_lossy, is_untrained):
        self.tensors = tensors
        self.weights = unpacked(data)
        self.base = list(self.weights)
        self.versions = Versions(len(self.weights), is_lossy=is_lossy, is_untrained=is_untrained)
        self._updates = {}  # by rank and fragment
        self._steps = {}
        self._changing = []

    def steps_in_model(self):
        return [(weight - START).real for weight in self.weights]

    def ranks_in_model(self):
        return [weight.imag for weight in self.weights]

    def trained_in(self, rank, fragment):
        """The steps in that worker's update, and the sum of their ranks."""
        change = -self._updates[rank, fragment]
        return change.real, change.imag

    def begin_merge(self, interval):
        """Whatever is sent of those fragments from now on would be half merged."""
        self.versions.begin_merge(interval)
        self._changing = interval.fragments

    def reshaped_bytes(self, tensors, steps):
        ranks = sum(self.ranks_in_model()) / len(self.weights)
        return packed([START + complex(steps, ranks)] * tensors[0].shape[0])

    def update_size(self, fragments, buffers):
        return NUMBER * len(fragments)

    async def take_update(self, rank, chunks, fragments, buffers):
        data = b"".join([chunk async for chunk in chunks])
        numbers = data[:-CHECKSUM_BYTES]
        assert data == b"".join(with_checksum([numbers])), "an update's bytes were spoiled"
        changes = unpacked(numbers)
        for fragment, change in zip(fragments, changes, strict=True):
            self._updates[rank, fragment] = change
        return sum(map(abs, changes))

    async def merge(self, order):
        for fragment, blend in order.blends.items():
            for rank in order.weights:
                self.weights[fragment] -= blend.factors.get(rank, 0) * self._updates[rank, fragment]
            self._steps[fragment] = self.weights[fragment] - self.base[fragment]
            self.base[fragment] += self._steps[fragment]
        self.versions.end_merge(order.interval)
        self._changing = []

    def push(self, fragment, held, *, is_first, merged_yours):
        assert fragment not in self._changing, "a base is sent in the middle of its merge"
        versions = self.versions
        form = versions.form_for(fragment, held, is_first=is_first)
        data = [] if form == "own" else [packed([(self._steps if form == "step" else self.base)[fragment]])]
        digest = digest_of(self.base[fragment]) if versions.is_lossy or form == "own" else ""
        return Push(Base(fragment, form, [], digest, versions.intervals[fragment], merged_yours), data)

    def exact_bytes(self):
        return [packed(self.weights)]


class Numbers:
    """Makes both ends' models."""

    tells_ranks_apart = True

    def weights(self, plan):
        return NumberWeights(described(plan.fragments), plan.is_lossy)

    def merger(self, plan, tensors, data, *, is_untrained):
        return NumberMerger(tensors, data, is_lossy=plan.is_lossy, is_untrained=is_untrained)

    def tolerance(self, plan):
        return 1e-9
