import pytest

from scheduler_app.reports.figures.timeline import timeline_figure
from tests.reports.stored import add_event, add_round_events, store_run

pytestmark = pytest.mark.django_db


def traces(figure):
    return {trace.get("name"): trace for trace in figure["data"]}


def test_each_span_lies_in_its_lane_in_its_colour_under_its_rounds_heading():
    run = store_run()
    add_round_events(run, 0, at=0, seconds=10, error="<b>killed</b>")
    figure = timeline_figure(run, 8)
    drawn, axis = traces(figure), figure["layout"]["yaxis"]
    lanes = dict(zip(axis["tickvals"], axis["ticktext"], strict=True))
    kinds = ("push", "train", "pull", "aggregate", "failed")
    assert {kind: sorted({lanes[y] for y in drawn[kind]["y"]}) for kind in kinds} == {
        "push": ["scheduler", "worker 0", "worker 1"],
        "train": ["worker 0"],
        "pull": ["scheduler", "worker 0"],
        "aggregate": ["scheduler"],
        "failed": ["worker 1"],
    }
    colours = [drawn[kind]["marker"]["color"] for kind in kinds]
    assert colours == ["#3b82f6", "#22c55e", "#f97316", "#8b5cf6", "#ef4444"]
    assert drawn["rounds"]["hovertext"] == ["round 0 [1/2] 10.00s"]
    assert (drawn["train"]["base"], drawn["train"]["x"]) == ([0.01], [9.97])
    assert "&lt;b&gt;killed&lt;/b&gt;" in drawn["failed"]["hovertext"][0]
    assert "2.0KB" in drawn["push"]["hovertext"][0] and "|W| 1 · Δ 0.1" in drawn["aggregate"]["hovertext"][0]


@pytest.mark.parametrize(("first", "shown"), [(None, [7, 8, 9]), (2, [2, 3, 4]), (99, [7, 8, 9])])
def test_a_window_holds_just_its_rounds(first, shown):
    run = store_run()
    for number in range(10):
        add_round_events(run, number, at=number, seconds=1)
    headings = traces(timeline_figure(run, 3, first))["rounds"]["hovertext"]
    assert [int(text.split()[1]) for text in headings] == shown


def test_a_resume_hides_superseded_rounds_and_the_hour_in_between():
    run = store_run()
    add_event(run, "state", at=0, data={"state": "RUNNING"})
    add_round_events(run, 0, at=0, seconds=1)
    add_round_events(run, 1, at=1, seconds=1, superseded=True)
    add_event(run, "state", at=2, data={"state": "KILLED"})
    add_event(run, "state", at=3602, data={"state": "RUNNING"})
    add_round_events(run, 1, at=3614, seconds=2)
    figure = timeline_figure(run, 8)
    assert (traces(figure)["rounds"]["base"], traces(figure)["rounds"]["x"]) == ([0, 14], [1, 2])
    assert [(annotation["text"], annotation["x"]) for annotation in figure["layout"]["annotations"]] == [
        ("paused for 1h 00m", 2)
    ]
    alone = timeline_figure(run, 1)
    assert traces(alone)["rounds"]["base"] == [14], "its place does not depend on the rounds beside it"
    assert not alone["layout"].get("annotations")


def test_a_worker_lost_between_rounds_and_training_in_progress_both_show():
    run = store_run(state="RUNNING")
    add_round_events(run, 0, at=0, seconds=1)
    add_event(run, "lost", at=1.5, rank=1, error="link dropped", data={"output": "a\nbye"})
    add_event(run, "round_start", at=2, round=1)
    add_event(run, "push", at=2.1, round=1, rank=0, duration=0.1)
    drawn = traces(timeline_figure(run, 8))
    assert drawn["failed"]["hovertext"][0].endswith("link dropped<br>bye")
    assert drawn["train"]["base"][-1] == 2.1 and drawn["train"]["hovertext"][-1].startswith("training for")
