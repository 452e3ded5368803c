"""Reads one index file of PaddlePaddle's benchmark system: the console output of one case.

Generation 1 has no JSON, and is known by its file name. Generation 2 has marker lines and then JSON with a
text `index`. Generation 3 has a number there, and its result inside the JSON. Files of those two often lack
their JSON line. They are then told by their headings and markers, and known by their file name too.

Without that line nothing marks a file's end, so a file may be cut short. Each generation prints a summary
with the warm-up before its real one, and only what stands under the real heading is a result.
"""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scheduler_app.errors import RoundhouseError
from scheduler_app.history.metrics import Measurement, speed_direction
from scheduler_app.models.history import Better
from scheduler_app.reports.formats import ESCAPES, one_line

NAME = re.compile(r"(.+)_(speed|mem|maxbs)_(\d{1,4})gpus?(\d+p)?(?:\.log|\.txt)?", re.I | re.A)
# Other frameworks' files have names such as det_boxnet_sp_bs2_fp32_1_speed.
OTHER_FRAMEWORK = re.compile(r"_(sp|mp)_.*_(\d{1,4})_speed", re.A)
HEADING = re.compile(r"\baverage [\w ]{1,40} of \d+ steps?, skip \d+ step")
FIRST_HEADING = re.compile(r"(\baverage .*\)|\bskip \d+ steps?):$")
WARM_UP = re.compile(r"\(origin result\)|\bskip 0 step")
WHOLE_UNIT = re.compile(r"(?!m?s(ec)?/s$).+/(s|sec|step|epoch|batch|iter)")
WHOLE_RESULT = re.compile(r".*\.\d{3}|-?(inf|nan)")
NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.I | re.A)
MARKER = re.compile(r"(FINAL_RESULT|AVG_[CG]PU_USE|MAX_GPU_MEMORY_USE|MAX_BATCH_SIZE) ?= ?(\S*)")
AVERAGE = re.compile(r"\b(Avg|FPS): ?(\S+) ?([^\s,]*)")
RECORD = re.compile(r'^[^{]*\{.*"(index|speed_unit)" ?:|\{"(log_file|model_name)"')
CASE_KEY = re.compile(r'"(model_name|log_file|gpu_num)"')
PEAK = re.compile(r"(?:\bMax ?=|\bmaxbs is|\bmaxbs running) ?(\S{0,99})$")
CRASH = re.compile(r"error|exit|fail|kill|abort|signal|fault|out of memory|\boom\b", re.I)

MACHINES = {0: "UNKNOWN", 1: "ONE_GPU", 4: "FOUR_GPU", 8: "MULTI_GPU", 16: "16_THREADS", 24: "24_THREADS"}
KINDS = {"1": "speed", "2": "mem", "3": "profiler", "6": "maxbs"}
# Other models report their speed after `Avg:`.
FPS_MODELS = ("deeplab_v3+", "cyclegan", "mask_rcnn", "se-resnext50", "yolov3")
PROFILER_CHECKED = ("Framework_Total", "GpuMemcpy_Total")
PROFILER_PARTS = (
    *PROFILER_CHECKED,
    *("Framework_Ratio", "ComputationTime_Total", "GpuMemcpy_Ratio"),
    *("GpuMemcpyAsync_Total", "GpuMemcpySync_Total"),
)
LOG_KEYS = {"training": "log_file", "profiled": "log_with_profiler", "profiler": "profiler_path"}


class Average(NamedTuple):
    written: str | None
    unit: str


NO_AVERAGE = Average(None, "")


class Unreadable(RoundhouseError):
    """Says why a file is skipped. `pieces` are of the line at fault."""

    def __init__(self, cause: str, *pieces: str) -> None:
        super().__init__(cause)
        self.pieces = pieces

    def within(self, text: str) -> "Unreadable":
        """Adds the line number: that of the last line of `text` that holds the most pieces."""
        lines = map(_plain, ESCAPES.sub("", text).split("\n")) if self.pieces else ()
        held = ((sum(piece in line for piece in self.pieces), number) for number, line in enumerate(lines, 1))
        count, number = max(held, default=(0, 0))
        return Unreadable(f"Line {number}: {self}") if count else self


