"""Amounts, as every layer names them."""

GIB = 1 << 30


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    if count < 1024:
        return f"{count:.0f}B"
    for unit in ("KB", "MB", "GB", "TB"):  # noqa: B007
        count /= 1024
        if round(count, 1) < 1024:
            break
    return f"{count:.1f}{unit}"
