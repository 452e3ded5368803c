import random

import pytest

from scheduler_app.history.check import Value, judge
from scheduler_app.history.metrics import evaluation_direction, speed_direction
from scheduler_app.history.versions import place_of


def judged(new, earlier, *, higher=True, threshold=0.05, pinned=None):
    values = [given if isinstance(given, Value) else Value(given) for given in earlier]
    new = new if isinstance(new, Value) else Value(new)
    return judge(new, values, higher_is_better=higher, threshold=threshold, pinned=pinned)


def alarms(values, *, higher=True):
    """Of each value after the first, as they arrive."""
    earlier = [Value(values[0])]
    for value in values[1:]:
        earlier.append(Value(value, regression=judged(value, earlier, higher=higher).regression))
    return [result.regression for result in earlier[1:]]


def test_the_worked_example():
    judgement = judged(94, [100, 102, 98])
    assert (judgement.mean.base, judgement.mean.change, judgement.regression) == (100, -0.06, True)


@pytest.mark.parametrize(
    ("new", "higher", "regression", "improvement"),
    [
        (95, True, True, False),
        (95.01, True, False, False),
        (105, True, False, True),
        (105, False, True, False),
        (95, False, False, True),
    ],
)
def test_five_percent_the_wrong_way_alarms_and_the_right_way_does_not(new, higher, regression, improvement):
    judgement = judged(new, [100] * 5, higher=higher)
    assert (judgement.regression, judgement.improvement) == (regression, improvement)


def test_the_mean_is_of_the_five_newest():
    assert judged(100, [1, 10, 20, 30, 40, 50]).mean.base == 30


def test_a_slow_slide_is_caught_against_the_best():
    judgement = judged(95, [100, 99, 98, 97, 96])
    assert judgement.regression and judgement.standard.base == 100
    assert -judgement.mean.change < judgement.mean.threshold


def test_a_pinned_baseline_replaces_the_best_and_starts_the_mean():
    history = [100, 100, 100, 100, 70]
    assert judged(70, history).regression
    assert not judged(70, history, pinned=4).regression
    assert judged(66, history, pinned=4).regression


def test_the_threshold_can_be_set():
    assert not judged(92, [100] * 5, threshold=0.1).regression
    assert judged(98, [100] * 5, threshold=0.01).regression


def test_noise_widens_the_threshold_but_an_outlier_or_a_jump_does_not():
    assert not judged(88, [100, 112, 90, 107, 93, 109, 91, 100]).regression
    assert judged(94, [100, 101, 60, 100, 99, 100, 101, 100]).regression
    assert judged(122, [100, 101, 99, 100, 130, 131, 129, 130]).regression


def test_a_regression_that_lasts_never_comes_to_pass_for_noise():
    assert alarms([100, 102, 98, *[85] * 30]) == [False, False, *[True] * 30]


@pytest.mark.parametrize("higher", [True, False])
@pytest.mark.parametrize(
    "values", [[100, 92, 85, 85, 86], [100, 91, 91, 92, 91], [100, 94, 94, 94], [100, 92, 85, 79, 73]]
)
def test_a_first_drop_does_not_widen_the_threshold_for_the_next(values, higher):
    assert all(alarms([value if higher else 200 - value for value in values], higher=higher))


def test_an_uncertain_measurement_needs_a_larger_change():
    assert not judged(Value(80, 0.1), [100] * 5).regression
    assert not judged(80, [Value(100, 0.1)]).regression
    assert judged(Value(70, 0.1), [100] * 5).regression


def test_values_at_and_below_zero():
    assert judged(-110, [-100] * 3).regression
    assert judged(0, [0.9] * 3).regression
    assert judged(1, [0, 0]).mean is None


@pytest.mark.parametrize("seed", range(3))
def test_with_three_percent_noise_few_points_alarm_and_most_drops_do(seed):
    """Over whole series of 60, so their first points count too, which have no noise to go by."""
    chance, false, caught = random.Random(seed), [], []
    for _ in range(60):
        values = [chance.gauss(100, 3) for _ in range(60)]
        flags = alarms(values)
        earlier = [Value(value, regression=flag) for value, flag in zip(values, [False, *flags], strict=True)]
        false += flags
        caught += [judged(0.85 * values[n], earlier[:n]).regression for n in range(1, 60)]
    assert sum(false) / len(false) < 0.02
    assert sum(caught) / len(caught) >= 0.95


def test_direction_comes_from_the_unit():
    assert {speed_direction(unit) for unit in ("s/epoch", "s/step", "ms/batch", "Sec/Epoch", "s")} == {
        "lower"
    }
    rates = ("samples/s", "steps/s", "sequences/s", "epoch/s", "sentences/sec", "")
    assert {speed_direction(unit) for unit in rates} == {"higher"}


def test_an_evaluation_goes_by_best_or_by_its_name_and_is_never_guessed():
    names = ("accuracy", "top5", "val_loss", "top1_error", "sparsity")
    assert [evaluation_direction(name, None) for name in names] == ["higher", "higher", "lower", "lower", ""]
    assert evaluation_direction("sparsity", "sparsity:min") == "lower"
    assert evaluation_direction("entropy", "entropy:max") == "higher"
    for name in ("entropy", "eval/entropy"):  # the title of its curve, or the job's own name for it
        assert evaluation_direction(name, "eval/entropy:max") == "higher"


def test_versions_sort_as_versions():
    versions = [
        "0.0.0.20200801",
        "1.9",
        "v1.10.0",
        "2.0.0.dev3",
        "2.0.0rc1",
        "2.0",
        "2.0.post97",
        "2.1-gpu-x",
    ]
    assert sorted(set(map(place_of, versions))) == list(map(place_of, versions))
    assert {place_of(label) for label in ("", "develop", "0.0.0", "1a2f3c4")} == {""}
