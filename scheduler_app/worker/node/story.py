"""What a script has told its coordinator so far, for telling the next one."""

from __future__ import annotations

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import Bytes

# In the order in which they are told. Of most, only the latest matters.
KINDS = (
    m.Started,
    m.CannotGoOn,
    m.Collective,
    m.PastTraining,
    m.Ready,
    m.Planned,
    m.Result,
    m.Error,
    m.Exited,
)
BEFORE_READY = (m.Started, m.CannotGoOn, m.Collective, m.Planned)


class Story:
    def __init__(self) -> None:
        self._told: dict[type[m.Message], list[str]] = {}
        self._final_bytes_due: int | None = None

    def has(self, kind: type[m.Message]) -> bool:
        return kind in self._told

    @property
    def is_training(self) -> bool:
        return self.has(m.Ready) and not self.has(m.PastTraining)

    @property
    def messages(self) -> list[str]:
        return [message for kind in KINDS for message in self._told.get(kind, [])]

    @property
    def before_ready(self) -> list[str]:
        """For a script that is still training, which says itself that it is ready again."""
        return [message for kind in BEFORE_READY for message in self._told.get(kind, [])]

    def note(self, body: Bytes) -> bool:
        """Takes a message to the coordinator. False if it is no part of the story."""
        kind = next((kind for kind in KINDS if m.is_a(kind, body)), None)
        if kind is None or (kind is m.Result and self.is_training):  # a checkpoint has those
            return False
        message, earlier = bytes(body).decode(), self._told.get(kind, [])
        if kind is m.Result:
            self._told[kind] = [*earlier, message]
        elif kind is m.Collective:  # another worker may still wait for the one before
            self._told[kind] = [message, *earlier[:1]]
        else:
            self._told[kind] = [message]
        return True

    def note_incoming(self, kind: int, body: Bytes) -> None:
        """Takes each frame for the trainer. Training is over once the final weights have arrived whole."""
        if kind == frames.MESSAGE and m.is_a(m.Final, body):
            self._final_bytes_due = frames.parse_message(bytes(body))["size"]
        elif kind == frames.DATA and self._final_bytes_due:
            self._final_bytes_due -= len(body)
        if self._final_bytes_due == 0 and not self.has(m.PastTraining):
            self.note(body_of(m.PastTraining()))


def body_of(message: m.Message) -> bytes:
    return message.frame()[frames.HEADER.size :]


def framed(message: str) -> bytes:
    body = message.encode()
    return frames.HEADER.pack(frames.MESSAGE, len(body)) + body
