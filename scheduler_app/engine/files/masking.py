"""Keeps the values of `env` out of everything that is stored."""

import re
from collections.abc import Iterable

SHORTEST_SECRET = 8  # anything shorter also occurs by chance, and masking it would spoil what it is part of


def is_maskable(secret: str) -> bool:
    return len(secret.strip()) >= SHORTEST_SECRET


class Masker:
    """Stars out secrets in a stream of bytes, also where one spans two chunks. Lengths stay the same."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # A traceback shows a value as repr writes it.
        forms = {form for secret in secrets for form in (secret, secret.strip(), repr(secret)[1:-1])}
        forms = {form for form in forms if is_maskable(form)}
        self.secrets = sorted((form.encode(errors="replace") for form in forms), key=len, reverse=True)
        self.pattern = re.compile(b"|".join(map(re.escape, self.secrets)))
        self.held = b""
        self.found = 0

    def whole(self, text: str) -> str:
        return self._mask(text.encode()).decode() if self.secrets else text

    def next_chunk(self, chunk: bytes) -> bytes:
        """What is safe to pass on. An end that may be the start of a secret waits for more."""
        if not self.secrets:
            return chunk
        masked = self._mask(self.held + chunk)
        cut = self._start_of_open_end(masked)
        self.held = masked[cut:]
        return masked[:cut]

    def _start_of_open_end(self, data: bytes) -> int:
        longest = len(self.secrets[0])
        for start in range(max(0, len(data) - longest + 1), len(data)):
            if any(secret.startswith(data[start:]) for secret in self.secrets):
                return start
        return len(data)

    def flush(self) -> bytes:
        held = self.held
        self.held = b""
        return held

    def _mask(self, data: bytes) -> bytes:
        masked, count = self.pattern.subn(lambda match: b"*" * len(match[0]), data)
        self.found += count
        return masked
