"""Tensors as raw little-endian bytes, with no copy and no NumPy."""

from __future__ import annotations

import ctypes
import hashlib

import torch
from torch import Tensor

HOST = torch.device("cpu")  # always named, since a job may set torch's default device
# The types that can be stored, and what safetensors calls them.
DTYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
DTYPES = {name: getattr(torch, name) for name in DTYPE_CODES}


def bytes_of(tensor: Tensor) -> memoryview:
    """The tensor's own memory if it is contiguous and on the CPU; otherwise that of a copy."""
    tensor = tensor.detach().cpu().contiguous()
    if not tensor.nbytes:
        return memoryview(bytearray())
    if not tensor.data_ptr():  # reading there would end the process
        raise TypeError(f"A {type(tensor).__name__} has no memory of its own. Use a plain tensor.")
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
