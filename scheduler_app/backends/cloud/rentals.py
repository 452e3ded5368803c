"""One attempt's reads and writes of its rentals. Each write is fenced by the run's lease.

All of it runs in the database thread.
"""

import time

from django.conf import settings
from django.db.models import Q

from scheduler_app.actions.renting import Quote, clearly_above, machines_for
from scheduler_app.backends.cloud import money
from scheduler_app.backends.cloud.budget import advice, spent, total_to_go_on
from scheduler_app.backends.cloud.vast.errors import NoOffers, Unavailable
from scheduler_app.backends.cloud.vast.offers import Priced
from scheduler_app.database import Lease
from scheduler_app.errors import NodeError, RunFailed
from scheduler_app.models import ENDED, LIVE, Experiment, JobRun, Node, Reason, Rental, Worker
from scheduler_app.models.rentals import Phase, RentalQuerySet

TAKEN_SECONDS = 600  # for which an offer that could not be had is passed over


class Ledger:
    def __init__(self, run: JobRun, lease: Lease) -> None:
        self.lease, self.wanted = lease, run.spec
        self.experiment_id = run.experiment_id
        self.berths = machines_for(self.wanted)

    def mine(self) -> RentalQuerySet:
        return Rental.objects.filter(run_id=self.lease.run_id, attempt=self.lease.attempt)

    def held(self) -> list[Rental]:
        return list(self.mine().wanted().select_related("node"))

    def at(self, berth: int) -> Rental | None:
        return self.mine().wanted().select_related("node").filter(berth=berth).first()

    def get(self, rental: Rental) -> Rental:
        return Rental.objects.select_related("node").get(pk=rental.pk)

    def adopt(self) -> list[Rental]:
        """Takes over what an earlier run or attempt of the experiment left."""
        with self.lease.writing() as run:
            idle = Rental.objects.idle().filter(experiment_id=self.experiment_id, service=settings.VAST_URL)
            best = idle.order_by("-phase", "berth")  # READY, LOADING, ASKING
            if self.wanted.max_price:
                best = best.filter(hourly__lte=self.wanted.max_price + money.PRICE_TOLERANCE)
            adopted = list(best.select_for_update()[: self.berths])
            for berth, rental in enumerate(adopted):
                rental.run, rental.attempt, rental.berth = run, run.attempt, berth
                rental.answered_at = rental.answered_at or time.time()
                rental.kept_at = time.time()
                rental.save()
            if run.experiment.runs.filter(state__in=LIVE).count() >= self.wanted.concurrency:
                idle.release("no run needs it any more")
        return adopted

    def taken_offers(self) -> set[int | None]:
        refused = Q(listed={}, asked_at__gt=time.time() - TAKEN_SECONDS)
        taken = Rental.objects.filter(refused | ~Q(phase=Phase.GONE), service=settings.VAST_URL)
        return set(taken.values_list("offer_id", flat=True))

    def intend(self, berth: int, quote: Quote, account: str) -> Rental:
        """Records a quote's first machine before it is asked for, if the budget pays for them all."""
        choice: Priced = quote.chosen[0]
        offer = choice.offer
        with self.lease.writing(durable=True) as run:
            if run.stop_requested:
                raise NodeError("The run is being stopped.")
            self._check_price(quote)
            if quote.least_budget > money.headroom(self.experiment_id):
                if run.experiment.rentals.filter(phase=Phase.RELEASING).exists():
                    raise Unavailable("The budget allows no other machine until the released ones are gone.")
                # One machine may have been asked for, but a resume starts with all of them.
                committed = money.budget(self.experiment_id) - money.headroom(self.experiment_id)
                raise self.out_of_budget(committed + quote.least_budget * self.berths / len(quote.chosen))
            rental = Rental(
                service=settings.VAST_URL,
                account=account,
                experiment_id=self.experiment_id,
                run=run,
                attempt=run.attempt,
                berth=berth,
                offer_id=offer.id,
                machine_id=offer.machine_id,
                description=" in ".join(filter(None, [offer.gpus, offer.country]))[:300],
                hourly=choice.hourly,
                disk_hourly=choice.disk_hourly,
                down_price=offer.inet_down_cost,
                up_price=offer.inet_up_cost,
                orphan_timeout=self.wanted.orphan_timeout,
            )
            rental.node = Node.objects.create(
                name=str(rental), backend=Node.Backend.VAST, slots=offer.num_gpus
            )
            rental.save()
        return rental

    def _check_price(self, quote: Quote) -> None:
        if shown := self._shown_hourly():
            hourly = quote.hourly + sum(each.hourly for each in self._of_experiment())
            if clearly_above(hourly, shown):
                raise NoOffers(
                    f"With the best offers left, renting would cost ${hourly:.2f} an hour, not the "
                    f"${shown:.2f} that was shown. Wait for cheaper ones, or accept that price.",
                    "max_price",
                )

    def is_above_shown_price(self, rental: Rental) -> bool:
        """A host may charge more than it offered. If the total is then too high, the dearest machine goes."""
        shown, rentals = self._shown_hourly(), self._of_experiment()
        if not shown or not clearly_above(sum(each.hourly for each in rentals), shown):
            return False
        return rental == max(rentals, key=lambda each: each.hourly)

    def _shown_hourly(self) -> float | None:
        """Read afresh, as resuming another run of the set changes it."""
        return Experiment.objects.get(pk=self.experiment_id).shown_hourly

    def _of_experiment(self) -> list[Rental]:
        return list(Rental.objects.wanted().filter(experiment_id=self.experiment_id))

    def release(self, rental: Rental, reason: str, *, blamed: bool) -> None:
        with self.lease.writing(durable=True):
            self.mine().filter(pk=rental.pk).release(reason, blamed=blamed)

    def mark_ready(self, rental: Rental) -> None:
        with self.lease.writing():
            self.mine().wanted().filter(pk=rental.pk).update(phase=Phase.READY)

    def keep(self) -> None:
        """Marks its rentals as still wanted or, when the budget says so, releases them and ends the run."""
        with self.lease.writing():
            if not self.mine().wanted().update(kept_at=time.time()) or money.headroom(self.experiment_id) > 0:
                return
            for rentals in (self.mine(), Rental.objects.idle().filter(experiment_id=self.experiment_id)):
                rentals.release("the budget is used up")
        raise self.out_of_budget(total_to_go_on(self.experiment_id, self.wanted))

    def out_of_budget(self, enough: float) -> RunFailed:
        used, budget = spent(self.experiment_id), money.budget(self.experiment_id)
        return RunFailed(
            Reason.BUDGET,
            f"${used:.2f} of the ${budget:.2f} budget is spent, and the rest is too little to go on "
            "with, given what is held back for teardown and orphan-timeout. " + advice(enough),
        )

    def berths_with_workers(self) -> set[int]:
        live = Worker.objects.filter(run_id=self.lease.run_id).exclude(state__in=ENDED)
        return {rank // self.wanted.workers_per_machine for rank in live.values_list("rank", flat=True)}

    def image_has_run(self) -> bool:
        return Rental.objects.filter(experiment_id=self.experiment_id, fed_at__isnull=False).exists()


# What the service answered is recorded whoever owns the run by then.


def record_answer(rental: Rental, instance_id: int | None) -> None:
    row = Rental.objects.filter(pk=rental.pk)
    row.update(answered_at=time.time())
    if instance_id:
        row.update(instance_id=instance_id)
        row.filter(phase=Phase.ASKING).update(phase=Phase.LOADING)
        row.filter(phase=Phase.GONE).update(phase=Phase.RELEASING)


def record_refusal(rental: Rental, reason: str | None) -> None:
    """Nothing was created. Without a `reason` the offer was not at fault, and no trace is kept."""
    Node.objects.filter(rental=rental).delete()
    row = Rental.objects.filter(pk=rental.pk)
    if reason:
        row.update(phase=Phase.GONE, reason=reason, berth=None)
    else:
        row.delete()
