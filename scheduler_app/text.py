"""Turns a file that somebody saved into text, whichever editor, shell or spreadsheet saved it."""

import codecs
import math
import re

import charset_normalizer

from scheduler_app.errors import LineError

UNICODE = ["utf_8", "utf_16", "utf_32"]  # The last two match only after a byte-order mark.
SAMPLE_BYTES = 256
CODE_FENCE = re.compile(r"\A(\s*)```\w*[ \t]*\n(.*\n)```\s*\Z", re.DOTALL)


def encoding_of(raw: bytes) -> str:
    """One of Unicode's encodings, and UTF-8 where none fits.

    Our files are too short for the library's statistics, which take `name: ÅÄÖ` in UTF-8 for Chinese. So
    they judge only bytes with a zero among them, which may be UTF-16 without a mark.
    """
    has_zero = b"\0" in raw
    match = charset_normalizer.from_bytes(
        raw,
        cp_isolation=[*UNICODE, "utf_16_le", "utf_16_be"] if has_zero else UNICODE,
        steps=1,
        chunk_size=SAMPLE_BYTES if has_zero else 0,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else "utf_8"


def decode(raw: bytes, name: object, *, fallback: str | None = None) -> str:
    """Text with \\n for line ends. A file that is not Unicode is in the code page `fallback`, or refused."""
    try:
        return _tidy(raw.decode(encoding_of(raw)))
    except UnicodeDecodeError as error:
        if fallback:
            return _tidy(raw.removeprefix(codecs.BOM_UTF8).decode(fallback, errors="replace"))
        line = _tidy(raw[: error.start].decode()).count("\n") + 1
        raise LineError(name, line, "this is not UTF-8 text. Save the file as UTF-8.") from None


def decode_leniently(raw: bytes, start: bytes = b"") -> str:
    """For text of which only a part matters, so a stray byte becomes U+FFFD.

    Where `raw` is only the end of a file, `start` is its beginning, which shows the encoding.
    """
    sample = (start or raw)[:SAMPLE_BYTES]
    encoding = encoding_of(sample[: len(sample) // 4 * 4])  # A log may be cut inside a character.
    byte_order_mark = start[: len("".encode(encoding))]
    return _tidy((byte_order_mark + raw).decode(encoding, errors="replace"))


def unpasted(text: str) -> str:
    """Drops what comes along from a web page or a chat. Every line keeps its number."""
    return CODE_FENCE.sub(r"\1\n\2", re.sub("[\u200b\u2060\ufeff]", "", text))


def _tidy(text: str) -> str:
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
