"""One seeded shuffle per epoch, the same on every machine and version of torch, in constant memory."""

from __future__ import annotations

import torch
from torch import Tensor

from scheduler_app.protocol.tensors import HOST
from scheduler_app.worker.jobs.job import derive_seed

LOW_31_BITS = (1 << 31) - 1
FEISTEL_ROUNDS = 6
SORTED_UP_TO = 1 << 20


class Shuffle:
    """Position p of the endless stream is place p % size of epoch p // size."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self.epoch = -1
        self.order = torch.empty(0)

    def indices(self, start: int, stop: int) -> list[int]:
        found: list[int] = []
        while start < stop:
            epoch, place = divmod(start, self.size)
            count = min(stop - start, self.size - place)
            found += self._at(epoch, place, place + count).tolist()
            start += count
        return found

    def _at(self, epoch: int, start: int, stop: int) -> Tensor:
        if self.size > SORTED_UP_TO:
            return self._walk(torch.arange(start, stop, device=HOST), epoch)
        if epoch != self.epoch:
            places = torch.arange(self.size, device=HOST)
            self.epoch = epoch
            self.order = self._permute(places, epoch, 16).argsort()
        return self.order[start:stop]

    def _walk(self, places: Tensor, epoch: int) -> Tensor:
        """Permutes the next power of four, again and again for the values that fall outside."""
        half_bits = ((self.size - 1).bit_length() + 1) // 2
        values = self._permute(places, epoch, half_bits)
        outside = values >= self.size
        while outside.any():
            values[outside] = self._permute(values[outside], epoch, half_bits)
            outside = values >= self.size
        return values

    def _permute(self, values: Tensor, epoch: int, half_bits: int) -> Tensor:
        """A Feistel network over numbers of twice `half_bits`.

        Each round changes one half by a hash of the other. That can be undone whatever the hash is, so no
        two values meet.
        """
        mask = (1 << half_bits) - 1
        left = values >> half_bits
        right = values & mask
        for index in range(FEISTEL_ROUNDS):
            mixed = right ^ (derive_seed(self.seed, epoch, index) & LOW_31_BITS)
            for multiplier in (0x5BD1E995, 0x45D9F3B):
                mixed = (mixed * multiplier) & LOW_31_BITS
                mixed ^= mixed >> 15
            left, right = right, left ^ (mixed & mask)
        return (left << half_bits) | right
