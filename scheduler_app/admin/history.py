from typing import Any

from django.contrib import admin
from django.db.models import Count, QuerySet
from django.http import HttpRequest

from scheduler_app.admin.records import DeleteOnlyAdmin
from scheduler_app.history.importing import forget
from scheduler_app.history.schedules import ScheduleForm
from scheduler_app.models import Batch, Schedule, Series
from scheduler_app.units import counted


@admin.register(Schedule)
class ScheduleAdmin(admin.ModelAdmin):
    form = ScheduleForm
    fields = ["experiment", "owner", *ScheduleForm.Meta.fields, "next_at", "problem"]
    readonly_fields = ["next_at", "problem"]
    raw_id_fields = ["experiment"]
    list_display = ["__str__", "cron", "time_zone", "owner", "enabled", "next_at", "problem"]
    list_filter = ["enabled"]

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {"owner": request.user.pk} | super().get_changeform_initial_data(request)


@admin.register(Series)
class SeriesAdmin(admin.ModelAdmin):
    readonly_fields = ["project", "job", "metric", "unit", "machine_type", "device_type", "settings"]
    fields = [*readonly_fields, "better", "checked", "threshold"]
    list_display = ["job", "metric", "unit", "hardware", "better", "checked", "threshold"]
    list_filter = ["checked", "machine_type", "device_type"]
    search_fields = ["job", "metric"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Series | None = None) -> bool:
        return False  # it goes with its last batch


@admin.register(Batch)
class BatchAdmin(DeleteOnlyAdmin):
    """For taking back an import that was given the wrong facts."""

    fields = ["title", "experiment", "updated_at"]
    list_display = ["title", "experiment", "case_count", "updated_at"]
    search_fields = ["title"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Batch]:
        return super().get_queryset(request).annotate(case_count=Count("cases"))

    @admin.display(description="cases")
    def case_count(self, batch: Any) -> int:
        return batch.case_count

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> tuple[Any, Any, set[str], list[str]]:
        """Django would list each of what may be 40,000 results."""
        names = [f"{batch}, with {counted(batch.case_count, 'case')} and their logs" for batch in objs]
        refusals = [
            f"Experiment {batch.experiment_id}, which would be recorded again. Delete it first."
            for batch in objs
            if batch.experiment_id
        ]
        return names, {"batches": len(names)}, set(), refusals

    def delete_model(self, request: HttpRequest, obj: Batch) -> None:
        forget(obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Batch]) -> None:
        for batch in queryset:
            forget(batch)
