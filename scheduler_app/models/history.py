"""Results over time. A batch holds cases, a case holds results, and each result belongs to a series."""

import uuid
from pathlib import Path

from django.conf import settings
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils import timezone

from scheduler_app.models import fields
from scheduler_app.models.runs import Experiment, JobRun


class Better(models.TextChoices):
    HIGHER = "higher"
    LOWER = "lower"


class Series(models.Model):
    """One metric of one job, under the same settings, on the same hardware and in the same unit."""

    key = fields.CharField(max_length=64, unique=True, editable=False)  # a hash of all that
    project = fields.CharField(max_length=100, blank=True)  # empty for imported logs
    job = fields.CharField(max_length=255, db_index=True)
    settings = fields.JSONField(default=dict)
    machine_type = fields.CharField(max_length=100)
    device_type = fields.CharField(max_length=255, blank=True)
    metric = fields.CharField(max_length=210)
    unit = fields.CharField(max_length=40, blank=True)

    better = fields.CharField(
        max_length=6, choices=Better, blank=True, help_text="Without a direction nothing is checked."
    )
    checked = models.BooleanField(default=True, help_text="Whether a new result can raise an alert.")
    threshold = models.FloatField(
        null=True,
        blank=True,
        validators=[MinValueValidator(0.01), MaxValueValidator(1000)],
        help_text="In percent. Leave empty for the usual one.",
    )
    baseline = models.ForeignKey("Result", models.SET_NULL, null=True, blank=True, related_name="+")

    class Meta:
        verbose_name_plural = "series"

    def __str__(self) -> str:
        return f"{self.job} {self.metric} on {self.hardware}"

    def get_absolute_url(self) -> str:
        return f"/history/{self.pk}/"

    @property
    def hardware(self) -> str:
        return ", ".join(filter(None, [self.machine_type, self.device_type]))

    @property
    def least_change(self) -> float:
        """The threshold as a share, before noise widens it."""
        return (self.threshold or settings.ROUNDHOUSE_REGRESSION_THRESHOLD) / 100


class Batch(models.Model):
    """One experiment or one import: what one message is about."""

    key = fields.CharField(max_length=64, unique=True)
    title = models.TextField()
    experiment = models.ForeignKey(Experiment, models.SET_NULL, null=True, blank=True, related_name="+")
    importing = models.BooleanField(default=False)
    folder_name = models.UUIDField(default=uuid.uuid4)
    updated_at = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name_plural = "batches of results"

    def __str__(self) -> str:
        return self.title

    @property
    def folder(self) -> Path:
        """Holds its cases' logs."""
        return Path(settings.ROUNDHOUSE_HOME, "imports", self.folder_name.hex)


class Case(models.Model):
    """One finish of a run, or one index file. It outlives its run."""

    key = fields.CharField(max_length=64, unique=True)  # so that nothing is recorded twice
    batch = models.ForeignKey(Batch, models.CASCADE, related_name="cases")
    run = models.ForeignKey(JobRun, models.SET_NULL, null=True, blank=True, related_name="cases")
    attempt = models.PositiveBigIntegerField(null=True, blank=True)  # None for a file
    name = models.TextField()  # the run's id, or the file's name
    branch = fields.CharField(max_length=255, blank=True)
    environment = fields.JSONField(default=dict)  # commit, framework, cuda, cudnn, image and the like
    logs = fields.JSONField(default=dict)  # the original name of each kind of log that is kept
    measured_at = models.DateTimeField()
    untold = models.BooleanField(default=False, db_index=True)  # has bad news that no message holds yet

    def __str__(self) -> str:
        return self.name if self.attempt is None else f"run {self.name}"

    def get_absolute_url(self) -> str:
        """Empty once its run is deleted."""
        if self.run_id:
            return f"/runs/{self.name}/"
        return f"/history/logs/{self.pk}/index/" if self.logs else ""

    @property
    def facts(self) -> dict[str, str]:
        return self.environment | ({"branch": self.branch} if self.branch else {})

    def log(self, kind: str) -> Path:
        return self.batch.folder / f"{self.key}-{kind}"


class Outcome(models.TextChoices):
    REGRESSION = "regression"
    IMPROVEMENT = "improvement"
    FAILED = "failed"


class ResultQuerySet(models.QuerySet["Result"]):
    def alerts(self) -> "ResultQuerySet":
        return self.filter(verdict=Outcome.REGRESSION, dismissed=False)

    def bad_news(self) -> "ResultQuerySet":
        return self.filter(verdict__in=(Outcome.REGRESSION, Outcome.FAILED), dismissed=False)

    def up_to(self, last: "Result") -> "ResultQuerySet":
        """`last` and those before it in its series. An old version may have been imported after it."""
        earlier = models.Q(place__lt=last.place) | models.Q(place=last.place, pk__lte=last.pk)
        return self.filter(earlier, series=last.series_id)

    def in_full(self) -> "ResultQuerySet":
        return self.select_related("series", "case")


class Result(models.Model):
    """A value, and what the check made of it when it was recorded."""

    series = models.ForeignKey(Series, models.CASCADE, related_name="results")
    case = models.ForeignKey(Case, models.CASCADE, related_name="results")
    place = fields.CharField(max_length=120, blank=True)  # sorts by framework version; empty for a run
    value = models.FloatField(null=True, blank=True)  # None where it failed
    uncertainty = models.FloatField(default=0.0)  # its standard error, as a share of it
    failure = models.TextField(blank=True)

    verdict = fields.CharField(max_length=11, choices=Outcome, blank=True, db_index=True)
    # By base ("mean", then "best" or "pinned"): history.check.Comparison.
    comparisons = fields.JSONField(default=dict)
    dismissed = models.BooleanField(default=False)

    objects = ResultQuerySet.as_manager()

    class Meta:
        ordering = ["place", "id"]

    def __str__(self) -> str:
        return f"{self.series} in {self.case}"


class Schedule(models.Model):
    """Submits an experiment again and again."""

    experiment = models.OneToOneField(Experiment, models.CASCADE, related_name="schedule")
    owner = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.CASCADE,
        help_text="Owns each submission, which needs their permissions as they are then.",
    )
    cron = fields.CharField(
        max_length=200, help_text="Minute, hour, day, month and weekday: 0 3 * * 1 is Mondays at 03:00."
    )
    time_zone = fields.CharField(max_length=64, default="UTC", help_text="Such as UTC or Europe/Berlin.")
    budget = models.FloatField(
        null=True,
        blank=True,
        validators=[MinValueValidator(0.01)],
        help_text="USD for each submission. Leave empty for the experiment's.",
    )
    total_budget = models.FloatField(
        null=True,
        blank=True,
        validators=[MinValueValidator(0.01)],
        help_text="USD for all submissions together. Leave empty for no limit.",
    )
    enabled = models.BooleanField(default=True)
    next_at = models.DateTimeField(editable=False)
    problem = models.TextField(blank=True, editable=False)  # why nothing was submitted the last time

    def __str__(self) -> str:
        return f"schedule of experiment {self.experiment_id}"


class Submission(models.Model):
    """What a schedule has submitted."""

    schedule = models.ForeignKey(Schedule, models.CASCADE, related_name="submissions")
    experiment = models.OneToOneField(Experiment, models.SET_NULL, null=True, blank=True, related_name="+")
    budget = models.FloatField(default=0.0)  # counts as spent once the experiment is deleted

    def __str__(self) -> str:
        return f"experiment {self.experiment_id}"
