"""Seeded properties of our parsers: what was written is read back, and damage is refused in words.

Those of experiment files, frames and codecs are with their other tests.
"""

import csv
import io
import json
import tempfile
import zipfile
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dashboard.api.bodies import settings_from
from dashboard.forms import SubmitForm
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.listing import Entry, read_listing
from scheduler_app.errors import BadInput
from scheduler_app.history.index_files import Unreadable, lines_of, read_index
from scheduler_app.history.versions import place_of
from scheduler_app.management.flags import given_settings
from scheduler_app.spec.bundle import pack
from scheduler_app.spec.outline import read_outline
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.settings import Settings
from scheduler_app.text import WINDOWS_1252, decode, decode_leniently
from tests.history.logs import FIRST, second, third
from tests.spec.test_jobs import RICH

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)

OUTLINE = read_outline("job.py", {"job.py": RICH.encode()}.get)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
PIECES = st.sampled_from(
    [
        *"\n\0\t \"'\\#,;:=-.@/$%()[]{}09²é\ufeff",
        "1e999",
        "nan",
        "null",
        "\\ud800",
        "9" * 5000,
        "-o",
        "..",
        "[]",
    ]
)
WORDS = st.text("abcxyz", min_size=1, max_size=6)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | NUMBERS | st.text("a1é ,'\"\\[)\n", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
LOGINS = st.builds(
    SshLine,
    host=WORDS.map("{}.example.org".format) | st.ip_addresses().map(str),
    user=st.none() | WORDS,
    port=st.none() | st.integers(1, 65535),
    keys=st.lists(st.text("ab '\"#é,;", min_size=1).map("/keys/{}.pem".format), max_size=1).map(tuple),
)


def damaged(*samples):
    """One of `samples`, with a few stretches overwritten."""

    def damage(text, edits):
        for share, length, piece in edits:
            at = len(text) * share // 997
            text = text[:at] + piece + text[at + length :]
        return text

    edits = st.tuples(st.sampled_from(range(998)), st.integers(0, 4), PIECES)
    return st.builds(damage, st.sampled_from(samples), st.lists(edits, min_size=1, max_size=3))


def assert_storable(value):
    assert b"\\u0000" not in json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


def plan_or_refuse(outline, given):
    with suppress(BadInput):
        for run in make_plan(outline, given).runs:
            assert_storable([run.settings.model_dump(), run.params])


@seeded
@given(st.lists(st.text("a é€中😀\t")), ENCODINGS, LINE_ENDS)
def test_text_is_the_same_in_any_encoding(lines, encoding, end):
    assert decode(end.join(["#", *lines]).encode(encoding), "file") == "\n".join(["#", *lines])


@pytest.mark.parametrize("word", ["ÅÄÖ", "µ", "½×²", "naïve—“x”", "实验", "🚀🔥✨"])
def test_short_text_is_not_taken_for_another_encoding(word):
    for text in (f"job: {word}.py\n", f"job: {word}.py\n\n"):  # Only an even length could be UTF-16.
        assert decode(text.encode(), "file", WINDOWS_1252) == text
    assert decode("host,name\na,Müller\n".encode("cp1252"), "file", WINDOWS_1252).endswith("Müller\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_the_end_of_a_log_is_read_in_the_encoding_of_its_start(encoding):
    start = "\ufeffstep 1\n".encode(encoding)
    assert decode_leniently("Max= 5 µs\n".encode(encoding), start) == "Max= 5 µs\n"


def test_a_log_that_was_rotated_in_place_is_read():
    assert decode_leniently("Max= 5 µs\n".encode(), bytes(4)) == "Max= 5 µs\n"


@seeded
@given(LOGINS)
def test_an_ssh_line_is_read_back(line):
    assert SshLine.parse(f"{line} -L 8080:localhost:8080") == line


@seeded
@given(damaged("ssh -p 2222 -i /k -J a@b:22 -o Port=1 root@host", "ssh://me@[2001:db8::1]:22"))
def test_a_damaged_ssh_line_is_refused_or_keeps_its_meaning_when_stored(text):
    try:
        line = SshLine.parse(text)
    except BadInput:
        return
    assert SshLine.parse(str(line)) == line and "\0" not in str(line)


@seeded
@given(st.lists(LOGINS, min_size=1, max_size=3), st.sampled_from(",;\t"), ENCODINGS, LINE_ENDS)
def test_a_table_of_nodes_is_read_back(lines, delimiter, encoding, end):
    table = io.StringIO()
    rows = [
        ["Host", "User", "Port", "Key"],
        *([line.host, line.user, line.port, *line.keys] for line in lines),
    ]
    csv.writer(table, delimiter=delimiter, lineterminator=end).writerows(rows)
    assert read_listing(table.getvalue().encode(encoding), "list").entries == list(map(Entry, lines))


@seeded
@given(damaged("name,host,port,slots,key\na,b,22,2,/k\n", "ssh -p 22 a@b\nc\n").map(str.encode) | st.binary())
def test_a_damaged_list_of_nodes_is_read_or_refused_by_name(content):
    try:
        assert read_listing(content, "lab.csv").entries
    except BadInput as error:
        assert str(error).startswith("lab.csv")


@seeded
@given(st.floats(1e-9, 1e12), st.sampled_from([second, third]), LINE_ENDS)
def test_a_speed_is_read_back_from_a_log(speed, generation, end):
    text = generation(result=speed).replace("\n", end)
    assert read_index("case", lines_of(text)).measurements[0].value == speed


@seeded
@given(damaged(FIRST, second(), third(), third(index=3, result={"Framework_Total": 1.5})))
def test_a_damaged_log_is_skipped_or_gives_finite_figures(text):
    with suppress(Unreadable):
        index = read_index("net_speed_1gpus", lines_of(text))
        assert_storable(
            [index.model, [(measurement.value, measurement.unit) for measurement in index.measurements]]
        )


@seeded
@given(st.lists(st.tuples(*[st.integers(1, 10**6)] * 3), max_size=4), damaged("v2.10.0rc1+cu128"))
def test_versions_sort_by_their_numbers(versions, other):
    assert sorted(versions, key=lambda version: place_of(".".join(map(str, version)))) == sorted(versions)
    assert set(place_of(other)) <= set("0123456789")


@seeded
@given(LITERALS, ENCODINGS, LINE_ENDS)
def test_a_default_is_read_back_from_a_job(value, encoding, end):
    source = f"def make_model(extra={value!r}): ...{end}def make_data(): ...{end}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_bytes(source.encode(encoding))
        [parameter] = pack(Path(folder, "job.py"), Path(folder, "bundle")).outline.parameters
    assert parameter.default == value


@seeded
@given(damaged(RICH))
def test_a_damaged_job_is_read_or_refused_by_name(source):
    try:
        outline = read_outline("job.py", {"job.py": source.encode()}.get)
    except BadInput as error:
        assert str(error).startswith("job.py")
    else:
        assert_storable(outline.model_dump())


@seeded
@given(st.lists(st.tuples(st.sampled_from(range(300)), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_zip_is_refused_or_gives_the_same_code(edits):
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("top/job.py"), RICH, zipfile.ZIP_DEFLATED)
    raw = bytearray(saved.getvalue())
    for at, byte in edits:
        raw[at - 150] = byte  # its headers are at both ends
    with tempfile.TemporaryDirectory() as folder, suppress(BadInput):
        Path(folder, "job.zip").write_bytes(raw)
        assert pack(Path(folder, "job.zip"), Path(folder, "bundle")).outline == OUTLINE


@seeded
@given(st.lists(st.lists(LITERALS, max_size=2), min_size=1, max_size=3, unique_by=repr))
def test_swept_values_are_read_back_from_a_flag(values):
    flags = given_settings({"sweep": ["sizes=" + ", ".join(map(repr, values))]})
    assert [run.params["sizes"] for run in make_plan(OUTLINE, flags).runs] == values


@seeded
@given(st.integers(0, 999), st.integers(1, 999), st.integers(0, 5), st.integers(0, 9))
def test_a_range_holds_both_its_ends(low, step, steps, places):
    values = [Decimal(low + step * index).scaleb(-places) for index in range(steps + 1)]
    span = {"min": values[0], "max": values[-1], "step": Decimal(step).scaleb(-places)}
    runs = make_plan(OUTLINE, {"sweep": {"lr": {"range": {key: float(span[key]) for key in span}}}}).runs
    assert [run.settings.lr for run in runs] == list(map(float, values))


@seeded
@given(st.sampled_from(list(Settings.model_fields)), damaged("16GB", "$0.40", "1e-3", "a:max") | LITERALS)
def test_any_setting_is_read_or_refused(name, value):
    plan_or_refuse(OUTLINE, {name: value})


@seeded
@given(
    st.sampled_from([parameter.name for parameter in OUTLINE.parameters]),
    damaged("12", "'a'", "'\udcff'") | LITERALS,
)
def test_any_parameter_is_read_or_refused(name, value):
    plan_or_refuse(OUTLINE, {"params": {name: value}})
    plan_or_refuse(OUTLINE, {"sweep": {name: value}})


@seeded
@given(damaged('{"lr": 0.1, "name": "a", "params": {"name": "b", "sizes": ["c"]}, "sweep": {"seed": [1]}}'))
def test_damaged_settings_of_the_api_are_read_or_refused(text):
    with suppress(BadInput):
        plan_or_refuse(OUTLINE, settings_from(text))


@settings(seeded, max_examples=50)
@given(damaged("lr = 0.1, 0.01\nseed = 1..3 by 1"))
def test_a_damaged_sweep_on_the_form_is_read_or_refused(text):
    form = SubmitForm(OUTLINE, ["local"], None, {"sweep": text})
    if form.is_valid():
        plan_or_refuse(OUTLINE, form.given())
