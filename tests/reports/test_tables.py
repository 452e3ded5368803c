import csv
import io
import json
import math

import pytest

from scheduler_app.engine.machines import Facts, Gpu, Usage
from scheduler_app.models import JobRun, Node, Rental
from scheduler_app.reports import tables
from scheduler_app.reports.exports.json_document import experiment_document
from scheduler_app.reports.tables.table import csv_points
from scheduler_app.units import GIB
from tests.reports.stored import START, add_round, store, store_run, texts

pytestmark = pytest.mark.django_db

GPU = Gpu(
    index=0,
    uuid="GPU-0",
    name="RTX 4090",
    bus_id="00000000:01:00.0",
    utilization=80,
    memory_used=6 * GIB,
    memory_total=24 * GIB,
    power=301.4,
    power_limit=450,
)


def working(run, rank, node, gpus=(), **fields):
    usage = Usage(cpu=1.5, cpus=8, rss=2 * GIB, memory_total=32 * GIB, gpus=gpus).model_dump()
    uuids = [gpu.uuid for gpu in gpus]
    return run.workers.create(
        rank=rank, node_name=node, usage=usage, gpus=uuids, **{"state": "RUNNING"} | fields
    )


def test_the_monitor_adds_workers_up_but_counts_each_node_once():
    run = store_run(state="RUNNING", settings={"cpus": 2, "nodes": 3})
    working(run, 0, "a", state="FAILED")
    working(run, 0, "a", [GPU])
    working(run, 1, "a")
    working(run, 2, "b")
    store(state="FINISHED")
    total, first, second, _ = (list(row.values()) for row in texts(tables.monitor_table()))
    assert total == [run.label, "default", "● RUNNING", "4.5/16.0 |6.0", "6.0/64.0 |-", "0.8/1", "6.0/24.0"]
    assert first[0] == f"{run}.0"
    assert second[3:] == ["1.5/8.0 |2.0", "2.0/32.0 |-", "-", "-"]


def test_the_gpu_table_shows_figures_or_says_why_not():
    run = store_run(state="STARTING")
    runs = JobRun.named(run.label)
    assert tables.gpus_table(runs).empty == "No GPU figures yet: the workers are starting."
    runs.update(state="RUNNING")
    working(run, 0, "a")
    assert tables.gpus_table(runs).empty == f"Run {run} uses no GPU."
    working(run, 1, "a", [GPU])
    [row] = texts(tables.gpus_table(runs))
    assert list(row.values()) == [f"{run}.1", "RTX 4090", "80%", "6.0/24.0", "301/450W", "-", GPU.bus_id]
    runs.update(state="KILLED")
    table = tables.gpus_table(runs)
    assert (table.rows, table.empty) == ([], f"Run {run} is not running: it is KILLED.")


def test_the_nodes_table(django_assert_num_queries):
    facts = Facts(python="3.11", python_path="python", cpus=8, memory=32 * GIB, gpus=[GPU]).model_dump()
    busy = Node.objects.create(name="a", facts=facts, slots=2)
    Rental.objects.create(node=busy, hourly=0.4)
    Node.objects.create(name="b", facts=facts)
    Node.objects.create(name="c", problem="Connection refused")
    Node.objects.create(name="d", enabled=False)
    worker = working(store_run(state="RUNNING"), 0, "a", [GPU])
    busy.workers.add(worker)
    with django_assert_num_queries(3):
        a, b, c, d = (list(row.values()) for row in texts(tables.nodes_table()))
    assert a == ["a", "● BUSY", "1.5/8.0", "2.0/32.0", "1/1", "6.0/24.0", "$0.400/h", "1/2", "RTX 4090"]
    assert b[1:7] == ["✓ READY", "0.0/8.0", "0.0/32.0", "0/1", "0.0/24.0", "-"]
    assert (c[1], c[-1], d[1]) == ("✗ UNREACHABLE", "Connection refused", "○ DISABLED")


def test_the_workers_table_has_every_start_and_what_was_requested():
    run = store_run(settings={"cpus": 2, "mem": 4})
    working(run, 0, "a", state="FAILED", reason="died", message="killed by\nsignal 9", exit_code=-9)
    working(run, 0, "a", state="FINISHED")
    lost, second = texts(tables.workers_table(run))
    assert list(lost.values())[4:] == ["died", "killed by signal 9", "-9", "0", "2", "4"]
    assert (lost["JOB ID"], lost["STATE"], second["STATE"]) == (f"{run}.0", "✗ FAILED", "✓ FINISHED")


def test_a_shortened_summary_keeps_both_ends_and_the_total_of_all():
    run = store_run()
    for _ in range(9):
        add_round(run)
    rows = texts(tables.summary_table(run, most=3))
    assert [row["Round"] for row in rows] == ["0", "4", "8", "total"]
    heading, first, *_ = tables.to_csv(tables.summary_table(run)).splitlines()
    assert heading.endswith(",Loss,Workers total") and first.endswith(",2")
    assert list(rows[0].values()) == ["0", "2/2", "1.00s", "1.0KB", "512B", "8.75", "0.089", "2.21"]
    assert (rows[-1]["Time"], rows[-1]["Pushed"], rows[-1]["Pulled"]) == ("9.00s", "9.0KB", "4.5KB")


@pytest.mark.parametrize(
    "name", ["=cmd|' /C calc'!A0", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\x1b[0m=1", "\r=1"]
)
def test_no_csv_cell_is_a_formula(name):
    store(name=name, params={name: 1})
    [row] = csv.DictReader(io.StringIO(tables.to_csv(tables.experiments_table(tables.Listing(), long=True))))
    assert row["NAME"].startswith("'")
    assert row["PARAMS"].startswith("'")


def test_csv_numbers_stay_numbers():
    assert list(tables.csv_lines([[-0.123456789, None, math.nan, 'a,"b"']])) == [
        '-0.123456789,,NaN,"a,""b"""\r\n'
    ]


def test_points_are_written_as_any_other_csv_lines():
    lead, values = ("7.1", '=a,"b"\nc', 0), [-0.1, 1e-300, 2.0, math.nan, math.inf, -math.inf]
    lines = tables.csv_lines((*lead, step, value) for step, value in enumerate(values))
    assert csv_points(lead, range(len(values)), values) == "".join(lines)


def test_the_document_is_strict_json_in_a_constant_number_of_queries(django_assert_num_queries):
    experiment = store(
        {"params": {"hidden": 128}, "result": {"f1": "NaN"}}, {"state": "FAILED", "reason": "diverged"}, {}
    )
    add_round(experiment.runs.first(), loss=math.inf)
    with django_assert_num_queries(4):
        document = json.loads(json.dumps(experiment_document(experiment), allow_nan=False))
    first, second, _ = document["runs"]
    assert (document["id"], document["state"]) == (str(experiment.pk), "FINISHED")
    expected = {
        "id": f"{experiment}.1",
        "reason": None,
        "message": "",
        "params": {"hidden": 128},
        "result": {"f1": "NaN"},
        "cost_usd": 0.0,
    }
    assert {key: first[key] for key in expected} == expected
    assert first["rounds"] == [
        {
            "number": 0,
            "workers": 2,
            "survivors": 2,
            "samples": 100,
            "started_at": START,
            "seconds": 1.0,
            "pushed_bytes": 1024,
            "pulled_bytes": 512,
            "weight_norm": 8.75,
            "delta_norm": 0.089,
            "loss": "Infinity",
        }
    ]
    assert (second["reason"], second["rounds"]) == ("diverged", [])
