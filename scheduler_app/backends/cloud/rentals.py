"""The records of rented machines, which must stay right whenever the coordinator dies.

A request to the provider and a write to the database cannot be one transaction. So the intent is committed
first, the request follows, and only a complete listing of the account says what came of it:

    ASKING ──created──▶ LOADING ──a worker started──▶ READY
       └───────────────────┴───────────┬────────────────┘
                                   RELEASING ──no longer listed──▶ GONE

- A rental is on disk, with a unique label, before it is asked for. If the reply is lost, the label finds the
  instance in a listing. A create is never sent twice.
- A run never destroys anything. It marks a rental RELEASING, and any reconciler, in any process, destroys it
  until a listing no longer has it. An instance that shows up after it was given up is released again.
- A run writes only while it holds its lease. What the provider answered is recorded whoever owns the run.
- If no coordinator is left, the watchdog on each instance destroys it, and the budget holds that wait back.

A run's machines are numbered by position, from 0. A replacement takes the position of the one that it
replaces. A rental that no live run holds is idle, and the experiment's next run adopts it. One that is
WAITING may go to another experiment too: see waiting.py.

Transactions lock rows in the order of models/locks.py: runs, experiments, rentals, then nodes. Everything
here runs in the database thread.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from django.db import transaction
from django.db.models import Q, QuerySet

from scheduler_app.backends.cloud import budget, job_needs
from scheduler_app.backends.cloud.places import Place, Places
from scheduler_app.backends.cloud.provider import RENTING_BACKEND, NoOffers, Offer, Provider, Unavailable
from scheduler_app.backends.cloud.torch_builds import TorchNeeds, torch_needs
from scheduler_app.backends.cloud.traffic import Model
from scheduler_app.database import Lease
from scheduler_app.errors import NodeError, RunFailed
from scheduler_app.models import ENDED, LIVE, Experiment, JobRun, LastSeat, Node, Rental, State, Worker
from scheduler_app.models.locks import lock
from scheduler_app.models.rentals import Phase, RentalQuerySet
from scheduler_app.spec.settings import Settings

TAKEN_SECONDS = 600  # An offer that could not be had is passed over for so long.
AVOID_SECONDS = 3 * 86400
LAST_CALL_SECONDS = 10.0  # With less of a machine's wait left, a run might not log in before its end.
READIEST = (Phase.READY, Phase.WAITING, Phase.LOADING, Phase.ASKING)
USED_UP = "the budget is used up"
logger = logging.getLogger(__name__)


class NotNeeded(Exception):
    """The user has taken away the ranks that a machine was meant for."""


class RunRentals:
    """The rentals of one attempt at a run."""

    def __init__(self, run: JobRun, lease: Lease, provider: Provider) -> None:
        self.lease = lease
        self.provider = provider
        [self.wanted] = job_needs.with_known_memory(run.job, [run.spec])
        self.torch = torch_needs(run.job.outline, self.wanted)
        self.experiment_id = run.experiment_id
        self._job = run.job
        self._is_out_of_budget = False
        self._advised_budget: float | None = None
        self.places = Places(self.wanted.nodes, self.wanted.workers_per_machine, {})

    @property
    def count(self) -> int:
        """How many machines the run needs now."""
        return len(self.places.needed())

    def model(self) -> Model:
        return job_needs.known_model(self._job, self.wanted)

    def homecoming_seconds(self) -> float:
        """What the budget has held back for the last checkpoint, if that is why the run is ending."""
        if not self._is_out_of_budget:
            return 0.0
        return budget.homecoming_seconds(budget.traffic_of(JobRun.objects.get(pk=self.lease.run_id)))

    def resize(self, nodes: int) -> None:
        self.wanted = self.wanted.model_copy(update={"nodes": nodes})
        self.places.resize(nodes)

    def mine(self) -> RentalQuerySet:
        return Rental.objects.filter(run_id=self.lease.run_id, attempt=self.lease.attempt)

    def held(self) -> list[Rental]:
        return list(self.mine().wanted().select_related("node"))

    def at(self, position: int) -> Rental | None:
        return self.mine().at(position).select_related("node").first()

    def reload(self, rental: Rental) -> Rental:
        return Rental.objects.select_related("node").get(pk=rental.pk)

    def workers(self) -> QuerySet[Worker]:
        return Worker.objects.filter(run_id=self.lease.run_id)

    def positions_with_workers(self) -> set[int]:
        live = set(self.workers().exclude(state__in=ENDED).values_list("rank", flat=True))
        return {position for position, ranks in self.places.needed().items() if live.intersection(ranks)}

    def is_awaited(self) -> bool:
        """Whether another run of the set waits to take these machines over."""
        return JobRun.objects.filter(experiment_id=self.experiment_id, state=State.PENDING).exists()

    def has_trained(self) -> bool:
        return self.lease.rows().filter(rounds_done__gt=0).exists()

    def image_has_run(self) -> bool:
        return self._of_experiment().ever_reached().exists()

    def price_check(self, *, instead_of: Rental | None = None) -> Callable[[list[Offer]], bool]:
        """Tells whether the budget and the shown price leave room for more machines. `intend` decides."""
        total = budget.total(self.experiment_id)
        so_far = budget.spending(self.experiment_id)
        shown = self._shown_hourly()
        model = self.model()
        hourly = sum(rental.hourly for rental in self._of_experiment().wanted() if rental != instead_of)

        def can_pay(chosen: list[Offer]) -> bool:
            quote = budget.Quote(self.wanted, chosen, so_far=so_far, model=model)
            is_too_dear = shown and budget.clearly_above(hourly + quote.hourly, shown)
            return quote.least_budget <= total and not is_too_dear

        return can_pay

    def describe(self, chosen: list[Offer]) -> str:
        """With the budget as it is now, and what is left of it."""
        wanted = self.wanted.model_copy(update={"budget": budget.total(self.experiment_id)})
        return str(
            budget.Quote(wanted, chosen, so_far=budget.spending(self.experiment_id), model=self.model())
        )

    def is_above_shown_price(self, rental: Rental) -> bool:
        """A host may charge more than it offered. If the total is then too high, the worst of those goes."""
        shown = self._shown_hourly()
        rentals = list(self._of_experiment().wanted())
        if not shown or not budget.clearly_above(sum(held.hourly for held in rentals), shown):
            return False
        return rental == max(rentals, key=_overcharge) and _overcharge(rental) > budget.PRICE_TOLERANCE

    def would_pass_shown_price(self, more_hourly: float) -> bool:
        shown = self._shown_hourly()
        hourly = sum(rental.hourly for rental in self._of_experiment().wanted())
        return bool(shown and budget.clearly_above(hourly + more_hourly, shown))

    def adopt(self) -> list[Rental]:
        """Takes over what an earlier run or attempt of the experiment left. Each rank gets its seat back."""
        with self.writing() as run:
            last_seats = list(run.last_seats.filter(rank__lt=self.wanted.nodes))
            own_nodes = {seat.node_id for seat in last_seats}
            idle = self._of_experiment().idle().filter(service=self.provider.url)
            free = [*idle, *takeable(self.provider).filter(experiment_id=self.experiment_id)]
            affordable = [rental for rental in free if suits(self.provider, rental, self.wanted, self.torch)]
            affordable.sort(key=lambda rental: (READIEST.index(Phase(rental.phase)), rental.position or 0))
            affordable.sort(key=lambda rental: rental.node_id not in own_nodes)
            adopted = affordable[: self.count]  # Its own come first, and then those that are furthest along.
            for position, rental in enumerate(adopted):
                rental.give_to(run, position)
                logger.debug("%s: adopted by run %s, at position %s.", rental, run, position)
            if run.experiment.runs.filter(state__in=LIVE).count() >= self.wanted.concurrency:
                idle.release("no run needs it any more")
        position_of = {rental.node_id: position for position, rental in enumerate(adopted)}
        taken = {
            seat.rank: Place(position_of[seat.node_id], seat.slot)
            for seat in last_seats
            if seat.node_id in position_of
        }
        self.places = Places(self.wanted.nodes, self.wanted.workers_per_machine, taken)
        return adopted

    def trade(self, rank: int, other: int) -> None:
        with self.writing() as run:
            self.places.trade(rank, other)
            run.last_seats.filter(rank__in=(rank, other)).delete()
            for moved in (rank, other):
                place = self.places[moved]
                if (rental := self.at(place.position)) and rental.node:
                    LastSeat.note(run, moved, rental.node, place.slot, [])

    def check_needed(self, run: JobRun, position: int) -> None:
        if run.stop_requested:
            raise NodeError("The run is being stopped.")
        # The engine removes them only at the end of its round.
        if all(rank >= run.settings["nodes"] for rank in self.places.needed().get(position, ())):
            raise NotNeeded

    def intend(self, position: int, quote: budget.Quote, account: str) -> Rental:
        """Records a quote's first machine before it is asked for, if the budget pays for them all."""
        offer = quote.chosen[0]
        with self.writing(durable=True) as run:
            self.check_needed(run, position)
            self._check_price(quote)
            self._check_budget(quote)
            rental = Rental(
                service=self.provider.url,
                account=account,
                experiment_id=self.experiment_id,
                run=run,
                attempt=run.attempt,
                offer_id=offer.id,
                machine_id=offer.machine_id,
                offer=asdict(offer),
                description=" in ".join(filter(None, [offer.gpus, offer.country]))[:300],
                hourly=offer.hourly,
                disk_hourly=offer.disk_hourly,
                down_price=offer.down_price,
                up_price=offer.up_price,
                orphan_timeout=self.wanted.orphan_timeout,
            )
            rental.position = position
            rental.node = Node.objects.create(
                name=str(rental), backend=RENTING_BACKEND, slots=self.wanted.gpus_per_machine
            )
            rental.save()
        logger.debug("%s: recorded for run %s, as offer %s at $%.3f/h.", rental, run, offer.id, offer.hourly)
        return rental

    def mark_ready(self, rental: Rental, rank: int, slot: int) -> None:
        with self.writing() as run:
            if self.mine().wanted().filter(pk=rental.pk).update(phase=Phase.READY) and rental.node:
                LastSeat.note(run, rank, rental.node, slot, [])

    def release(self, rental: Rental, reason: str, *, blamed: bool, code: str = "") -> None:
        with self.writing(durable=True):
            self.mine().filter(pk=rental.pk).release(reason, blamed=blamed, code=code)

    def keep(self) -> None:
        """Marks its rentals as still wanted or, when the budget says so, ends the run.

        They are released once its last files are in. What is held back covers that, and its last checkpoint.
        """
        with self.writing():
            holds_any = self.mine().wanted().update(kept_at=time.time())
            if not holds_any or budget.headroom(self.experiment_id) > 0:
                return
            if self._of_experiment().waiting().release(USED_UP) and budget.headroom(self.experiment_id) > 0:
                return
            self._of_experiment().idle().release(USED_UP)
            self._is_out_of_budget = True
        raise self._used_up(budget.total_to_go_on(self.experiment_id, self.wanted))

    def keep_for_homecoming(self) -> list[Rental]:
        self.mine().wanted().update(kept_at=time.time())
        return self.held()

    def close(self) -> None:
        """Acts on a budget that has run out, now that the attempt is over."""
        if self._is_out_of_budget:
            self.mine().release(USED_UP)
        if self._advised_budget:
            self.lease.rows().update(advised_budget=self._advised_budget)

    def _used_up(self, enough: float) -> RunFailed:
        # `close` stores the advice, because raising this may roll a transaction back.
        self._advised_budget = float(budget.dollars(enough))
        return budget.used_up(self.experiment_id, enough)

    @contextmanager
    def writing(self, *, durable: bool = False) -> Iterator[JobRun]:
        """Holding the experiment keeps two runs of a set from each spending the last of its budget."""
        with self.lease.writing(durable=durable) as run:
            lock(Experiment.objects.filter(pk=self.experiment_id))
            lock(self._of_experiment().open())
            yield run

    def _check_price(self, quote: budget.Quote) -> None:
        if shown := self._shown_hourly():
            hourly = quote.hourly + sum(rental.hourly for rental in self._of_experiment().wanted())
            if budget.clearly_above(hourly, shown):
                raise NoOffers(
                    f"With the best offers left, renting would cost ${hourly:.2f} an hour, not the "
                    f"${shown:.2f} that was shown. Wait for cheaper ones, or accept that price.",
                    "max_price",
                )

    def _check_budget(self, quote: budget.Quote) -> None:
        headroom = budget.headroom(self.experiment_id)
        if quote.least_budget <= headroom:
            return
        if self._of_experiment().filter(phase=Phase.RELEASING).exists():
            raise Unavailable("The budget allows no other machine until the released ones are gone.")
        if self._of_experiment().wanted().exclude(deadline=None).exists():
            raise Unavailable("The budget allows no other machine until those that waited have answered.")
        # The quote may be for one machine, but a resume starts with all of them.
        for_all = quote.least_budget * self.count / len(quote.chosen)
        raise self._used_up(budget.total(self.experiment_id) - headroom + for_all)

    def _shown_hourly(self) -> float | None:
        """It is read afresh, because resuming another run of the set changes it."""
        return Experiment.objects.get(pk=self.experiment_id).shown_hourly

    def _of_experiment(self) -> RentalQuerySet:
        return Rental.objects.filter(experiment_id=self.experiment_id)


