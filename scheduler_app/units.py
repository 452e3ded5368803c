"""Amounts, as every layer names them."""

GIB = 1 << 30


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
