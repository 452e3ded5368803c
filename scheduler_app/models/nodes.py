from django.db import models

from scheduler_app.engine.machines import Facts
from scheduler_app.models import fields
from scheduler_app.models.runs import JobRun


class Node(models.Model):
    """A machine: this one, one of the inventory, or a rented one."""

    class Backend(models.TextChoices):
        LOCAL = "local"
        INVENTORY = "inventory"
        VAST = "vast"

    name = fields.CharField(max_length=255, unique=True)
    backend = fields.CharField(max_length=10, choices=Backend, default=Backend.INVENTORY)
    enabled = models.BooleanField(default=True, help_text="A disabled node gets no new workers.")
    slots = models.PositiveBigIntegerField(default=1, help_text="How many workers it may hold at once.")
    slots_follow_gpus = models.BooleanField(default=False)  # each check sets one slot per GPU

    ssh = models.TextField("ssh line", blank=True)
    python = fields.CharField(
        max_length=1000, blank=True, help_text="Its path on the node. Leave empty to have one found."
    )
    folder = fields.CharField(
        max_length=1000,
        blank=True,
        help_text="Where it caches code, environments and data. ~/.cache/roundhouse if empty.",
    )
    host_keys = fields.JSONField(default=dict, blank=True)  # its own and its jump hosts', by address

    facts = fields.JSONField(default=dict, blank=True)  # from the last check that succeeded
    problem = models.TextField(blank=True)  # why the last check, or the last start of a worker, failed
    checked_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def known(self) -> Facts | None:
        return Facts.model_validate(self.facts) if self.facts else None

    def problem_for(self, *, staff: bool) -> str:
        """The cause may name its address, its account and the path of its key."""
        return (
            self.problem if staff or not self.problem else "The last try to use it failed. Staff can see why."
        )


class Seat(models.Model):
    """The slot and resources that one rank of a live run holds on a node."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="seats")
    rank = models.PositiveBigIntegerField()
    node = models.ForeignKey(Node, models.PROTECT, related_name="seats")
    slot = models.PositiveBigIntegerField()
    cpus = models.FloatField(default=0.0)
    mem = models.FloatField(default=0.0)  # GiB
    gpus = fields.JSONField(default=list)  # UUIDs

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["node", "slot"], name="slot_once"),
            models.UniqueConstraint(fields=["run", "rank"], name="rank_seated_once"),
        ]

    def __str__(self) -> str:
        return f"{self.node} slot {self.slot}"


class LastSeat(models.Model):
    """Where a rank last sat. It outlasts the attempt, as the worker and its files may still be there."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="last_seats")
    rank = models.PositiveBigIntegerField()
    node = models.ForeignKey(Node, models.CASCADE, related_name="+")
    slot = models.PositiveBigIntegerField()
    gpus = fields.JSONField(default=list)  # UUIDs

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "rank"], name="rank_last_seated_once")]

    def __str__(self) -> str:
        return f"{self.node} slot {self.slot}"

    @classmethod
    def note(cls, run: JobRun, rank: int, node: Node, slot: int, gpus: list[str]) -> None:
        """The caller's transaction holds the run."""
        run.last_seats.filter(models.Q(rank=rank) | models.Q(node=node, slot=slot)).delete()
        cls.objects.create(run=run, rank=rank, node=node, slot=slot, gpus=gpus)
