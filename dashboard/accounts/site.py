"""The admin signs people in through our own page, so that its failures are slowed too."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.apps import SimpleAdminConfig
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.utils.decorators import method_decorator


class SiteConfig(SimpleAdminConfig):
    default_site = "dashboard.accounts.site.Site"


class Site(admin.AdminSite):
    site_header = site_title = "Roundhouse admin"
    index_title = "Machines and people"

    @method_decorator(login_not_required)
    def login(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        from dashboard.accounts.views import SignIn  # models cannot be imported while apps load

        if request.user.is_authenticated and not request.user.is_staff:
            raise PermissionDenied("The admin is for staff.")
        return SignIn.as_view(next_page="admin:index", redirect_authenticated_user=True)(request)
