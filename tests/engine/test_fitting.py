"""The length of rounds, against a model of a link whose stages each take one fragment at a time."""

import pytest

from scheduler_app.engine.core.fitting import Fitting, Stages, Stopwatch, fitted_steps
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.schedule import Length, Schedule
from scheduler_app.engine.policy import most_fragments
from scheduler_app.protocol.fragments import count_fragments
from scheduler_app.spec.settings import Settings

STEP_SECONDS = 0.1


def run_over(link, first_steps, intervals=1600):
    """For each interval: the length of its round, the delay of its merge, and how long it waited."""
    length = Length(rounds=1, local_steps=first_steps, steps=10**9, fits_link=True)
    schedule, stopwatch = Schedule(length, Progress(), 16), Stopwatch()
    planned, merges, under_way, record = [], [], [], []
    sent = arrived = merged = delivered = 0.0
    for number in range(intervals):
        while under_way and under_way[0][0] <= sent:
            at, back = under_way.pop(0)
            schedule.fit(0, stopwatch.deliver(0, back, at), {0: 1 / STEP_SECONDS})
        while len(planned) < number + schedule.lookahead:
            planned.append(schedule.next_interval())
        waited = max(0.0, merges[-schedule.lookahead] - sent) if len(merges) >= schedule.lookahead else 0.0
        sent += waited + planned[number].steps * STEP_SECONDS
        arrived = max(sent, arrived) + link.up
        stopwatch.begin_merge(planned[number], sent, arrived, max(arrived, merged))
        merged = max(arrived, merged) + link.merge
        stopwatch.end_merge(merged)
        delivered = max(merged, delivered) + link.down
        merges.append(merged)
        under_way.append((delivered, number))
        record.append((schedule.local_steps, delivered - sent, waited))
    return record


@pytest.mark.parametrize("first_steps", [16, 2000])
@pytest.mark.parametrize(
    ("link", "steps"),
    [
        (Stages(0.5, 0.05, 0.5), 88),  # both ways are nearly full all the time
        (Stages(0.4, 0.01, 2.0), 352),  # a home line, whose slow way sets the length
        (Stages(0.25, 0.25, 0.25), 60),  # a merge must be back within an eighth of a round
        (Stages(0.001, 0.001, 0.001), 16),  # each fragment needs a step
    ],
)
def test_rounds_settle_at_the_shortest_that_keeps_the_link_free_of_a_queue(link, steps, first_steps):
    lengths, delays, waits = zip(*run_over(link, first_steps)[800:], strict=True)

    assert len(set(lengths)) == 1 and lengths[0] == pytest.approx(steps, abs=1)
    assert max(delays) <= sum(link) + STEP_SECONDS and not any(waits)


def test_a_merge_of_the_whole_model_is_not_taken_for_one_fragment_and_nor_is_the_wait_behind_it():
    schedule, stopwatch = Schedule(Length(rounds=9, local_steps=16), Progress(), 16), Stopwatch()
    meeting = schedule.meeting(1, in_place_of=schedule.next_interval(), is_last=False)
    after = schedule.next_interval()

    stopwatch.begin_merge(meeting, sent_at=0, arrived_at=16, now=16)
    stopwatch.end_merge(17)
    stopwatch.begin_merge(after, sent_at=1, arrived_at=17, now=17)
    stopwatch.end_merge(17.5)

    assert not any(stopwatch.deliver(0, meeting.number, now) for now in range(18, 34))
    assert stopwatch.deliver(0, after.number, 34) == Stages(1, 0.5, 1)


@pytest.mark.parametrize(("local_steps", "most"), [(None, 16), (3, 3), (16, 8), (36, 12), (100, 16)])
def test_short_rounds_of_a_fixed_length_leave_a_slower_worker_a_step_for_each_fragment(local_steps, most):
    assert most_fragments(Settings(overlap="on", steps=1000, local_steps=local_steps)) == most


def test_the_hook_is_not_called_upon_too_often_by_fast_steps():
    assert fitted_steps(Stages(0.001, 0.001, 0.001), 8, steps_per_second=1000) == 400


def test_one_odd_timing_changes_no_round_and_a_new_length_is_told_once_a_round():
    fitting = Fitting(keeps_step=False)
    quick, slow = Stages(0.25, 0.5, 0.25), Stages(1.0, 1.0, 1.0)

    told = [fitting.take(0, quick, {0: speed}, 2, in_round=0) for speed in (100, 100, 100, 900, 100)]
    assert fitting.steps == 200 and "now 200 steps" in told[0] and not any(told[1:])
    assert not any(fitting.take(0, slow, {0: 100}, 2, in_round=0) for _ in range(9))
    assert "now 600 steps" in fitting.take(0, slow, {0: 100}, 2, in_round=1)


def test_a_worker_that_no_longer_trains_does_not_set_the_length():
    fitting = Fitting(keeps_step=False)

    fitting.take(1, Stages(1.0, 1.0, 8.0), {0: 10, 1: 10}, 8, in_round=0)
    assert fitting.steps == 800
    fitting.take(0, Stages(1.0, 1.0, 1.0), {0: 10}, 8, in_round=0)
    assert fitting.steps == 240


@pytest.mark.parametrize(
    ("keeps_step", "speeds", "steps"),
    [(False, (2, 2), 16), (False, (2, 1), 32), (False, (2, 0.1), 48), (True, (20, 10), 30)],
)
def test_a_slower_worker_has_a_step_for_each_fragment_or_sets_the_pace(keeps_step, speeds, steps):
    fitting = Fitting(keeps_step=keeps_step)

    fitting.take(0, Stages(0.125, 0.125, 0.125), dict(enumerate(speeds)), 16, in_round=0)

    assert fitting.steps == steps


@pytest.mark.parametrize(
    ("values", "most", "fragments"),
    [(10, 16, 1), (20_000, 16, 4), (500_000, 16, 8), (800_000, 16, 12), (10**8, 16, 16), (10**8, 8, 8)],
)
def test_only_a_large_model_travels_in_more_than_eight_fragments(values, most, fragments):
    assert count_fragments(values, most) == fragments
