"""Releasing by hand."""

from scheduler_app import actions
from scheduler_app.models import JobRun, Rental
from scheduler_app.models.rentals import BY_HAND
from scheduler_app.runner.database import db
from scheduler_app.runner.renting.reconciler import destroy_released
from scheduler_app.runner.renting.survey import Survey, survey


async def release(rentals: list[Rental]) -> Survey:
    """A run that is using one replaces it."""
    await survey()
    await db(Rental.objects.filter(pk__in=[each.pk for each in rentals]).release, BY_HAND)
    await destroy_released()
    return await survey()


async def release_everything() -> tuple[int, list[Rental], Survey]:
    """All with this installation's label, recorded or not. Returns the runs stopped and the rentals."""
    # First, as a run that is asked to stop rents nothing more.
    stopped = await db(actions.stop, JobRun.objects.filter(settings__backend="vast"))
    await survey()
    rentals = await db(lambda: list(Rental.objects.open()))
    return stopped, rentals, await release(rentals)
