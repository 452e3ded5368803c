from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from scheduler_app.admin.records import ReadOnlyAdmin
from scheduler_app.models import Rental
from scheduler_app.models.rentals import BY_HAND
from scheduler_app.reports.formats import usd
from scheduler_app.reports.tables.renting import rental_note
from scheduler_app.units import counted


@admin.register(Rental)
class RentalAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "phase", "instance_id", "description", "experiment_id", "cost", "note"]
    list_filter = ["phase"]
    ordering = ["-id"]
    actions = ["release"]

    def cost(self, rental: Rental) -> str:
        return usd(rental.cost_usd)

    def note(self, rental: Rental) -> str:
        return rental_note(rental)

    def has_rent_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("scheduler_app.rent_machines")

    @admin.action(description="Destroy selected machines", permissions=["rent"])
    def release(self, request: HttpRequest, rentals: QuerySet[Rental]) -> None:
        count = Rental.objects.filter(pk__in=rentals).release(BY_HAND)
        self.message_user(
            request,
            f"The scheduler will destroy {counted(count, 'machine')}. A live run rents others.",
        )
