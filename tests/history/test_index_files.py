import pytest

from scheduler_app.history.index_files import Unreadable, ends_within_a_line, lines_of, read_index
from scheduler_app.text import decode_leniently
from tests.history.logs import FIRST, second, third

USE = "AVG_GPU_USE=91.40\nAVG_CPU_USE=212.75\n"
USES = {"cpu_use": (212.75, "%"), "gpu_use": (91.4, "%")}
PEAK = "MAX_GPU_MEMORY_USE= 7421"
SUMMARY = {"Framework_Total": 12.5, "Framework_Ratio": 20, "GpuMemcpy_Total": "3.5"}
IPS = """\
average ips of 90 steps, skip 0 step:
\tAvg: 19.000 images/s
\tFPS: 152.000 images/s
average ips of 90 steps, skip 4 steps:
\tAvg: 20.670 images/s
\tFPS: 165.360 images/s
"""


def without_record(text):
    return text.rpartition("{")[0]


GOOD = [
    ("toynet_speed_8gpus", IPS + "cleaning up\n" * 20, {"speed": (165.36, "images/s")}),
    (
        "toynet_speed_8gpus",
        f"{USE}{PEAK}\n{IPS}",
        {"speed": (165.36, "images/s"), "memory": (7421, "MiB"), **USES},
    ),
    (
        "toynet_speed_1gpus",
        "average latency of 9 steps, skip 5 steps:\n\tAvg: 0.2 s/step\n\tFPS: 160 samples/s",
        {"speed": (160, "samples/s")},
    ),
    ("toynet_speed_1gpus", without_record(second()), {"speed": (160, "samples/s"), **USES}),
    ("toynet_mem_1gpus", without_record(second("mem", markers=PEAK)), {"memory": (7421, "MiB")}),
    ("toynet_maxbs_1gpus", f"MAX_BATCH_SIZE=96\n{IPS}", {"max_batch": (96, "count")}),
    ("CycleGAN_speed_1gpus", FIRST, {"speed": (128, "examples/s")}),
    ("DeepLab_V3+_speed_1gpus", FIRST, {"speed": (128, "examples/s")}),
    ("toy_net-2_speed_1gpus", FIRST, {"speed": (0.25, "s/step")}),
    ("BERT_speed_1gpus", "skip 2 steps:\n\tAvg: 3.100 steps/s\n", {"speed": (3.1, "steps/s")}),
    ("BERT_mem_1gpus", "starting\nMax= 7421\n", {"memory": (7421, "MiB")}),
    ("BERT_mem_1gpus", "Max= 7421\nKilled the sampler 4711\n", {"memory": (7421, "MiB")}),
    ("BERT_mem_1gpus", "peak 7421\n", {"memory": (7421, "MiB")}),
    ("BERT_maxbs_1gpus", '{"lr": 0.1}\nmaxbs is 96\n', {"max_batch": (96, "count")}),
    ("any", second(), {"speed": (160, "samples/s"), **USES}),
    ("any", second("mem", markers=PEAK), {"memory": (7421, "MiB")}),
    ("any", second("maxbs", markers="MAX_BATCH_SIZE=96"), {"max_batch": (96, "count")}),
    ("any", third(markers=USE + PEAK), {"speed": (1210.5, "images/s"), "memory": (7421, "MiB"), **USES}),
    ("any", third("0.8", markers="\tFPS: 0.8 steps/s", UNIT=None), {"speed": (0.8, "steps/s")}),
    ("any", third(markers="AVG_GPU_USE=-nan\nMAX_GPU_MEMORY_USE= "), {"speed": (1210.5, "images/s")}),
    ("any", third() + "cleaning up\n", {"speed": (1210.5, "images/s")}),
    ("any", third(0, markers=PEAK, index=2), {"memory": (7421, "MiB")}),
    ("BERT_maxbs_1gpus", 'config: {"index": "train.idx"}\nmaxbs is 96\n', {"max_batch": (96, "count")}),
    ("any", third(7421, index=2), {"memory": (7421, "MiB")}),
    ("any", third(0, markers="MAX_BATCH_SIZE=96", index=6), {"max_batch": (96, "count")}),
    (
        "any",
        third(SUMMARY, index=3),
        {
            "profiler/Framework_Total": (12.5, ""),
            "profiler/Framework_Ratio": (20, "%"),
            "profiler/GpuMemcpy_Total": (3.5, ""),
        },
    ),
]
SAVED_AS = {
    "as it is": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "trailing blank lines": lambda text: (text + " \n" * 20).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "colours": lambda text: "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in text.split("\n")).encode(),
    "another encoding above": lambda text: (
        "训练开始 loading the data set and the model, please wait\n".encode("gbk") * 2
        + b"step 1 of 200\n" * 20
        + text.encode()
    ),
}


def read(name, content):
    text = decode_leniently(content) if isinstance(content, bytes) else content
    return read_index(name, lines_of(text), last_is_open=ends_within_a_line(text))


