import json

import pytest
from django.db import connection

from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun
from scheduler_app.spec import stored
from tests.reports.stored import store_run

pytestmark = pytest.mark.django_db
NEWEST = max(stored.ADDED)


def column():
    with connection.cursor() as cursor:
        cursor.execute("SELECT settings FROM scheduler_app_jobrun")
        value = cursor.fetchone()[0]
    return json.loads(value) if isinstance(value, str) else value


def write_column(settings):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE scheduler_app_jobrun SET settings = %s", [json.dumps(settings)])


def test_only_the_column_holds_the_version():
    settings = store_run().settings | {"params": {"version": 9}}
    JobRun.objects.update(settings=settings)
    assert column() == settings | {"version": NEWEST}
    assert JobRun.objects.get(settings__backend="local").settings == settings
    assert JobRun.objects.values_list("settings__params", flat=True).get() == {"version": 9}


def test_an_older_row_gains_what_later_versions_added_and_keeps_what_it_has(monkeypatch):
    store_run()
    monkeypatch.setattr(stored, "ADDED", {2: {"second": "old"}, 3: {"third": "old"}})
    write_column({"nodes": 3})
    assert JobRun.objects.get().settings == {"nodes": 3, "second": "old", "third": "old"}
    write_column({"second": "chosen", "version": 2})
    assert JobRun.objects.get().settings == {"second": "chosen", "third": "old"}


def test_a_newer_version_is_refused():
    write_column(store_run().settings | {"version": NEWEST + 1})
    with pytest.raises(BadInput, match=f"version {NEWEST + 1} .* Upgrade Roundhouse"):
        JobRun.objects.get()
