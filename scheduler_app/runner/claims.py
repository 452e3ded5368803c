"""Which waiting run may start now.

A run can kill its scheduler, by exhausting memory for one, and the others on that scheduler die with it. A
run that has seen two such deaths without saving a round is a suspect. Suspects start first, half of them at
a time, and nothing else starts until they have saved a round. So the innocent are cleared, and the culprit
ends up alone with the scheduler, where actions.control can blame it.
"""

from collections.abc import Iterator
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Max, Min, Q, QuerySet

from scheduler_app.backends import seating
from scheduler_app.backends.seating import Obstacle
from scheduler_app.database import Lease
from scheduler_app.models import LIVE, Coordinator, Experiment, JobRun, Node, State, clock
from scheduler_app.models.locks import lock

SUSPECT_CRASHES = 2
MOST_OVERTAKES = 3  # younger runs that may start ahead of one before room is kept for it


def waiting_for(coordinator: Coordinator) -> QuerySet[JobRun]:
    mine = Q(owner=None, queued=True) if coordinator.takes_queue else Q(owner=coordinator)
    return JobRun.objects.filter(mine, state=State.PENDING)


def unchecked_nodes(coordinator: Coordinator) -> list[Node]:
    """What these have is unknown, and a waiting run may need to know."""
    if not waiting_for(coordinator).filter(settings__backend=Node.Backend.INVENTORY).exists():
        return []
    return list(Node.objects.filter(backend=Node.Backend.INVENTORY, enabled=True, checked_at=None))


def backends_to_inherit(coordinator: Coordinator) -> set[str]:
    """Of the runs whose scheduler has been silent for a third of its lease."""
    if not coordinator.takes_queue:
        return set()
    overdue = clock.lease_end() - timedelta(seconds=settings.ROUNDHOUSE_LEASE_SECONDS / 3)
    runs = JobRun.objects.filter(queued=True, owner__lease_until__lt=overdue).exclude(owner=coordinator)
    return {settings["backend"] for settings in runs.values_list("settings", flat=True)}


def claim_share(coordinator: Coordinator) -> Iterator[Lease]:
    while lease := claim_next(coordinator):
        yield lease
        if _is_busier_than_another(coordinator):
            return  # only until its next look, as the other may have no room


def _is_busier_than_another(coordinator: Coordinator) -> bool:
    if not coordinator.takes_queue:
        return False
    others = Coordinator.objects.filter(takes_queue=True).exclude(pk=coordinator.pk)
    return others.annotate(load=Count("runs")).filter(load__lt=coordinator.runs.count()).exists()


def claim_next(coordinator: Coordinator) -> Lease | None:
    """Claims the oldest run that there is room for. Those passed over say what they wait for."""
    experiments = waiting_for(coordinator).values("experiment_id").annotate(most=Max("crashes"))
    for row in list(experiments.order_by("-most", "experiment_id")):
        if lease := _claim(coordinator, row["experiment_id"]):
            return lease
    return None


@transaction.atomic
def _claim(coordinator: Coordinator, experiment_id: int) -> Lease | None:
    waiting = waiting_for(coordinator).filter(experiment_id=experiment_id)
    # If another scheduler takes the first run meanwhile, this gives the next.
    if (run := waiting.select_for_update(no_key=True).first()) is None:
        return None
    # Holding the experiment keeps two schedulers from each starting its last allowed run.
    [experiment] = lock(Experiment.objects.filter(pk=experiment_id))
    concurrency = run.spec.concurrency
    if experiment.runs.filter(state__in=LIVE).count() >= concurrency:
        obstacle: Obstacle | None = Obstacle(f"Waiting for its turn: concurrency is {concurrency}.")
    else:
        obstacle = _suspects_in_the_way(coordinator, run) or seating.seat(run, _overtaken(run))
    if obstacle:
        if obstacle != Obstacle(run.message, run.waits_for_room):
            # Whoever holds another run of the set may be waiting for the experiment, so it is passed over.
            free = waiting.select_for_update(no_key=True, skip_locked=True)
            to_tell = waiting.filter(pk__in=free.values("pk"))
            to_tell.update(message=obstacle.message, waits_for_room=obstacle.is_lack_of_room)
        return None
    coordinator.renew()  # one that was frozen has lost its lease, and its row with it
    run.owner, run.attempt = coordinator, run.attempt + 1
    run.change_state(State.STARTING)
    return Lease(run.pk, coordinator.pk, run.attempt)


def _overtaken(run: JobRun) -> Iterator[JobRun]:
    """The older runs for which room is kept, so that a stream of small ones cannot starve them."""
    alike = JobRun.objects.filter(settings__backend=run.settings["backend"])
    waiting = alike.filter(experiment__lt=run.experiment_id, state=State.PENDING, waits_for_room=True)
    first_of_sets = waiting.values("experiment").annotate(first=Min("id")).values("first")
    for older in JobRun.objects.filter(pk__in=first_of_sets):
        ahead = alike.filter(experiment__gt=older.experiment_id, attempt__gt=0).order_by()[:MOST_OVERTAKES]
        will_be_claimed = not older.owner.lease_expired if older.owner else Coordinator.scheduler_is_up()
        if will_be_claimed and ahead.count() == MOST_OVERTAKES:
            yield older


def _suspects_in_the_way(coordinator: Coordinator, run: JobRun) -> Obstacle | None:
    suspects = list(coordinator.runs.filter(crashes__gte=SUSPECT_CRASHES))
    if not suspects:
        return None
    alike = len(suspects) + waiting_for(coordinator).filter(crashes=run.crashes).count()
    if run.crashes == suspects[0].crashes and len(suspects) < alike // 2:
        return None
    return Obstacle(
        f"Waiting for run {suspects[0]} to save a round: it may be why the scheduler keeps dying."
    )
