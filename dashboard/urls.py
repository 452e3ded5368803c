from django.contrib import admin
from django.urls import include, path

from dashboard.views import health

urlpatterns = [
    path("healthz", health.healthz, name="healthz"),
    path("accounts/", include("dashboard.accounts.urls")),
    path("admin/", admin.site.urls),
]
