"""Turns a file that somebody saved into text, whichever editor, shell or spreadsheet saved it."""

import codecs
import re

from scheduler_app.errors import LineError

BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
SNIFFED_BYTES = 256
CODE_FENCE = re.compile(r"\A(\s*)```\w*[ \t]*\n(.*\n)```\s*\Z", re.DOTALL)


def encoding_of(start: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero in every other byte of its ASCII.
    even, odd = start[:SNIFFED_BYTES:2], start[1:SNIFFED_BYTES:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) - others.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8"


def decode(raw: bytes, name: object, *, fallback: str | None = None) -> str:
    """Text with \\n for line ends. A code page cannot be told from the bytes, so only `fallback` is tried."""
    encoding = encoding_of(raw)
    try:
        return _tidy(raw.decode(encoding))
    except UnicodeDecodeError as error:
        if fallback and encoding == "utf-8":
            return _tidy(raw.removeprefix(codecs.BOM_UTF8).decode(fallback, errors="replace"))
        line = decode_leniently(raw[: error.start], encoding).count("\n") + 1
        raise LineError(name, line, f"this is not {encoding.upper()} text. Save the file as UTF-8.") from None


def decode_leniently(raw: bytes, encoding: str | None = None) -> str:
    """For text of which only a part matters: a stray byte becomes U+FFFD."""
    return _tidy(raw.decode(encoding or encoding_of(raw), errors="replace"))


def unpasted(text: str) -> str:
    """Without what comes along from a web page or a chat. Every line keeps its number."""
    return CODE_FENCE.sub(r"\1\n\2", re.sub("[\u200b\u2060\ufeff]", "", text))


def _tidy(text: str) -> str:
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