class CutShort(Unreadable):
    def __init__(self, sign: str, *pieces: str) -> None:
        super().__init__(f"It is cut short: {sign}. Import the whole file.", *pieces)


@dataclass(frozen=True)
class IndexFile:
    model: str
    machine_type: str
    measurements: list[Measurement]
    multi_process: bool = False
    logs: dict[str, str] = field(default_factory=dict)  # These are base names, by the kind of log.
    may_lack_digits: bool = False  # It ends with a whole number and no line end, as an editor may leave it.


def lines_of(text: str) -> list[str]:
    """Drops colours and extra spaces, so that the same log always gives the same lines."""
    if _is_binary(text):
        raise Unreadable("It is not text. If it is compressed, unpack it.")
    return list(filter(None, map(_plain, ESCAPES.sub("", text).splitlines())))


def _is_binary(text: str) -> bool:
    """Nearly any bytes pass for UTF-16, but then hardly any of the characters are ASCII."""
    broken = text.count("\0") + text.count("\ufffd")
    in_ascii = len(text.encode("ascii", "ignore"))
    return broken > len(text) / 10 or in_ascii < len(text) / 20


def _plain(line: str) -> str:
    return " ".join(line.replace("\0", "").split())


def ends_within_a_line(text: str) -> bool:
    return bool(_plain(re.split(r"[\r\n]", ESCAPES.sub("", text[-1000:]))[-1]))


def read_index(name: str, lines: list[str], *, last_is_open: bool = False) -> IndexFile:
    """`last_is_open` says that the last line has no line end."""
    if not lines:
        raise Unreadable("It is empty.")
    markers = {found[1]: found[2] for line in lines if "=" in line and (found := MARKER.search(line))}
    records = (line for line in reversed(lines) if RECORD.search(line))
    # A job may print an "index" of its own.
    if record := next((line for line in records if line == lines[-1] or CASE_KEY.search(line)), None):
        return _with_record(name, lines, markers, _parse_record(record))
    if lines[-1].startswith('{"'):
        raise Unreadable("It does not end with a JSON record that has an index. It may be cut short.")
    return _without_record(name, lines, markers, last_is_open=last_is_open)


def _without_record(name: str, lines: list[str], markers: dict[str, str], *, last_is_open: bool) -> IndexFile:
    if not (named := NAME.fullmatch(name)):
        raise Unreadable("It has no JSON record, and its name is not like MODEL_speed_1gpus.")
    model = _label(named[1])
    kind = named[2].lower()
    multi_process = bool(named[4])
    headings = [number for number, line in enumerate(lines) if "average" in line and HEADING.search(line)]
    if last_is_open:
        _check_open_line(kind, lines[-1])
    if markers or (headings and kind == "speed"):
        measurements = _later_generation(kind, lines[headings[-1] if headings else 0 :], markers)
    else:
        measurements = [_first_generation(model, kind, lines[-10:])]
    if last_is_open and measurements[0].failure and not _tells_of_failure(lines[-10:]):
        raise CutShort("it ends within a line, before any result", lines[-1])
    machine_type = _machine_type(int(named[3]), multi_process)
    may_lack_digits = last_is_open and kind != "speed" and not markers and lines[-1][-1].isdigit()
    return IndexFile(model, machine_type, measurements, multi_process, may_lack_digits=may_lack_digits)


def _check_open_line(kind: str, line: str) -> None:
    if marker := MARKER.search(line):
        is_whole = marker[1] == "FINAL_RESULT" and (kind != "speed" or WHOLE_RESULT.fullmatch(marker[2]))
    elif kind == "speed" and (average := AVERAGE.search(line)):
        is_whole = WHOLE_UNIT.fullmatch(average[3])
    else:
        is_whole = True
    if not is_whole:
        raise CutShort("it ends within a number or its unit", line)


def _tells_of_failure(lines: list[str]) -> bool:
    return any(CRASH.search(line) or "FINAL_RESULT=" in line or "-inf" in line for line in lines)


def _check_summary(summary: list[str], wanted: str) -> None:
    """`summary` begins with its heading."""
    if WARM_UP.search(summary[0]):
        raise CutShort("its last summary is the one with the warm-up", summary[0])
    if wanted not in _averages(summary):
        raise CutShort(f"its last summary has no {wanted}: line", summary[0])


