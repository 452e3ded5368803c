from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html

from scheduler_app import actions, consumers
from scheduler_app.actions import panic
from scheduler_app.actions.renting import PriceNotShown
from scheduler_app.errors import RoundhouseError
from scheduler_app.models import Coordinator, Experiment, Job, JobRun
from scheduler_app.reports.text.page_wording import for_page
from scheduler_app.units import counted


class DeleteOnlyAdmin(admin.ModelAdmin):
    """For records that Roundhouse itself writes."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


class ReadOnlyAdmin(DeleteOnlyAdmin):
    """No form edits these: runs change only through `actions`."""

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


class RunControlAdmin(ReadOnlyAdmin):
    """Stops and resumes the runs of the selected rows, as the buttons of their pages do."""

    actions = ["stop", "resume"]
    run_lookup: str  # finds the runs of a queryset of this admin's model

    def has_control_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("scheduler_app.change_jobrun")

    @admin.action(description="Stop the selected %(verbose_name_plural)s", permissions=["control"])
    def stop(self, request: HttpRequest, selected: QuerySet) -> None:
        stopped = actions.stop(self._runs(selected))
        if not Coordinator.scheduler_is_up():  # which would destroy their rented machines
            panic.release_unneeded()
        if stopped:
            messages.success(request, f"Stopping {counted(stopped, 'run')}.")
        else:
            messages.info(request, "The selected runs had already ended.")

    @admin.action(description="Resume the selected %(verbose_name_plural)s", permissions=["control"])
    def resume(self, request: HttpRequest, selected: QuerySet) -> None:
        runs = self._runs(selected)
        for experiment in Experiment.objects.filter(runs__in=runs).distinct().order_by("pk"):
            link = format_html('<a href="/experiments/{0}/">experiment {0}</a>', experiment)
            try:
                # No price is shown here, so nobody has agreed to rent anything.
                resumed = actions.resume(runs.filter(experiment=experiment), {}, shown_hourly=0)
            except PriceNotShown:
                text = "Resume {} on its page, which shows what its machines cost now."
                messages.warning(request, format_html(text, link))
            except RoundhouseError as error:
                messages.error(request, format_html("Did not resume {}. {}", link, for_page(error)))
            else:
                messages.success(
                    request, format_html("Resumed {} of {}.", counted(len(resumed), "run"), link)
                )
        consumers.nudge()

    def _runs(self, selected: QuerySet) -> QuerySet[JobRun]:
        # By key, since the list's own filter may name the state that the action changes.
        return JobRun.objects.filter(**{self.run_lookup: list(selected.values_list("pk", flat=True))})


@admin.register(Experiment)
class ExperimentAdmin(RunControlAdmin):
    run_lookup = "experiment__in"
    list_display = ["id", "name", "project", "owner", "state", "run_count", "created_at"]
    list_filter = ["state", "project"]
    list_select_related = ["project", "owner"]
    search_fields = ["name"]

    def view_on_site(self, experiment: Experiment) -> str:
        return f"/experiments/{experiment}/"


@admin.register(JobRun)
class JobRunAdmin(RunControlAdmin):
    run_lookup = "pk__in"
    list_display = ["label", "state", "reason", "rounds_done", "cost_usd", "started_at", "ended_at"]
    list_filter = ["state", "reason"]
    ordering = ["-experiment_id", "number"]

    def view_on_site(self, run: JobRun) -> str:
        return f"/runs/{run}/"


@admin.register(Job)
class JobAdmin(ReadOnlyAdmin):
    list_display = ["name", "digest", "branch", "commit", "created_at"]
    search_fields = ["name", "digest", "commit"]
