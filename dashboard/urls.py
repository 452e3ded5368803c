from django.contrib import admin
from django.urls import include, path

from dashboard import boards
from dashboard.views import health

urlpatterns = [
    path("healthz", health.healthz, name="healthz"),
    path("accounts/", include("dashboard.accounts.urls")),
    path("api/", include("dashboard.api.urls")),
    path("experiments/<str:label>/tensorboard/start/", boards.switch, {"on": True}, name="start-board"),
    path("experiments/<str:label>/tensorboard/stop/", boards.switch, {"on": False}, name="stop-board"),
    path("admin/", admin.site.urls),
]
