import math
import struct

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from scheduler_app.protocol.codec import Codec
from scheduler_app.protocol.layout import Layout, TensorSpec
from scheduler_app.protocol.tensors import DTYPES, bytes_of

LOSSY = pytest.mark.parametrize("name", ["int8", "int4"])


def piece_of(count):
    return Layout([TensorSpec("w", "trainable", "float32", (count,))]).pieces[0]


def by_the_rule(block, largest):
    """One block, in plain Python."""
    (bits,) = struct.unpack("<I", struct.pack("<f", max(max(map(abs, block)) / largest, 2**-100)))
    (scale,) = struct.unpack("<f", struct.pack("<I", math.ceil(bits / 65536) * 65536))
    fp32 = lambda value: struct.unpack("<f", struct.pack("<f", value))[0]  # noqa: E731
    return [round(fp32(value / scale)) * scale for value in block]


@LOSSY
@pytest.mark.parametrize("magnitude", [1, 1e-20, 1e20, 0])
def test_the_codec_follows_its_rule(name, magnitude):
    values = torch.randn(4099, generator=torch.Generator().manual_seed(0)) * magnitude
    codec, piece = Codec(name), piece_of(4099)

    encoded = codec.encode(piece, values)

    assert len(encoded) == codec.size(piece) == 17 * (2 + {"int8": 256, "int4": 128}[name])
    largest = {"int8": 127, "int4": 7}[name]
    expected = [value for block in values.split(256) for value in by_the_rule(block.tolist(), largest)]
    assert codec.decode(piece, encoded).tolist() == expected


@LOSSY
def test_small_tensors_stay_exact(name):
    values, codec, piece = torch.randn(4095), Codec(name), piece_of(4095)

    assert torch.equal(codec.decode(piece, codec.encode(piece, values)), values)


@LOSSY
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_shows_after_decoding(name, bad):
    values, codec, piece = torch.ones(4096), Codec(name), piece_of(4096)
    values[300] = bad

    assert not codec.decode(piece, codec.encode(piece, values))[300].isfinite()


@pytest.mark.parametrize("name", ["none", "int8", "int4"])
@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(count=st.integers(1, 9000), noise=st.binary(min_size=1, max_size=64))
def test_any_bytes_of_the_right_size_decode_to_the_right_count(name, count, noise):
    codec, piece = Codec(name), piece_of(count)
    damaged = bytearray((noise * codec.size(piece))[: codec.size(piece)])

    decoded = codec.decode(piece, torch.frombuffer(damaged, dtype=torch.uint8))

    assert (decoded.shape, decoded.dtype) == ((count,), torch.float32)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_type_and_shape_goes_through_raw_bytes(shape, dtype):
    source = torch.arange(1, math.prod(shape) + 1).view(shape).to(dtype)
    target = torch.empty_like(source)

    bytes_of(target)[:] = bytes_of(source)

    assert target.tolist() == source.tolist()


def test_a_view_reaches_past_two_gibibytes():
    tensor = torch.empty(2**31 + 8, dtype=torch.uint8)  # only the page that is touched takes memory

    bytes_of(tensor)[-1] = 7

    assert (len(bytes_of(tensor)), tensor[-1].item()) == (2**31 + 8, 7)