@pytest.mark.parametrize(("name", "text", "values"), GOOD, ids=range(len(GOOD)))
def test_each_generation_gives_its_values_however_it_was_saved(name, text, values):
    for way, save in SAVED_AS.items():
        assert {
            measurement.metric: (measurement.value, measurement.unit)
            for measurement in read(name, save(text)).measurements
        } == values, way


@pytest.mark.parametrize(
    ("name", "text", "model", "machine"),
    [
        ("SE-ResNeXt50_bs_32_speed_4gpus", FIRST, "SE-ResNeXt50_bs_32", "FOUR_GPU"),
        ("a_mem_b_speed_8gpus", FIRST, "a_mem_b", "MULTI_GPU"),
        ("a_speed_8gpus8p", FIRST, "a", "MULTI_GPU_MULTI_PROCESS"),
        ("a_speed_8gpus", second(gpu_num=8, run_mode="mp"), "toynet", "MULTI_GPU_MULTI_PROCESS"),
        ("a_speed_8gpus8p", third(gpu_num=8), "toynet", "MULTI_GPU"),
        ("a_mem_8gpus", third(), "toynet", "ONE_GPU"),
        ("any", third(gpu_num="16"), "toynet", "16_THREADS"),
        ("any", third(gpu_num=2), "toynet", "2_GPUS"),
        ("seg_masknet_sp_bs2_fp32_1_speed", third(0, gpu_num=0, run_mode=""), "toynet", "ONE_GPU"),
        ("vid_mp_bs4_fp16_8_speed", third(0, gpu_num="0", run_mode=""), "toynet", "MULTI_GPU_MULTI_PROCESS"),
        ("any", third(0, gpu_num=0), "toynet", "UNKNOWN"),
    ],
    ids=range(11),
)
def test_the_record_beats_the_name(name, text, model, machine):
    index = read(name, text)
    assert (index.model, index.machine_type) == (model, machine)


FAILED = [
    ("a_speed_1gpus", without_record(second(result="0.000")), "speed"),
    ("a_speed_1gpus", f"Segmentation fault\n{USE}", "speed"),
    ("a_speed_1gpus", "Traceback (most recent call last):\nEnforceNotMet\n", "speed"),
    ("a_speed_1gpus", "\tAvg: -inf s/step\n", "speed"),
    ("a_speed_1gpus", FIRST + "a crash\n" * 10, "speed"),
    ("a_maxbs_1gpus", "maxbs running error\n", "max_batch"),
    ("a_mem_1gpus", "exit code 137\n", "memory"),
    ("a_mem_1gpus", "Max= \n", "memory"),
    ("any", second(result="0.000"), "speed"),
    ("any", second("mem"), "memory"),
    ("any", second("maxbs", markers="MAX_BATCH_SIZE=0"), "max_batch"),
    ("any", third(0, markers=USE + PEAK), "speed"),
    ("any", third(float("nan")), "speed"),
    ("any", third(1200, JOB_FAIL_FLAG=1), "speed"),
    ("any", third({}, index=3), "profiler/Framework_Total"),
]


@pytest.mark.parametrize(("name", "text", "metric"), FAILED, ids=range(len(FAILED)))
def test_a_failed_case_has_no_value(name, text, metric):
    (measurement,) = read(name, text).measurements
    assert (measurement.metric, measurement.value) == (metric, None) and measurement.failure


UNREADABLE = [
    ("a_speed_1gpus", " \n", "empty"),
    ("a_speed_1gpus", bytes(range(256)) * 4, "not text"),
    ("notes.txt", FIRST, "its name"),
    ("a_speed_1gpus", third()[:-30], "cut short"),
    ("a_speed_1gpus", IPS.rpartition("FPS")[0], "cut short"),
    ("a_speed_1gpus", IPS.replace("165.360", "165,360"), "FPS: is 165,360"),
    ("any", third(gpu_num=0), "gpu_num"),
    ("a_speed_1gpus", FIRST.replace("0.250", "0,250"), "Avg: is 0,250"),
    ("a_mem_1gpus", "Max= 7,421\n", "is 7,421"),
    ("any", third("fast"), "FINAL_RESULT is fast"),
    ("any", third([1]), "not a number"),
    ("any", third(index=9), "index is 9"),
    ("any", third(model_name=None), "model_name"),
    ("any", third(gpu_num="many"), "gpu_num"),
    ("any", '{"model_name": "a", "ips": 5, "speed_unit": "images/s"}', "no index"),
    ("any", '{"index": ' + "[" * 100_000, "broken"),
]


@pytest.mark.parametrize(("name", "content", "reason"), UNREADABLE, ids=range(len(UNREADABLE)))
def test_a_bad_file_says_what_is_wrong(name, content, reason):
    with pytest.raises(Unreadable, match=reason):
        read(name, content)


def test_a_garbled_number_is_named_by_its_line():
    text = FIRST.replace("0.250", "0,250")
    with pytest.raises(Unreadable) as refusal:
        read("a_speed_1gpus", text)
    assert str(refusal.value.within(text)).startswith("Line 12: Avg: is 0,250")


def test_the_size_that_ran_out_of_memory_is_not_the_largest_that_fits():
    [measurement] = read("BERT_maxbs_1gpus", "out of memory at batch 128\n").measurements
    assert measurement.value is None
