import pytest
from django.test import Client

from scheduler_app.history.runs import record_finished, unrecorded
from scheduler_app.models import Batch, Result, Schedule, Series
from tests.dashboard.people import person, queue, with_session
from tests.history.logs import stored_run, third

pytestmark = pytest.mark.django_db(transaction=True)

DAILY = {"cron": "0 3 * * *", "time_zone": "Europe/Berlin", "enabled": "on"}


@pytest.fixture
def staff():
    return with_session(person("chief", "staff"))


def traces(client, series, query=""):
    return {
        trace["name"]: trace for trace in client.get(f"/history/{series.pk}/chart/{query}").json()["data"]
    }


def test_the_page_filters_by_job_metric_and_hardware(staff, load):
    assert "No results yet" in staff.get("/history/").text
    load(
        {
            "a": third(model_name="a"),
            "b": third(model_name="b", gpu_num=4),
            "c": third(model_name="a", index=2),
        }
    )
    load({"a": third(model_name="a")}, device_type="P40")

    def shown(query):
        return len(staff.get(f"/history/?{query}").context["charts"])

    queries = ("", "job=a", "job=a&metric=speed", "machine=FOUR_GPU", "device=P40", "job=%00", "page=x")
    assert list(map(shown, queries)) == [4, 3, 2, 1, 1, 0, 4]


def test_charts_of_one_name_are_captioned_by_what_differs(staff):
    for lr in (0.1, 0.2):
        Series.objects.create(job="a", metric="speed", settings={"batch_size": 32, "lr": lr}, key=str(lr))
    text = staff.get("/history/").text
    assert "<br>lr=0.1</p>" in text and "<br>lr=0.2</p>" in text


def test_a_single_value_is_drawn_on_an_axis_from_zero(staff, load):
    (result,) = load(100).results
    assert staff.get(f"/history/{result.series_id}/chart/").json()["layout"]["yaxis"]["range"] == [0, 200]


def test_the_chart_has_a_band_marks_differences_and_links(staff, load):
    for speed, commit in ((100, "aaa"), (0, "aaa"), (100, "aaa"), (80, "<b>bbb")):
        (result,) = load(speed, commit=commit).results
    drawn = traces(staff, result.series)
    assert drawn["results"]["y"] == [100, 100, 80] and drawn["failed"]["x"] == [1]
    assert (drawn["regression limit"]["y"], drawn["band"]["y"]) == ([95, 95], [105, 105])
    assert drawn["results"]["marker"]["symbol"] == ["circle", "circle", "square"]
    assert "commit aaa → &lt;b&gt;bbb" in drawn["results"]["hovertext"][-1]
    log = staff.get(drawn["results"]["customdata"][-1])
    assert log["Content-Type"].startswith("text/plain") and log.getvalue().decode() == third(80)
    assert traces(staff, result.series, "?x=time")["results"]["x"][-1] == result.case.measured_at.isoformat()
    for path in ("/history/", f"/history/{result.series_id}/"):
        assert "<b>bbb" not in staff.get(path).text and "&lt;b&gt;bbb" in staff.get(path).text
    assert (
        "80.0,images/s,regression,<b>bbb"
        in staff.get(f"/history/{result.series_id}/?csv").getvalue().decode()
    )


def test_logs_need_a_sign_in(staff, load):
    (result,) = load({"a": third(), "train_log/toynet_1_1_sp": "<script>"}).results
    path = f"/history/logs/{result.case_id}/training/"
    assert Client().get(path).status_code == 302
    assert staff.get(path).getvalue() == b"<script>"
    assert staff.get(path.replace("training", "profiler")).status_code == 404


def test_dismissing_spares_an_alert_that_came_later(staff, load):
    load(100)
    _, seen, later = (load(70).regressions[0] for _ in range(3))
    assert "and 2 earlier regressions" in staff.get("/history/").text
    reply = staff.post(f"/history/results/{seen.pk}/dismiss/", {"next": "//example.org/history/"})
    assert list(Result.objects.alerts()) == [later] and reply.url == f"/history/{seen.series_id}/"


