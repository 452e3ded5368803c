from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from scheduler_app import actions
from scheduler_app.models import Experiment, Job, JobRun


class DeleteOnlyAdmin(admin.ModelAdmin):
    """For records that Roundhouse itself writes."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


class ReadOnlyAdmin(DeleteOnlyAdmin):
    """Runs change only through `actions`, which the pages and the commands offer."""

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def changelist_view(self, request: HttpRequest, extra_context: dict | None = None) -> HttpResponse:
        actions.release_abandoned()
        return super().changelist_view(request, extra_context)


@admin.register(Experiment)
class ExperimentAdmin(ReadOnlyAdmin):
    list_display = ["id", "name", "project", "owner", "state", "run_count", "created_at"]
    list_filter = ["state", "project"]
    list_select_related = ["project", "owner"]
    search_fields = ["name"]

    def view_on_site(self, experiment: Experiment) -> str:
        return f"/experiments/{experiment}/"


@admin.register(JobRun)
class JobRunAdmin(ReadOnlyAdmin):
    list_display = ["label", "state", "reason", "rounds_done", "cost_usd", "started_at", "ended_at"]
    list_filter = ["state", "reason"]
    ordering = ["-experiment_id", "number"]

    def view_on_site(self, run: JobRun) -> str:
        return f"/runs/{run}/"


@admin.register(Job)
class JobAdmin(ReadOnlyAdmin):
    list_display = ["name", "digest", "branch", "commit", "created_at"]
    search_fields = ["name", "digest", "commit"]
