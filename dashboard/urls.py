from django.contrib import admin
from django.urls import include, path

from dashboard.views import (
    compare,
    control,
    downloads,
    experiments,
    figures,
    health,
    history,
    nodes,
    offers,
    release,
    runs,
    schedules,
    submit,
)

admin.autodiscover()  # not when the apps load, or every command would wait for it

run_patterns = [
    path("", runs.run_page, name="run"),
    path("events/", runs.events, name="run-events"),
    path("output/", runs.output, name="run-output"),
    path("steps/", figures.by_step, name="run-steps"),
    path("samples/<path:name>", downloads.sample, name="run-sample"),
    path("timeline/", figures.timeline, name="run-timeline"),
    path("resources/<slug:key>/", figures.resource, name="run-resource"),
    path("stop/", control.stop, name="run-stop"),
    path("resume/", control.resume, name="run-resume"),
    path("set/", control.steer, name="run-steer"),
    path("model/", downloads.model, name="run-model"),
    path("report.html", downloads.report, name="run-report"),
    path("metrics.csv", downloads.metrics, name="run-metrics"),
    path("rounds.csv", downloads.rounds, name="run-rounds"),
    path("workers.csv", downloads.workers, name="run-workers"),
    path("events.log", downloads.event_log, name="run-log"),
    path("output.log", downloads.output_log, name="run-output-log"),
    path("files.zip", downloads.all_files, name="run-files"),
    path("files/<path:name>", downloads.one_file, name="run-file"),
]
experiment_patterns = [
    path("", experiments.experiment_page, name="experiment"),
    path("parallel/", figures.parallel, name="experiment-parallel"),
    path("stop/", control.stop, name="experiment-stop"),
    path("resume/", control.resume, name="experiment-resume"),
    path("set/", control.steer, name="experiment-steer"),
    path("delete/", control.delete, name="experiment-delete"),
    path("release/", release.end_wait, name="experiment-release"),
    path("schedule/", schedules.schedule_page, name="schedule"),
    path("schedule/remove/", schedules.unschedule, name="unschedule"),
    path("tensorboard/start/", control.switch_board, {"on": True}, name="start-board"),
    path("tensorboard/stop/", control.switch_board, {"on": False}, name="stop-board"),
]
history_patterns = [
    path("", history.history_page, name="history"),
    path("<int:series>/", history.series_page, name="series"),
    path("<int:series>/chart/", history.chart, name="series-chart"),
    path("<int:series>/check/", history.set_check, name="series-check"),
    path("results/<int:result>/pin/", history.pin, {"on": True}, name="pin"),
    path("results/<int:result>/unpin/", history.pin, {"on": False}, name="unpin"),
    path("results/<int:result>/dismiss/", history.dismiss, name="dismiss"),
    path("logs/<int:case>/<slug:kind>/", history.log, name="case-log"),
]

urlpatterns = [
    path("", experiments.home, name="home"),
    path("submit/", submit.submit_page, name="submit"),
    path("submit/offers/", offers.offers, name="offers"),
    path("experiments/<str:label>/", include(experiment_patterns)),
    path("runs/<str:label>/", include(run_patterns)),
    path("compare/", compare.compare_page, name="compare"),
    path("compare/curve/", figures.curve, name="curve"),
    path("nodes/", nodes.nodes_page, name="nodes"),
    path("nodes/release/", release.release_page, name="release"),
    path("history/", include(history_patterns)),
    path("healthz", health.healthz, name="healthz"),
    path("accounts/", include("dashboard.accounts.urls")),
    path("api/", include("dashboard.api.urls")),
    path("admin/", admin.site.urls),
]