def takeable(provider: Provider) -> RentalQuerySet:
    last_call = time.time() + provider.clock.real(LAST_CALL_SECONDS)
    return Rental.objects.waiting().filter(service=provider.url, deadline__gt=last_call)


def suits(provider: Provider, rental: Rental, wanted: Settings, torch: TorchNeeds) -> bool:
    """The runs of a set may differ in the GPU that they ask for, and a resume may lower max-price."""
    offer = offer_of(rental)
    is_affordable = rental.hourly <= (wanted.max_price or math.inf) + budget.PRICE_TOLERANCE
    return is_affordable and (not offer or provider.has_suitable_gpu(offer, wanted, torch))


def offer_of(rental: Rental) -> Offer | None:
    return Offer(**rental.offer) if rental.offer else None


def _overcharge(rental: Rental) -> float:
    return rental.hourly - rental.offer.get("hourly", rental.hourly)


@transaction.atomic
def record_answer(rental: Rental, instance_id: int | None) -> None:
    """Records that the create has ended. Without an id, nobody knows yet whether it made an instance."""
    for current in lock(Rental.objects.filter(pk=rental.pk)):
        current.answered_at = time.time()
        if instance_id:
            following = {Phase.ASKING: Phase.LOADING, Phase.GONE: Phase.RELEASING}
            current.instance_id = instance_id
            current.phase = following.get(Phase(current.phase), current.phase)
        current.save(update_fields=["answered_at", "instance_id", "phase"])


