"""Pinning and dismissing go by the order of versions, whatever the order of the imports."""

import re

import pytest

from scheduler_app.models import Result
from tests.dashboard.people import person, with_session


@pytest.fixture
def staff(transactional_db):
    return with_session(person("chief", "staff"))


def alerting():
    return [alert.case.environment["framework"] for alert in Result.objects.alerts()]


def test_pinning_an_old_version_leaves_the_alerts_of_newer_ones_open(load, staff):
    for minor, speed in enumerate([100, 101, 99, 100, 70], start=1):
        load(speed, framework=f"4.{minor}")
    (oldest,) = load(100, framework="4.0").results

    staff.post(f"/history/results/{oldest.pk}/pin/")

    assert alerting() == ["4.5"]
    assert Result.objects.last().series.baseline == oldest


def test_dismiss_closes_the_earlier_versions_that_the_page_knew_and_no_others(load, staff):
    for version, speed in (("4.1", 100), ("4.5", 70), ("4.3", 71)):
        load(speed, framework=version)
    page = staff.get("/history/").text
    (dismiss,) = re.findall(r'formaction="([^"]+/dismiss/[^"]*)"', page)
    assert f"/{Result.objects.get(value=70).pk}/" in dismiss and "1 earlier regression" in page
    load(72, framework="4.2")

    staff.post(dismiss)

    assert alerting() == ["4.2"]
