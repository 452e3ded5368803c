"""Turns a file that somebody saved into text, whichever editor, shell or spreadsheet saved it."""

import codecs
import re
from json import detect_encoding  # JSON's rule, which is YAML's too: UTF-8, -16 or -32, by the first 4 bytes

from scheduler_app.errors import LineError

START_BYTES = 4
WINDOWS_1252 = "windows-1252"  # as `errors`: a byte that is no UTF-8 means what Excel means by it
CODE_FENCE = re.compile(r"\A(\s*)```\w*[ \t]*\n(.*\n)```\s*\Z", re.DOTALL)


def decode(raw: bytes, name: object, errors: str = "strict") -> str:
    """Text with \\n for line ends. `errors` is as for `bytes.decode`."""
    try:
        return _tidy(raw.decode(detect_encoding(raw), errors))
    except UnicodeDecodeError as error:
        readable = error.object[: error.start].decode(error.encoding)
        line = _tidy(readable).count("\n") + 1
        raise LineError(name, line, "this is not UTF-8 text. Save the file as UTF-8.") from None


def decode_leniently(raw: bytes, start: bytes = b"") -> str:
    """For text of which only a part matters, so a stray byte becomes U+FFFD.

    Where `raw` is only the end of a file, `start` is its beginning, which shows the encoding.
    """
    first = (start or raw)[:START_BYTES]
    encoding = detect_encoding(first) if any(first) else "utf-8"  # A log rotated in place starts with zeros.
    byte_order_mark = start[: len("".encode(encoding))]
    return _tidy((byte_order_mark + raw).decode(encoding, "replace"))


def is_utf8(raw: bytes) -> bool:
    """Whether it starts as UTF-8 does, rather than as UTF-16 or UTF-32."""
    return detect_encoding(raw) in ("utf-8", "utf-8-sig")


def unpasted(text: str) -> str:
    """Drops what comes along from a web page or a chat. Every line keeps its number."""
    visible = re.sub("[\u200b\u2060\ufeff]", "", text)
    return CODE_FENCE.sub(r"\1\n\2", visible)


def _tidy(text: str) -> str:
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.end]
    return stray.decode("cp1252", "replace"), error.end


codecs.register_error(WINDOWS_1252, _as_windows_1252)
