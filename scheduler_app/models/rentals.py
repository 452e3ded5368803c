"""Rented machines. A time is seconds since the epoch, and a price is USD."""

import secrets
import time
from typing import Self

from django.conf import settings
from django.db import models

from scheduler_app.models import fields
from scheduler_app.models.locks import update_all
from scheduler_app.models.nodes import LastSeat, Node
from scheduler_app.models.runs import Experiment, JobRun
from scheduler_app.models.states import LIVE, State


def label_prefix() -> str:
    return f"roundhouse-{settings.ROUNDHOUSE_INSTALLATION}-"


def new_label() -> str:
    return label_prefix() + secrets.token_hex(6)


class Phase(models.TextChoices):
    ASKING = "ASKING"  # recorded, and perhaps created
    LOADING = "LOADING"
    READY = "READY"
    WAITING = "WAITING"  # for its user's next run, until its deadline
    RELEASING = "RELEASING"  # to be destroyed, and billing until the service confirms that it is
    GONE = "GONE"
    STRAY = "STRAY"  # has this installation's label but was not rented here; only reported


class ReasonCode(models.TextChoices):
    """The reasons for giving a machine up that later decisions depend on."""

    ON_CPU = "on_cpu"
    SLOW = "slow"
    PASSED_ON = "passed_on"  # The instance lives on, under another experiment's record.


BY_HAND = "it was released by hand"
WANTED = (Phase.ASKING, Phase.LOADING, Phase.READY)
HELD = models.Q(berth__isnull=False, run__state__in=LIVE, run__attempt=models.F("attempt"))


class RentalQuerySet(models.QuerySet["Rental"]):
    def open(self) -> Self:
        return self.exclude(phase=Phase.GONE)

    def wanted(self) -> Self:
        return self.filter(phase__in=WANTED)

    def waiting(self) -> Self:
        """Those whose wait is not over yet."""
        return self.filter(phase=Phase.WAITING, deadline__gt=time.time())

    def overdue(self) -> Self:
        """Those whose wait is over, and that no listing has shown to be gone."""
        return self.filter(phase=Phase.WAITING, deadline__lte=time.time())

    def at(self, position: int) -> Self:
        return self.wanted().filter(berth=position)

    def ever_reached(self) -> Self:
        return self.exclude(fed_at=None)

    def held(self) -> Self:
        """Those that a run is using."""
        return self.wanted().filter(HELD)

    def idle(self) -> Self:
        """Those between two runs, or left by a coordinator that is gone."""
        return self.wanted().exclude(pk__in=self.model.objects.held())

    def unaccounted(self) -> Self:
        """Those that may be billing although no run is using them or about to."""
        between_runs = self.wanted().filter(
            experiment__runs__state=State.PENDING, experiment__runs__owner__isnull=False
        )
        in_a_live_set = self.wanted().filter(experiment__state__in=LIVE)
        unused = self.open().exclude(pk__in=between_runs).exclude(pk__in=in_a_live_set)
        return unused.exclude(pk__in=self.waiting().filter(experiment__isnull=False))

    def release(self, reason: str, *, blamed: bool = False, code: str = "") -> int:
        """Commits the intent to destroy them, which any reconciler then carries out."""
        chosen = self.open().exclude(phase=Phase.RELEASING)
        return update_all(
            chosen, phase=Phase.RELEASING, reason=reason, reason_code=code, blamed=blamed, berth=None
        )


class Rental(models.Model):
    label = fields.CharField(max_length=256, unique=True, default=new_label)
    # A listing says nothing about what another service or account holds.
    service = fields.CharField(max_length=300)
    account = fields.CharField(max_length=40)
    phase = fields.CharField(max_length=10, choices=Phase, default=Phase.ASKING, db_index=True)
    reason = models.TextField(blank=True)  # why it was given up
    reason_code = fields.CharField(max_length=20, choices=ReasonCode, default="", editable=False)
    blamed = models.BooleanField(default=False)  # its machine is avoided for a while
    problem = models.TextField(blank=True)  # why it could not be listed or destroyed

    experiment = models.ForeignKey(Experiment, models.SET_NULL, null=True, blank=True, related_name="rentals")
    # The run that holds it, or last did, pays for it.
    run = models.ForeignKey(JobRun, models.SET_NULL, null=True, blank=True, related_name="rentals")
    attempt = models.PositiveBigIntegerField(default=0)
    berth = models.PositiveBigIntegerField(null=True, blank=True)  # which of the run's machines it is
    node = models.OneToOneField(Node, models.SET_NULL, null=True, blank=True, related_name="rental")

    offer_id = models.BigIntegerField(null=True, blank=True)
    machine_id = models.BigIntegerField(null=True, blank=True)
    # An Offer of backends/cloud/provider.py. Older rentals have none.
    offer = fields.JSONField(default=dict, blank=True)
    description = fields.CharField(max_length=300, blank=True)
    instance_id = models.BigIntegerField(null=True, blank=True)
    listed = fields.JSONField(default=dict, blank=True)  # the latest Instance of backends/cloud/provider.py

    hourly = models.FloatField(default=0.0)  # while it runs, with its disk
    disk_hourly = models.FloatField(default=0.0)
    down_price = models.FloatField(default=0.0)  # per GB
    up_price = models.FloatField(default=0.0)
    bytes_down = models.PositiveBigIntegerField(default=0)  # its own counters, as last read
    bytes_up = models.PositiveBigIntegerField(default=0)
    traffic_hourly = models.FloatField(default=0.0)  # between the last two readings
    cost_usd = models.FloatField(default=0.0)

    orphan_timeout = models.FloatField(default=0.0)
    asked_at = models.FloatField(default=time.time)
    answered_at = models.FloatField(null=True, blank=True)  # when the create ended, with or without a reply
    kept_at = models.FloatField(default=time.time)  # when a coordinator last wanted it
    fed_at = models.FloatField(null=True, blank=True)
    watched = models.BooleanField(default=False)  # its watchdog was alive, and had its key, at that check-in
    deadline = models.FloatField(null=True, blank=True)  # of a wait; see backends/cloud/waiting.py
    metered_at = models.FloatField(default=time.time)
    destroyed_at = models.FloatField(null=True, blank=True)  # when the service accepted the destroy

    objects = RentalQuerySet.as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"vast-{self.label[-6:]}"

    # These two give plain names to released fields.

    @property
    def position(self) -> int | None:
        return self.berth

    @position.setter
    def position(self, position: int | None) -> None:
        self.berth = position

    @property
    def checked_in_at(self) -> float | None:
        """When a login last reset its watchdog."""
        return self.fed_at

    @checked_in_at.setter
    def checked_in_at(self, when: float) -> None:
        self.fed_at = when

    @property
    def waits_until(self) -> float | None:
        return self.deadline if self.phase == Phase.WAITING else None

    def give_to(self, run: JobRun, position: int) -> None:
        """The caller's transaction holds its row."""
        now = time.time()
        if self.waits_until:
            self.deadline = max(self.waits_until, now + self.orphan_timeout)
            has_had_workers = LastSeat.objects.filter(node=self.node).exists()
            self.phase = Phase.READY if has_had_workers else Phase.LOADING
        self.run = run
        self.attempt = run.attempt
        self.position = position
        self.answered_at = self.answered_at or now
        self.kept_at = now
        self.save()

    def charge(self, usd: float) -> None:
        """Adds to its cost and to its run's. The caller's transaction holds its row."""
        self.cost_usd += usd
        Rental.objects.filter(pk=self.pk).update(cost_usd=self.cost_usd)
        JobRun.objects.filter(rentals=self).update(cost_usd=models.F("cost_usd") + usd)
