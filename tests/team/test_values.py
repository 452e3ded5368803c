"""Values that SQLite takes, and that PostgreSQL's usual columns would refuse or change."""

import json
import math

import pytest
from django.apps import apps
from django.db import connection

from scheduler_app.models import JobRun, Node, Worker
from tests.dashboard.people import person, with_session
from tests.reports.stored import store_run
from tests.training import printed


def test_json_comes_back_as_written_and_can_still_be_searched(db):
    params = {"zebra": 1e-05, "a": 1e22, "b": 1.0, "nul": "\0", "half": "\ud800", "slash": "\\u0000"}
    run = store_run(params=params)
    assert json.dumps(JobRun.objects.get().params) == json.dumps(params)
    assert JobRun.objects.get(params__b=1.0) == run


def test_long_text_and_large_numbers_are_kept(db):
    given = {"rank": 2**40, "exit_code": -(2**62), "reason": "x" * 5000}
    Worker.objects.create(run=store_run(), **given)
    assert Worker.objects.filter(**given).values(*given).get() == given


def test_no_field_has_a_narrow_column():
    """A new field is one of scheduler_app.models.fields, or a 64-bit integer."""
    fields = [
        field for model in apps.get_app_config("scheduler_app").get_models() for field in model._meta.fields
    ]
    narrow = ("varchar", "jsonb", "smallint", "integer")
    assert [
        field for field in fields if not field.is_relation and field.db_type(connection).startswith(narrow)
    ] == []


def test_names_sort_as_in_python(db):
    names = ["b", "B", "a-2", "a1", "_z", "é"]
    Node.objects.bulk_create(Node(name=name) for name in names)
    assert [node.name for node in Node.objects.all()] == sorted(names)


@pytest.mark.parametrize("path", ["/?text=%00", "/?user=%00&project=%00", "/history/?job=%00"])
def test_a_nul_in_a_request_is_no_fault(db, path):
    assert with_session(person("viewer", "viewer")).get(path).status_code < 500


def test_a_job_may_print_a_nul_and_report_what_is_not_finite(train):
    job = """
        def evaluate(model):
            print("a\\0b")
            return {"nan": float("nan"), "low": float("-inf")}
    """
    run = train(job, nodes=1, rounds=1)
    assert (run.state, run.result) == ("FINISHED", {"nan": "NaN", "low": "-Infinity"})
    assert "a\ufffdb" in printed(run)
    stored = run.metrics.filter(name__startswith="eval/").values_list("name", "value")
    assert dict(stored) == {"eval/nan": None, "eval/low": -math.inf}
