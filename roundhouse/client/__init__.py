"""Experiments from Python: `roundhouse.Client`, and the errors that it raises. It loads no Django."""

from roundhouse.client.errors import (
    BadInput,
    Forbidden,
    NotFinished,
    NotFound,
    RoundhouseError,
    ServerError,
    Unauthorized,
    Unreachable,
    WrongVersion,
)

__all__ = [
    "BadInput",
    "Forbidden",
    "NotFinished",
    "NotFound",
    "RoundhouseError",
    "ServerError",
    "Unauthorized",
    "Unreachable",
    "WrongVersion",
]
