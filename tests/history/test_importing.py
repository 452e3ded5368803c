import json
import os
import shutil

import pytest

from scheduler_app.errors import BadInput
from scheduler_app.history import alerts, importing
from scheduler_app.history.importing import forget, import_logs
from scheduler_app.models import Batch, Case, Result, Series
from tests.history.logs import FIRST, second, third, write_batch
from tests.support import run_command

pytestmark = pytest.mark.django_db(transaction=True)


def only(imported):
    (result,) = imported.results
    return result


def test_a_value_is_no_part_of_its_own_base_and_the_newest_row_is(load):
    for speed in (100, 102, 98):
        assert not load(speed).regressions
    (regression,) = load(94).regressions
    assert regression.comparisons["mean"]["base"] == 100
    assert regression.comparisons["mean"]["change"] == -0.06


def test_the_first_value_is_the_best_without_anyone_saying_so(load):
    assert only(load(100)).comparisons == {}
    assert only(load(99)).comparisons["best"]["base"] == 100


@pytest.mark.parametrize("record", [{"index": 2}, {"UNIT": "s/epoch"}])
def test_more_memory_or_more_seconds_is_worse(load, record):
    outcomes = [only(load({"a": third(value, **record)})).verdict for value in (100, 100, 80, 120)]
    assert outcomes == ["", "", "improvement", "regression"]


def test_a_speed_below_one_is_a_speed(load):
    assert [only(load(speed)).verdict for speed in (0.5, 0.4)] == ["", "regression"]


def test_a_failure_joins_its_series_and_stays_out_of_the_base(load):
    load(100)
    failed = only(load({"toynet_speed_1gpus": "Segmentation fault\n"}))
    assert (failed.value, failed.verdict, failed.series.unit) == (None, "failed", "images/s")
    assert only(load(100)).comparisons["mean"]["base"] == 100
    assert Series.objects.count() == 1


@pytest.mark.parametrize(
    ("record", "facts"),
    [
        ({"UNIT": "steps/s"}, {}),
        ({"gpu_num": 8}, {}),
        ({"model_name": "other"}, {}),
        ({}, {"device_type": "P40"}),
        ({}, {"cuda": "9.0"}),
        ({}, {"implement_type": "dynamic_graph"}),
    ],
)
def test_only_its_own_series_counts(load, record, facts):
    load(100)
    assert only(load({"a": third(10, **record)}, **facts)).comparisons == {}
    assert load(10, commit="abc", image="new").regressions


def test_use_is_recorded_and_never_checked(load):
    load({"a": third(markers="AVG_GPU_USE=90")})
    imported = load({"a": third(markers="AVG_GPU_USE=9")})
    assert [result.value for result in imported.results] == [1210.5, 9] and not imported.regressions


def test_an_older_version_is_compared_with_those_before_it(load):
    load(100, framework="1.9")
    load(200, framework="1.11")
    assert only(load(100, framework="1.10")).comparisons["best"]["base"] == 100
    assert only(load(200, framework="develop")).comparisons["best"]["base"] == 200
    assert [result.case.environment["framework"] for result in Result.objects.all()] == [
        "1.9",
        "1.10",
        "1.11",
        "develop",
    ]


def test_a_side_branch_is_checked_against_the_main_one_and_leaves_it_alone(load):
    load(100, branch="develop")
    assert load(70, branch="slow-idea").regressions
    assert only(load(150, branch="fast-idea")).verdict == "improvement"
    assert {comparison["base"] for comparison in only(load(100, branch="develop")).comparisons.values()} == {
        100
    }


def test_importing_twice_adds_nothing_also_from_a_copy_saved_on_windows(tmp_path):
    files = {"a_speed_1gpus": FIRST, "b": second(), "c": third(0)}
    folder = write_batch(tmp_path / "one", files)
    copy = write_batch(tmp_path / "two", {name: text.replace("\n", "\r\n") for name, text in files.items()})
    assert len(import_logs(folder, {}).results) == 5
    for again in (folder, copy, folder / "index"):
        imported = import_logs(again, {})
        assert (imported.results, imported.known) == ([], 3)
    assert (Result.objects.count(), Batch.objects.count()) == (5, 1)
    assert len(import_logs(folder, {"framework": "2.0"}).results) == 5


def test_an_archive_is_read_in_the_order_of_its_versions(tmp_path):
    files = {f"log_1.{minor}/index/deep/a": third(speed) for minor, speed in ((10, 80), (8, 100), (9, 101))}
    files["1.10/dynamic_graph/index/a"] = third(10)
    imported = import_logs(write_batch(tmp_path, files), {})
    assert [regression.case.name for regression in imported.regressions] == ["log_1.10/index/deep/a"]
    assert Case.objects.get(results__value=10).environment == {
        "framework": "1.10",
        "implement_type": "dynamic_graph",
    }


def test_bad_files_are_named_and_the_rest_imported(tmp_path):
    folder = write_batch(tmp_path / "batch", {"cut": third()[:-9], "good": third(), ".DS_Store": b"\0"})
    os.mkfifo(folder / "index" / "pipe")
    (folder / "index" / "dangling").symlink_to("nowhere")
    (tmp_path / "private").write_text(third())
    (folder / "index" / "outside").symlink_to(tmp_path / "private")
    (folder / "index" / os.fsdecode(b"odd\xff_mem_1gpus")).write_text("Max= 5")
    imported = import_logs(folder, {})
    assert [result.value for result in imported.results] == [1210.5, 5]
    reasons = dict(imported.skipped)
    assert reasons.keys() == {"cut", "pipe", "dangling", "outside"}
    assert "cut short" in reasons["cut"] and "No such file" in reasons["dangling"]