def test_pinning_accepts_a_new_level_until_it_is_unpinned(staff, load):
    load(100)
    (slow,) = load(70).regressions
    staff.post(f"/history/results/{slow.pk}/pin/")
    assert not Result.objects.alerts().exists() and not load(70).regressions
    assert "BASELINE" in staff.get(f"/history/{slow.series_id}/").text
    staff.post(f"/history/results/{slow.pk}/unpin/")
    assert load(70).regressions


def test_a_series_has_its_own_threshold_and_can_be_left_unchecked(staff, load, settings):
    (first,) = load(100).results
    path = f"/history/{first.series_id}/check/"
    for wrong in ("-1", "nan", "much"):
        assert "is a percentage" in staff.post(path, {"threshold": wrong}, follow=True).text
    settings.ROUNDHOUSE_REGRESSION_THRESHOLD = 1
    assert load(98).regressions
    staff.post(path, {"threshold": "50", "checked": "on"})
    assert not load(70).regressions
    staff.post(path, {})
    assert not load(1).regressions


def test_a_member_judges_only_a_series_with_a_run_of_theirs(write_job):
    owner = person("owner", "member")
    for speed in (100, 70):
        run = stored_run(write_job(), speed, owner)
    record_finished(unrecorded())
    path = f"/history/results/{Result.objects.alerts().get().pk}/dismiss/"
    other = with_session(person("other", "member"))
    assert "REGRESSION" in other.get(f"/runs/{run}/").text
    assert traces(other, Series.objects.get())["results"]["customdata"][-1] == f"/runs/{run}/"
    assert "Dismiss" not in other.get("/history/").text and other.post(path).status_code == 403
    with_session(owner).post(path)
    assert not Result.objects.alerts().exists()


def test_a_profiled_run_links_to_its_trace(staff, train):
    run = train(nodes=1, profile=True)
    path = f"/runs/{run}/files/profiler-trace.json"
    assert f'id="trace" href="{path}"' in staff.get(f"/runs/{run}/").text
    assert b"traceEvents" in staff.get(path).getvalue()


def test_an_owner_sets_changes_and_removes_a_schedule(write_job):
    owner = person("owner", "member", run_local=True)
    client, experiment = with_session(owner), queue(write_job(), owner)
    path = f"/experiments/{experiment}/schedule/"
    assert path in client.get(f"/experiments/{experiment}/").text
    refused = client.post(path, DAILY | {"cron": "daily"})
    assert refused.status_code == 400 and "five parts" in refused.text and 'value="daily"' in refused.text
    assert with_session(person("other", "member", run_local=True)).post(path, DAILY).status_code == 403
    assert not Schedule.objects.exists()

    assert "No scheduler is running" in client.post(path, DAILY, follow=True).text
    assert Schedule.objects.get().owner == owner and "0 3 * * *" in client.get("/history/").text
    client.post(path, DAILY | {"enabled": ""})
    assert not Schedule.objects.get().enabled
    client.post(f"{path}remove/")
    assert not Schedule.objects.exists()


def test_a_member_cannot_borrow_the_permissions_of_the_staff_who_scheduled_their_experiment(staff, write_job):
    owner = person("owner", "member")
    path = f"/experiments/{queue(write_job(), owner)}/schedule/"
    staff.post(path, DAILY)
    assert (
        "may not run jobs on the server" in with_session(owner).post(path, DAILY | {"cron": "* * * * *"}).text
    )
    assert Schedule.objects.get().cron == DAILY["cron"]


def test_the_admin_schedules_and_takes_back_an_import(staff, load, write_job, vast):
    owner = person("owner", "member", rent=True)
    experiment = queue(write_job(), owner, backend="vast", budget=3)
    path, given = (
        "/admin/scheduler_app/schedule/add/",
        DAILY | {"experiment": experiment.pk, "owner": owner.pk},
    )
    assert "required" in staff.post(path, DAILY).text
    assert "below the $3.00" in staff.post(path, given | {"total_budget": 2}).text
    staff.post(path, given | {"budget": 1, "total_budget": 2})
    assert Schedule.objects.get().next_at.hour in (1, 2)

    (result,) = load(100).results
    for page in ("schedule/", "series/", f"series/{result.series_id}/change/", "batch/"):
        assert staff.get(f"/admin/scheduler_app/{page}").status_code == 200
    staff.post(f"/admin/scheduler_app/batch/{result.case.batch_id}/delete/", {"post": "yes"})
    assert not Batch.objects.exists() and not Series.objects.exists()
