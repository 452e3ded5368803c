"""The digests of frozen tensors, which workers compare.

SHA-256 runs on the host at under 1 GB/s, which is many seconds for a backbone. So it is taken once. After
that a fingerprint, computed where the tensor lies, tells whether it still holds.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from scheduler_app.protocol.tensors import HOST, digest_of

WORDS_AT_ONCE = 1 << 20


class Known(NamedTuple):
    fingerprint: list[int]
    digest: str


class Digests:
    def __init__(self) -> None:
        self._known: dict[str, Known] = {}

    def of(self, name: str, tensor: Tensor) -> str:
        fingerprint = _fingerprint(tensor)
        if name not in self._known or self._known[name].fingerprint != fingerprint:
            self._known[name] = Known(fingerprint, digest_of(tensor))
        return self._known[name].digest


def _fingerprint(tensor: Tensor) -> list[int]:
    """Sums of its words times random factors. Integers keep it exact, and the factors see a swap."""
    if not tensor.numel():
        return []
    words = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if len(words) % 4 == words.storage_offset() % 4 == 0:
        words = words.view(torch.int32)
    factors = _factors(words.device)
    return torch.stack([(part * factors[: len(part)]).sum() for part in words.split(WORDS_AT_ONCE)]).tolist()


@cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (WORDS_AT_ONCE,), generator=generator, device=HOST).to(device)