def test_logs_are_kept_but_only_from_inside_the_batch(tmp_path):
    paths = {"log_with_profiler": "/x/../../private", "profiler_path": "/a/b/timeline"}
    files = {"a": third(**paths), "train_log/toynet_1_1_sp": "step 1", "profiler_log/timeline": "{}"}
    folder = write_batch(tmp_path / "batch", files)
    (tmp_path / "private").write_text("secret")
    (folder / "train_log" / "private").symlink_to(tmp_path / "private")
    case = only(import_logs(folder, {})).case
    shutil.rmtree(folder)
    kept = {kind: case.log(kind).read_text() for kind in case.logs}
    assert kept == {"index": files["a"], "training": "step 1", "profiler": "{}"}

    forget(case.batch)
    assert not case.batch.folder.exists() and not Series.objects.exists()


def test_a_huge_file_is_read_from_its_end(load, monkeypatch):
    monkeypatch.setattr(importing, "READ_BYTES", 1001)
    text = "step\n" * 1000 + third()
    assert [result.value for result in load({"a": text, "b": text.encode("utf-16")}).results] == [1210.5] * 2


def test_an_import_cut_short_goes_on_and_sends_one_message(tmp_path, monkeypatch, hook):
    folder = write_batch(tmp_path, {name: third(0, model_name=name) for name in "abc"})
    record = importing.record

    def record_once(batch, entries):
        if Case.objects.exists():
            alerts.announce()  # as a scheduler might, meanwhile
            raise KeyboardInterrupt
        return record(batch, entries)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(importing, "AT_ONCE", 2)
        patch.setattr(importing, "record", record_once)
        import_logs(folder, {})
    assert Case.objects.count() == 2
    assert run_command("import_logs", folder, env={"ROUNDHOUSE_NOTIFY_WEBHOOK": hook.url}).returncode == 0
    assert [call["counts"] for call in hook.calls] == [{"regressions": 0, "failed": 3}]


@pytest.mark.parametrize(
    ("name", "words"), [("missing", "does not exist"), ("file", "is a file"), ("empty", "no index")]
)
def test_a_wrong_folder_is_refused(tmp_path, name, words):
    (tmp_path / "file").touch()
    (tmp_path / "empty" / "index").mkdir(parents=True)
    with pytest.raises(BadInput, match=words):
        import_logs(tmp_path / name, {})
    assert not Batch.objects.exists()


def test_the_command_prints_json_and_its_check_fails_until_the_alert_is_dismissed(load, tmp_path):
    load(100, device_type="V100")
    folder = write_batch(tmp_path / "new", {"a": third(80), "b_mem_4gpus": "error", "c": ""})
    command = ("import_logs", folder, "--framework-version", "2.0", "--device-type", "V100", "--check")
    done = run_command(*command, "--json")
    document = json.loads(done.stdout)
    slow = {"file": "a", "model": "toynet", "machine_type": "ONE_GPU", "metric": "speed", "value": 80}
    slow |= {"unit": "images/s", "failed": False}
    failed = {
        "file": "b_mem_4gpus",
        "model": "b",
        "machine_type": "FOUR_GPU",
        "metric": "memory",
        "value": None,
    }
    assert done.returncode == 1
    assert document["results"] == [slow, failed | {"unit": "MiB", "failed": True}]
    assert document["skipped"] == [{"file": "c", "reason": "It is empty."}]
    (regression,) = document["regressions"]
    assert regression.items() >= (slow | {"base": 100, "change": -0.2, "against": "mean"}).items()

    again = run_command(*command)
    assert again.returncode == 1
    assert "-20.0% from the recent mean of 100" in again.stdout and "framework 1.1 → 2.0" in again.stdout
    Result.objects.alerts().update(dismissed=True)
    assert run_command(*command).returncode == 0


def test_a_check_that_could_read_nothing_does_not_pass(tmp_path):
    done = run_command("import_logs", write_batch(tmp_path, {"a": ""}), "--check")
    assert done.returncode == 1 and "nothing was checked" in done.stderr


def test_a_crashed_case_joins_the_series_of_those_imported_with_it(tmp_path):
    write_batch(tmp_path / "1.0", {"CycleGAN_speed_1gpus": FIRST})
    write_batch(tmp_path / "1.1", {"CycleGAN_speed_1gpus": "Segmentation fault\n"})

    done = run_command("import_logs", tmp_path)

    assert Result.objects.count() == 2, done.stderr
    assert Series.objects.get().unit == "examples/s"


@pytest.mark.parametrize("develop", ["log_develop", "develop/static_graph"])
def test_a_develop_folder_is_named_so_and_goes_after_the_releases(transactional_db, tmp_path, develop):
    for version, speed in (("develop", 70), ("1.8.0", 100), ("1.10.0", 101)):
        write_batch(tmp_path / develop.replace("develop", version), {"toynet_speed_1gpus": third(speed)})

    imported = import_logs(tmp_path, {})

    assert [result.case.environment["framework"] for result in Result.objects.all()] == [
        "1.8.0",
        "1.10.0",
        "develop",
    ]
    assert [regression.value for regression in imported.regressions] == [70]
    assert import_logs(tmp_path, {}).known == 3


def test_develop_cases_that_were_stored_without_a_version_are_not_imported_again(transactional_db, tmp_path):
    unnamed = write_batch(tmp_path / "logs", {"toynet_speed_1gpus": third()})
    import_logs(unnamed, {})
    assert import_logs(unnamed.rename(tmp_path / "log_develop"), {}).known == 1
