from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from scheduler_app.admin.records import DeleteOnlyAdmin
from scheduler_app.models import Message


@admin.register(Message)
class MessageAdmin(DeleteOnlyAdmin):
    list_display = ["subject", "channel", "recipient", "tries", "next_try_at", "problem"]
    actions = ["try_now"]

    @admin.action(description="Try to send now", permissions=["delete"])
    def try_now(self, request: HttpRequest, messages: QuerySet[Message]) -> None:
        messages.update(next_try_at=timezone.now())
        self.message_user(request, "The scheduler will try within a few seconds.")
