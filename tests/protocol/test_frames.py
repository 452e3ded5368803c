import asyncio
import io
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.description import check_description
from scheduler_app.engine.sessions.link import Link, read_untrusted
from scheduler_app.protocol import frames, messages
from scheduler_app.protocol.layout import Layout
from scheduler_app.spec.settings import Settings

PROPERTY = settings(max_examples=300, deadline=None, database=None)
Refusal = EOFError | frames.ProtocolError
PAYLOAD = bytes(range(200))
HEALTHY = b"".join(
    [
        messages.Printed("é\n").frame(),
        messages.Weights(200).frame(),
        frames.HEADER.pack(frames.DATA, 150) + PAYLOAD[:150],
        messages.Alive(0).frame(),
        frames.HEADER.pack(frames.DATA, 50) + PAYLOAD[150:],
    ]
)


class Recording:
    """A stream that hands over a few bytes at a time."""

    def __init__(self, content, step):
        self.file, self.step, self.largest_request = io.BytesIO(content), step, 0

    async def read(self, limit):
        self.largest_request = max(self.largest_request, limit)
        return self.file.read(min(limit, self.step))


async def read_weights(stream):
    link = Link(stream)
    try:
        reply = await link.receive()
        return b"".join([chunk async for chunk in link.data(getattr(reply, "size", 0))])
    except (EOFError, frames.ProtocolError) as error:
        return error


@pytest.mark.parametrize("step", [1, 7, 10_000])
async def test_data_arrives_whole_however_the_stream_is_cut_up(step):
    assert await read_weights(Recording(HEALTHY, step)) == PAYLOAD


async def test_a_stream_that_ends_at_any_byte_delivers_nothing():
    for end in range(len(HEALTHY)):
        assert isinstance(await read_weights(Recording(HEALTHY[:end], 64)), Refusal)


@seed(0)
@PROPERTY
@given(
    st.lists(st.tuples(st.integers(0, len(HEALTHY)), st.integers(0, 4), st.binary(max_size=4)), max_size=3)
)
def test_damaged_bytes_lose_the_worker_at_worst(edits):
    damaged = bytearray(HEALTHY)
    for at, removed, added in edits:
        damaged[at : at + removed] = added
    stream = Recording(bytes(damaged), 64)

    assert isinstance(asyncio.run(read_weights(stream)), bytes | Refusal)
    assert stream.largest_request <= 16 << 20


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner), max_leaves=4
)
TENSOR = {"name": "w", "role": "trainable", "dtype": "float32", "shape": [2, 3], "aliases": [], "digest": ""}
READY = {
    "type": "Ready",
    "pids": [1],
    "environment": {"python": "3", "torch": "2", "device": "cpu", "device_name": "x", "threads": 1},
    "dataset_size": None,
    "evaluates": True,
    "writes_files": False,
}


@seed(0)
@PROPERTY
@given(
    st.sampled_from([*TENSOR, *READY]),
    ANYTHING | st.lists(st.integers(0, 2**41), max_size=4) | st.sampled_from(["buffer", "int8", "\0\ud800"]),
)
def test_a_damaged_description_of_a_model_is_refused_or_harmless(field, value):
    message = READY | {field: value, "tensors": [TENSOR | {field: value}]}
    try:
        tensors = read_untrusted(json.dumps(message).encode()).tensors
        check_description(tensors, Settings())
    except (frames.ProtocolError, WorkerFailure):
        return
    layout = Layout(tensors)
    assert sum(piece.count for piece in layout.pieces) == layout.count > 0
    assert b"\0" not in layout.specs[0].name.encode()


@seed(0)
@settings(max_examples=30, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 65_535, 65_536, frames.CHUNK, frames.CHUNK + 1]), max_size=20))
def test_frames_carry_any_parts_in_order_within_the_limit(sizes):
    parts = [bytes([index]) * size for index, size in enumerate(sizes)]

    sent = [(frames.parse_header(header), bytes(body)) for header, body in frames.data_frames(parts)]

    assert all(header == (frames.DATA, len(body)) for header, body in sent)
    assert b"".join(body for _, body in sent) == b"".join(parts)