def _first_generation(model: str, kind: str, last: list[str]) -> Measurement:
    if kind == "speed":
        headings = [number for number, line in enumerate(last) if FIRST_HEADING.search(line)]
        summary = last[headings[-1] if headings else 0 :]
        averages = _averages(summary)
        wanted = "FPS" if model.lower() in FPS_MODELS or averages.keys() == {"FPS"} else "Avg"
        if headings and (averages or _averages(last) or len(summary) == 1):
            _check_summary(summary, wanted)
        written, unit = averages.get(wanted, NO_AVERAGE)
        return _speed(_number(written, f"{wanted}:"), unit)
    marked = [found[1] for line in last if (found := PEAK.search(line))]
    word = marked[-1] if marked else "" if CRASH.search(last[-1]) else last[-1].split()[-1]
    value = _number(word, "The last word") if word[:1].isdigit() and marked else _whole(word)
    return _memory(value) if kind == "mem" else _max_batch(value)


def _later_generation(kind: str, summary: list[str], markers: dict[str, str]) -> list[Measurement]:
    """`summary` begins at the last heading. Its `FPS:` is the total; `Avg:` is one card's, or a latency."""
    if kind != "speed":
        return _measurements(summary, markers, {"index": kind})
    averages = _averages(summary)
    total = _number(averages.get("FPS", NO_AVERAGE).written, "FPS:")
    if "FINAL_RESULT" in markers and not (total and _number(markers["FINAL_RESULT"], "FINAL_RESULT")):
        # Either nothing was measured, or this model prints no `FPS:`.
        return _measurements(summary, markers, {"index": kind})
    if "FINAL_RESULT" not in markers and (averages or HEADING.search(summary[0])):
        _check_summary(summary, "FPS")
    return _measurements(summary, markers, {"index": 1, "FINAL_RESULT": total})


def _parse_record(line: str) -> dict[str, Any]:
    try:
        record, _ = json.JSONDecoder().raw_decode(line, line.index("{"))
    except (ValueError, RecursionError):
        raise Unreadable("Its JSON record is broken or cut short.", line) from None
    if "index" not in record:
        raise Unreadable("Its JSON record has no index, so it is of none of the three generations.", line)
    return record


def _with_record(name: str, lines: list[str], markers: dict[str, str], record: dict[str, Any]) -> IndexFile:
    named = NAME.fullmatch(name)
    model = record.get("model_name") or (named and named[1])
    named_cards, named_mp = _machine_in(name)
    cards = _whole(str(record.get("gpu_num") or 0))
    # A failed case reports no cards, so its file's name has to tell.
    cards = named_cards if cards == 0 else cards
    if not isinstance(model, str) or not _label(model):
        raise Unreadable("Its JSON record has no model_name.")
    measurements = _measurements(lines, markers, record)
    if cards is None or not (cards or measurements[0].failure):
        raise Unreadable("Its JSON record has no whole number as gpu_num.")
    multi_process = record["run_mode"] == "mp" if record.get("run_mode") else named_mp
    paths = {kind: record.get(key) for kind, key in LOG_KEYS.items()}
    logs = {kind: re.split(r"[/\\]", path)[-1] for kind, path in paths.items() if isinstance(path, str)}
    return IndexFile(_label(model), _machine_type(cards, multi_process), measurements, multi_process, logs)


def _machine_in(name: str) -> tuple[int, bool]:
    """The cards that a file's name gives, or 0, and whether each has a process of its own."""
    if named := NAME.fullmatch(name):
        return int(named[3]), bool(named[4])
    other = OTHER_FRAMEWORK.search(name)
    return (int(other[2]), other[1] == "mp") if other else (0, False)


