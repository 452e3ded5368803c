import math
import unicodedata
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_app.reports import formats


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (None, "-"),
        (0, "0B"),
        (1023, "1023B"),
        (409_293, "399.7KB"),
        (2**20 - 1, "1.0MB"),
        (2**51, "2048.0TB"),
    ],
)
def test_sizes_are_1024_based(count, text):
    assert formats.size(count) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.004, "0.004s"), (4.59, "4.59s"), (59.999, "1m 00s"), (3725, "1h 02m"), (273_600, "3d 4h")],
)
def test_durations(seconds, text):
    assert formats.duration(seconds) == text


@pytest.mark.parametrize(("seconds", "text"), [(-5, "0s"), (59, "59s"), (3599, "59m"), (90_000, "1d")])
def test_ages(seconds, text):
    now = datetime.now(UTC)
    assert formats.age(now - timedelta(seconds=seconds), now) == text


def test_pairs_are_sorted_with_five_significant_digits():
    values = {"z": 0.123456789, "n": 1234567, "a": math.nan, "i": -math.inf, "l": [1, "x"], "o": None}
    assert formats.pairs(values) == 'a=NaN, i=-Infinity, l=[1, "x"], n=1234567, o=None, z=0.12346'


def test_plain_keeps_the_text_and_the_last_state_of_a_redrawn_line():
    text = "\x1b[1;31mred\x1b[0m\ttab\r\n 10%\r 99%\r\n\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\"
    assert formats.plain(text) == "red\ttab\n 99%\nlink"


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.sampled_from("\x1b[]\\P;0m\x07\x08\x9b\r\n\ta") | st.characters()))
def test_no_control_code_survives(text):
    assert {c for c in formats.plain(text) if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}
    assert not any(unicodedata.category(c) == "Cc" for c in formats.one_line(text))


def test_the_gist_of_a_traceback_is_its_exception():
    message = 'Traceback (most recent call last):\n  File "job.py", line 3\n    f()\nKeyError: 3\nA long note'
    assert formats.gist(message) == "KeyError: 3"
    assert formats.gist("two\nlines") == "two lines"
