"""The first stop of each message: it reads the data that follows, and brings the base up to date.

That is all done beside the training, which then gets the message as a Delivery. Like protocol.py, this has no
thread, socket or tensor.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from scheduler_app.protocol import messages as m
from scheduler_app.worker.sync.weights import Source, Values, Weights


@dataclass(frozen=True)
class Delivery:
    message: m.ToWorker
    values: Values = None
    state: list[bytes] = field(default_factory=list)  # the parts of a script's

    @property
    def voids_base(self) -> bool:
        """Then nothing more may be received until the training has taken it."""
        return isinstance(self.message, m.Describe | m.Rejoin)


class Receiver:
    def __init__(self) -> None:
        self._spoiled: set[int] = set()  # fragments whose base does not have its digest
        self._held: list[m.ToWorker] = []  # until those have been sent again

    def take(
        self, message: m.ToWorker, source: Source, weights: Weights
    ) -> tuple[m.Synced | None, list[Delivery]]:
        """Returns the receipt to send, if any, and what the training is to get."""
        match message:
            case m.Base():
                matches = weights.receive_base(source, message)
                receipt = m.Synced(message.fragment, matches, was_lost=message.form == "lost")
                if not matches:
                    self._spoiled.add(message.fragment)
                    return receipt, []
                self._spoiled.discard(message.fragment)
                return receipt, [Delivery(message), *self._release(weights)]
            case m.Evaluate() | m.Exact() | m.Final() if message.size:
                return None, [Delivery(message, weights.receive_exact(source))]
            case m.Restore():
                return None, [Delivery(message, state=[_read(source, size) for size in message.sizes])]
            case m.Describe() | m.Rejoin():
                self._spoiled.clear()
                self._held.clear()
                return None, [Delivery(message)]
            case _:
                self._held.append(message)
                return None, self._release(weights)

    def _release(self, weights: Weights) -> list[Delivery]:
        if self._spoiled:
            return []
        released, self._held = self._held, []
        return [
            Delivery(message, weights.base_values() if isinstance(message, m.Evaluate) else None)
            for message in released
        ]


def _read(source: Source, size: int) -> bytes:
    data = bytearray(size)
    source.receive_into(memoryview(data))
    return bytes(data)
