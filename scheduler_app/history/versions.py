"""Puts framework versions in order, so that an old batch can be imported after a newer one."""

import re

from packaging.version import InvalidVersion, Version

PARTS, DIGITS = 6, 14
STAGES = {"a": 1, "b": 2, "rc": 3}


def place_of(version: str) -> str:
    """Digits that sort as versions do. Empty for `develop`, a commit or a development build's 0.0.0."""
    version = version[:255]  # Python refuses to read a number of thousands of digits.
    try:
        parsed = Version(version)
    except InvalidVersion:
        if not (leading := re.match(r"v?\d+(\.\d+)+", version, re.ASCII)):
            return ""
        parsed = Version(leading[0])
    if not any(parsed.release):
        return ""
    if parsed.pre:
        stage = STAGES[parsed.pre[0]]
        count = parsed.pre[1]
    elif parsed.post is not None:
        stage, count = 5, parsed.post
    else:
        stage, count = (4, 0) if parsed.dev is None else (0, parsed.dev)
    release = (*parsed.release, *[0] * PARTS)[:PARTS]
    return "".join(f"{min(part, 10**DIGITS - 1):0{DIGITS}}" for part in (*release, stage, count))
