"""Importing torch takes seconds, a good part of them in the garbage collector."""

import gc
import importlib
from functools import cache


@cache
def import_quickly(*modules: str) -> None:
    """Only the first call does anything. What is alive at that moment is never collected."""
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # or every full collection, and the exit, would walk it all again
        gc.enable()