@transaction.atomic
def record_refusal(rental: Rental, reason: str | None) -> None:
    """Nothing was created. Without a `reason` the offer was not at fault, and no trace is kept."""
    row = Rental.objects.filter(pk=rental.pk)
    mark_gone(row, reason or "")
    if not reason:
        row.delete()


@transaction.atomic
def mark_gone(rentals: RentalQuerySet, reason: str) -> None:
    """Closes them without the word of a listing."""
    for rental in lock_with_runs(rentals):
        rental.phase = Phase.GONE
        rental.reason = reason
        rental.problem = ""
        rental.position = None
        rental.save()
        Node.objects.filter(rental=rental).delete()


def lock_with_runs(rentals: RentalQuerySet, *, beside: int | None = None) -> list[Rental]:
    """A charge changes the run that pays, and deleting a node its workers. So the runs are locked first.

    `beside` is the id of one more run, which is locked with them.
    """
    while True:
        with transaction.atomic():
            payers = lock(JobRun.objects.filter(Q(pk__in=rentals.values("run")) | Q(pk=beside)))
            runs = {run.pk for run in payers}
            of_runs = Q(pk__in={run.experiment_id for run in payers})
            lock(Experiment.objects.filter(Q(pk__in=rentals.values("experiment")) | of_runs))
            locked = lock(rentals)
            if all(rental.run_id is None or rental.run_id in runs for rental in locked):
                return locked
            # Another run has rented or adopted one meanwhile. Rolling back gives the locks up again.
            transaction.set_rollback(True)


def taken_offers(provider: Provider) -> set[int | None]:
    refused = Q(listed={}, asked_at__gt=time.time() - TAKEN_SECONDS)
    taken = Rental.objects.filter(refused | ~Q(phase=Phase.GONE), service=provider.url)
    return set(taken.values_list("offer_id", flat=True))


def avoided_machines(provider: Provider) -> set[int | None]:
    """The machines that lately let a run down."""
    lately = Rental.objects.filter(service=provider.url, metered_at__gt=time.time() - AVOID_SECONDS)
    return set(lately.filter(blamed=True).values_list("machine_id", flat=True))
