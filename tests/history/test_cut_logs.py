import pytest

from scheduler_app.history.importing import import_logs
from scheduler_app.history.index_files import Unreadable, ends_within_a_line, lines_of, read_index
from scheduler_app.models.history import Case, Result, Series
from tests.history.logs import FIRST, second, write_batch
from tests.history.test_index_files import IPS, PEAK, USE

STEPS = "step 0, loss 2.302585, batch cost 0.20713 s\n" * 3


def first_figure(name, text):
    measurement = read_index(name, lines_of(text), last_is_open=ends_within_a_line(text)).measurements[0]
    return measurement.value, measurement.unit


def stored():
    return list(Result.objects.filter(series__checked=True).values_list("value", flat=True))


@pytest.mark.parametrize(
    ("name", "text", "right"),
    [
        ("CycleGAN_speed_1gpus", FIRST, (128, "examples/s")),
        ("toynet_speed_1gpus", FIRST, (0.25, "s/step")),
        ("toynet_speed_1gpus", second(), (160, "samples/s")),
        ("toynet_speed_1gpus", second(result="0.800"), (0.8, "samples/s")),
        ("toynet_speed_8gpus", USE + IPS, (165.36, "images/s")),
        ("toynet_mem_1gpus", second("mem", markers=PEAK), (7421, "MiB")),
        ("toynet_maxbs_1gpus", second("maxbs", markers="MAX_BATCH_SIZE=96"), (96, "count")),
    ],
    ids=range(7),
)
def test_a_log_cut_at_any_byte_gives_its_true_value_or_none(name, text, right):
    text = STEPS + text
    assert first_figure(name, text) == first_figure(name, text.rstrip()) == right
    for length in range(len(STEPS), len(text)):
        try:
            figure = first_figure(name, text[:length])
        except Unreadable as refusal:
            assert "cut short" in str(refusal), text[:length]
        else:
            summary_has_begun = "speed" in name and "average" in text[:length]
            assert figure == right or (figure[0] is None and not summary_has_begun), text[:length]


def test_a_run_with_no_warm_up_to_skip_is_whole():
    text = "average latency of 9 steps, skip 0 step:\n\tFPS: 80.000 samples/s\nFINAL_RESULT=80.000\n"
    assert first_figure("toynet_speed_1gpus", text) == (80, "samples/s")


@pytest.mark.parametrize(
    ("name", "whole", "cut_after", "value"),
    [
        ("toynet_speed_1gpus", STEPS + second(), STEPS, 160),
        ("toynet_speed_1gpus", second(), "FINAL_RESULT=160.000\n", 160),
        ("BERT_mem_1gpus", "Max= 7421\n", "Max= 74", 7421),
    ],
    ids=range(3),
)
def test_the_whole_file_replaces_a_cut_one_and_never_the_reverse(
    transactional_db, tmp_path, name, whole, cut_after, value
):
    cut = whole[: whole.index(cut_after) + len(cut_after)]
    folder = tmp_path / "log_1.9.0"
    import_logs(write_batch(folder, {name: cut}), {})
    start = Case.objects.get().log("index")

    imported = import_logs(write_batch(folder, {name: whole}), {})
    assert (stored(), imported.replaced, imported.regressions, start.exists()) == ([value], 1, [], False)
    assert not Series.objects.filter(results=None).exists()

    [(_, reason)] = import_logs(write_batch(folder, {name: cut}), {}).skipped
    assert "cut short" in reason and stored() == [value]


def test_another_version_device_or_appended_run_replaces_nothing(db, tmp_path):
    name = "toynet_speed_1gpus"
    import_logs(write_batch(tmp_path / "log_1.8.0", {name: STEPS}), {})
    import_logs(write_batch(tmp_path / "log_1.9.0", {name: STEPS}), {"device_type": "P40"})
    for text in (STEPS + second(), STEPS + second() + second(result="161.000")):
        import_logs(write_batch(tmp_path / "log_1.9.0", {name: text}), {})
    assert stored() == [None, None, 160, 161]


def test_a_last_number_with_no_line_end_is_cut_if_it_has_lost_digits(db, tmp_path):
    for version, text in enumerate(("Max= 7421\n", "Max= 742", "Max= 7430")):
        import_logs(write_batch(tmp_path / f"log_1.{version}", {"BERT_mem_1gpus": text}), {})
    assert stored() == [7421, 7430]
