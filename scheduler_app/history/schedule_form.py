"""The one form behind the admin and the experiment's page."""

from django import forms
from django.core.exceptions import PermissionDenied

from scheduler_app.errors import BadInput
from scheduler_app.history.schedules import prepare
from scheduler_app.models.history import Schedule


class ScheduleForm(forms.ModelForm):
    class Meta:
        model = Schedule
        fields = ["cron", "time_zone", "budget", "total_budget", "enabled"]

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]  # puts the values into the instance
        if self.errors:
            return
        try:
            prepare(self.instance)
        except BadInput as error:
            self.add_error(error.field if error.field in self.fields else None, str(error))
        except PermissionDenied as error:
            self.add_error(None, f"{self.instance.owner} could not submit it. {error}")
