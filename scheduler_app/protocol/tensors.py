"""Tensors as raw little-endian bytes, with no copy and no NumPy."""

from __future__ import annotations

import ctypes
import hashlib

import torch
from torch import Tensor

HOST = torch.device("cpu")  # always named, since a job may set torch's default device
DTYPES = {
    name: getattr(torch, name)
    for name in (
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    )
} | {name: getattr(torch, name) for name in ("complex64", "float8_e4m3fn", "float8_e5m2")}


def bytes_of(tensor: Tensor) -> memoryview:
    """The tensor's own memory if it is contiguous and on the CPU; otherwise that of a copy."""
    tensor = tensor.detach().cpu().contiguous()
    if not tensor.nbytes:
        return memoryview(bytearray())
    # Array types are cached by length, so one huge type stands for all and the view is cut to size.
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")[: tensor.nbytes]


class _Memory(ctypes.Array[ctypes.c_ubyte]):
    _type_ = ctypes.c_ubyte
    _length_ = 1 << 46
    owner: Tensor


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Unlike torch.equal, this finds NaN equal to itself."""
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (first, second)))


def digest_of(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(bytes_of(tensor))
    return digest.hexdigest()[:32]