def _measurements(lines: list[str], markers: dict[str, str], record: dict[str, Any]) -> list[Measurement]:
    index = str(record["index"]).lower()
    kind = KINDS.get(index, index)
    third = index in KINDS
    flagged = str(record.get("JOB_FAIL_FLAG") or 0).lower() not in ("0", "0.0", "false")
    failure = "Its JOB_FAIL_FLAG is set." if flagged else ""

    def value_of(marker: str, *, in_record: bool = False) -> float | None:
        if flagged:
            return None
        if in_record and "FINAL_RESULT" in record:
            return _number(record["FINAL_RESULT"], "FINAL_RESULT")
        return _number(markers.get(marker), marker)

    if kind == "mem":
        return [
            _memory(
                value_of("MAX_GPU_MEMORY_USE", in_record=third and "MAX_GPU_MEMORY_USE" not in markers),
                failure,
            )
        ]
    if kind == "maxbs":
        return [_max_batch(value_of("MAX_BATCH_SIZE"), failure)]
    if kind == "profiler":
        return _profiler(record.get("FINAL_RESULT"), failure)
    if kind != "speed":
        raise Unreadable(f"Its index is {one_line(index):.40}, and not 1, 2, 3, 6, speed, mem or maxbs.")

    unit = record.get("UNIT") if isinstance(record.get("UNIT"), str) else ""
    unit = one_line(unit or "") or _averages(lines).get("FPS", NO_AVERAGE).unit
    speed = _speed(value_of("FINAL_RESULT", in_record=third), unit, failure)
    if speed.value is None:  # The memory and GPU use of a crashed case mean nothing.
        return [speed]
    # These figures are optional, so a garbled one must not make the speed unreadable.
    extras = {name: float(text) for name, text in markers.items() if NUMBER.fullmatch(text)}
    memory = _memory(extras.get("MAX_GPU_MEMORY_USE"))
    uses = [
        Measurement(metric, extras[marker], "%", Better.HIGHER, checked=False)
        for metric, marker in (("cpu_use", "AVG_CPU_USE"), ("gpu_use", "AVG_GPU_USE"))
        if 0 <= extras.get(marker, -1) < math.inf
    ]
    return [speed, *([memory] if third and memory.value else []), *uses]


def _profiler(summary: Any, failure: str) -> list[Measurement]:
    if summary and not isinstance(summary, dict) and not failure:
        raise Unreadable("Its index is 3, but its FINAL_RESULT is not a profiler summary.")
    parts = (
        {} if failure or not summary else {name: _number(summary.get(name), name) for name in PROFILER_PARTS}
    )
    measurements = [
        Measurement(
            f"profiler/{name}",
            value,
            "%" if name.endswith("Ratio") else "",
            Better.LOWER,
            checked=name in PROFILER_CHECKED,
        )
        for name, value in parts.items()
        if value is not None and 0 < value < math.inf
    ]
    return measurements or [_positive(f"profiler/{PROFILER_CHECKED[0]}", None, "", Better.LOWER, failure)]


def _speed(value: float | None, unit: str, failure: str = "") -> Measurement:
    return _positive("speed", value, one_line(unit)[:40], speed_direction(unit), failure)


def _memory(value: float | None, failure: str = "") -> Measurement:
    return _positive("memory", value, "MiB", Better.LOWER, failure)


def _max_batch(value: float | None, failure: str = "") -> Measurement:
    return _positive("max_batch", value, "count", Better.HIGHER, failure)


def _positive(metric: str, value: float | None, unit: str, better: Better, failure: str) -> Measurement:
    if value is not None and 0 < value < math.inf:
        return Measurement(metric, value, unit, better)
    failure = failure or ("It reports no value." if value is None else f"It reports {value:g}.")
    return Measurement(metric, None, unit, better, failure=failure)


def _averages(lines: list[str]) -> dict[str, Average]:
    """The last value and unit after `Avg:` and after `FPS:`, which are those without the warm-up."""
    matches = (AVERAGE.search(line) for line in lines if "Avg:" in line or "FPS:" in line)
    return {found[1]: Average(found[2].rstrip(","), found[3]) for found in matches if found}


def _number(written: Any, where: str) -> float | None:
    if written is None or not (text := str(written).strip()):
        return None
    if not NUMBER.fullmatch(text):
        raise Unreadable(f"{where} is {one_line(text):.40}, which is not a number like 1210.5.", where, text)
    return float(text)


def _whole(word: str) -> int | None:
    return int(word) if word.isascii() and word.isdigit() and len(word) < 16 else None


def _machine_type(cards: int, multi_process: bool) -> str:
    return "MULTI_GPU_MULTI_PROCESS" if cards == 8 and multi_process else MACHINES.get(cards, f"{cards}_GPUS")


def _label(text: str) -> str:
    return one_line(text)[:255]
