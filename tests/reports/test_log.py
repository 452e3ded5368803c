import pytest

from scheduler_app.models import Event
from scheduler_app.reports.run.clock import Clock
from scheduler_app.reports.text.event_log import event_line, log_lines
from scheduler_app.reports.text.gantt import gantt
from tests.reports.stored import HARMLESS, HOSTILE, add_round_events, store_run


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"kind": "round_start", "round": 4, "data": {"workers": 3}}, "──── round 4 start (3 workers) ────"),
        ({"kind": "push", "rank": 0, "bytes": 1258291, "duration": 0.004}, "push   node=0  1.2MB  0.004s"),
        (
            {"kind": "train", "rank": 0, "duration": 0.905, "data": {"steps": 50, "loss": 0.4119}},
            "train  node=0  50 steps  loss=0.412  0.905s",
        ),
        (
            {"kind": "train", "rank": 0, "data": {"steps": 1, "loss": "NaN"}},
            "train  node=0  1 step  loss=NaN",
        ),
        (
            {"kind": "train", "rank": 0, "data": {"steps": 2, "loss": 3e-7}},
            "train  node=0  2 steps  loss=3.00e-07",
        ),
        (
            {"kind": "train", "rank": 2, "error": "killed by signal 9"},
            "train  node=2  FAILED: killed by signal 9",
        ),
        (
            {
                "kind": "aggregate",
                "duration": 0.002,
                "data": {"workers": 2, "weight_norm": 11.2, "delta_norm": 0.3104},
            },
            "agg    2 workers  |W|=11.20  Δ=0.3104  0.002s",
        ),
        (
            {"kind": "round_end", "round": 4, "duration": 0.95, "data": {"workers": 3, "survivors": 2}},
            "──── round 4 end (2/3 survived, 0.95s) ────",
        ),
        ({"kind": "evaluate", "round": 4, "data": {"metrics": {"f1": "NaN"}}}, "eval   round 4  f1=NaN"),
        ({"kind": "note", "data": {"text": "careful", "warning": True}}, "warn   careful"),
    ],
)
def test_each_event_is_one_line(fields, line):
    assert event_line(Event(time=102.1, **fields), Clock(100)) == f"[   2.10s] {line}"


def test_a_nodes_error_cannot_forge_a_line_or_drive_the_terminal():
    line = event_line(Event(kind="lost", time=0, rank=1, error=f"{HOSTILE}\n[ 1.00s] forged"), Clock(0))
    assert HARMLESS in line
    assert line.isprintable()


def drawn(run, width):
    return ["".join(text for text, _ in line) for line in gantt(run, width)]


@pytest.mark.parametrize("width", [30, 80, 200])
def test_the_gantt_fills_the_width_and_marks_the_shortest_spans(db, width):
    run = store_run()
    add_round_events(run, 0, at=0, seconds=4.59)
    heading, scheduler, first, second, _, legend = drawn(run, width)
    assert heading == "round 0 [2/2] 4.59s"
    assert scheduler.split() == ["scheduler", "▒", "░▓"]
    assert len(scheduler) == width
    assert first.split() == ["worker", "0", "▒" + "█" * (width - 13) + "░"]
    assert second == first.replace("0", "1")
    assert legend.split() == ["▒", "push", "█", "train", "░", "pull", "▓", "aggregate", "✗", "dead"]


def test_the_gantt_shows_when_and_why_a_worker_died(db):
    run = store_run()
    add_round_events(run, 0, at=0, seconds=1, error="killed by signal 9")
    lines = drawn(run, 51)
    assert lines[0] == "round 0 [1/2] 1.00s"
    assert lines[3:5] == ["worker 1   ▒" + "█" * 19 + "✗", "✗ worker 1: killed by signal 9"]


def test_superseded_rounds_are_in_the_log_but_not_in_the_gantt(db):
    run = store_run()
    add_round_events(run, 0, at=0, seconds=1, superseded=True)
    add_round_events(run, 0, at=5, seconds=2)
    assert [line for line in drawn(run, 80) if line.startswith("round")] == ["round 0 [2/2] 2.00s"]
    assert [line for line in log_lines(run) if "start" in line] == [
        "[   0.00s] ──── round 0 start (2 workers) ────  (superseded)",
        "[   5.00s] ──── round 0 start (2 workers) ────",
    ]
