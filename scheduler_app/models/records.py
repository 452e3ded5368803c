"""What happened in a run and what was measured. A `time` is seconds since the epoch."""

from django.db import models
from django.utils import timezone

from scheduler_app.models import fields
from scheduler_app.models.nodes import Node
from scheduler_app.models.runs import JobRun
from scheduler_app.models.states import State


class Worker(models.Model):
    """One start of one rank on one node."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="workers")
    rank = models.PositiveBigIntegerField()
    attempt = models.PositiveBigIntegerField(default=1)
    node = models.ForeignKey(Node, models.SET_NULL, null=True, blank=True, related_name="workers")
    node_name = fields.CharField(max_length=255, blank=True)  # outlives the node
    pid = models.PositiveBigIntegerField(null=True, blank=True)
    follower_pids = fields.JSONField(default=list)  # where it is several processes
    peak_memory = models.PositiveBigIntegerField(null=True, blank=True)  # of one process, on its device
    gpus = fields.JSONField(default=list)  # UUIDs; the request is in the run's settings
    environment = fields.JSONField(default=dict)  # engine.machines.Environment
    usage = fields.JSONField(default=dict)  # the latest engine.machines.Usage
    state = fields.CharField(max_length=10, choices=State, default=State.STARTING)
    reason = fields.CharField(max_length=20, blank=True)
    message = models.TextField(blank=True)
    exit_code = models.BigIntegerField(null=True, blank=True)  # negative for a signal
    started_at = models.DateTimeField(default=timezone.now)
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["rank", "id"]

    def __str__(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        return f"{self.run.label}.{self.rank}"


class Output(models.Model):
    """A piece of what a worker printed, not cut at line ends. Ids rise within a run."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="output")
    worker = models.ForeignKey(Worker, models.CASCADE, related_name="output")
    time = models.FloatField()
    text = models.TextField()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.text


class Round(models.Model):
    """A merged round."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="rounds", db_index=False)
    number = models.PositiveBigIntegerField()
    workers = models.PositiveBigIntegerField()
    survivors = models.PositiveBigIntegerField()
    samples = models.PositiveBigIntegerField()
    steps = models.PositiveBigIntegerField()  # of all survivors together
    started_at = models.FloatField()
    seconds = models.FloatField()
    pushed_bytes = models.PositiveBigIntegerField()
    pulled_bytes = models.PositiveBigIntegerField()
    weight_norm = models.FloatField()
    delta_norm = models.FloatField()
    loss = models.FloatField(null=True, blank=True)  # a script may log none
    # The first two are means over the survivors. What the three leave of `seconds` went to waiting.
    train_seconds = models.FloatField()
    transfer_seconds = models.FloatField()
    merge_seconds = models.FloatField()
    recover_seconds = models.FloatField()  # before `started_at`: failed tries, and waiting for workers
    slowest_rank = models.PositiveBigIntegerField()
    # The run's, at the round's end. Rounds that earlier releases stored have none.
    last_step = models.PositiveBigIntegerField(null=True, blank=True)
    cost_usd = models.FloatField(null=True, blank=True)
    hourly_usd = models.FloatField(null=True, blank=True)

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="round_once")]

    def __str__(self) -> str:
        return f"round {self.number}"


class Event(models.Model):
    """`seq` counts from 1 within a run, with no gaps. engine.events.Kind describes `data`."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="events", db_index=False)
    seq = models.PositiveBigIntegerField()
    kind = fields.CharField(max_length=20)
    time = models.FloatField()
    round = models.PositiveBigIntegerField(null=True, blank=True)
    rank = models.PositiveBigIntegerField(null=True, blank=True)
    duration = models.FloatField(null=True, blank=True)
    bytes = models.PositiveBigIntegerField(null=True, blank=True)
    error = models.TextField(blank=True)
    data = fields.JSONField(default=dict)
    superseded = models.BooleanField(default=False)  # its round was run again after a rewind

    class Meta:
        ordering = ["seq"]
        constraints = [models.UniqueConstraint(fields=["run", "seq"], name="event_once")]
        indexes = [
            models.Index(fields=["run", "round"], name="event_by_round"),
            models.Index(fields=["run", "kind", "round"], name="event_by_kind"),
        ]

    def __str__(self) -> str:
        return f"{self.seq} {self.kind}"


class Metric(models.Model):
    """A metric in one round. Names begin with `train/` (loss, lr, and what else is logged) or `eval/`."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="metrics", db_index=False)
    name = fields.CharField(max_length=210)
    round = models.PositiveBigIntegerField()
    samples = models.PositiveBigIntegerField()  # merged so far
    time = models.FloatField()
    value = models.FloatField(null=True, blank=True)  # null is NaN, which SQLite cannot store
    # Of the round's finite logged values. If all are null, as in older runs, `value` stands for them.
    last = models.FloatField(null=True, blank=True)
    lowest = models.FloatField(null=True, blank=True)
    highest = models.FloatField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name", "round"], name="metric_once")]

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


class MetricSummary(models.Model):
    """Lets lists sort by a metric without reading its history. Only finite values count."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="summaries", db_index=False)
    name = fields.CharField(max_length=210, db_index=True)
    last = models.FloatField(null=True, blank=True)
    lowest = models.FloatField(null=True, blank=True)
    highest = models.FloatField(null=True, blank=True)
    sketched = models.PositiveBigIntegerField(default=0)  # the rounds before this have their sketches

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="summary_once")]

    def __str__(self) -> str:
        return self.name


class MetricSketch(models.Model):
    """The points that draw a stretch of a metric's rounds. reports.figures.sketches writes and reads them."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="sketches", db_index=False)
    name = fields.CharField(max_length=210)
    end = models.PositiveBigIntegerField()  # the first round after the stretch
    points = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name", "end"], name="sketch_once")]

    def __str__(self) -> str:
        return f"{self.name} before round {self.end}"


class CurvePiece(models.Model):
    """A part of a curve by step, of all workers. reports.figures.step_store writes and reads them."""

    run = models.ForeignKey(JobRun, models.CASCADE, related_name="curve_pieces", db_index=False)
    name = fields.CharField(max_length=210)
    spans = models.BinaryField()

    class Meta:
        indexes = [models.Index(fields=["run", "name"], name="piece_by_name")]

    def __str__(self) -> str:
        return self.name


class ResourceSample(models.Model):
    run = models.ForeignKey(JobRun, models.CASCADE, related_name="samples")
    worker = models.ForeignKey(Worker, models.CASCADE, related_name="samples")
    time = models.FloatField()
    usage = fields.JSONField()  # engine.machines.Usage

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"sample at {self.time}"
