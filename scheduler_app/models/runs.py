import re
from pathlib import Path
from typing import Any, NamedTuple, Self

from django.conf import settings as django_settings
from django.db import models, transaction
from django.utils import timezone

from scheduler_app.engine.events import Kind, strict_json
from scheduler_app.engine.ports import DataSource
from scheduler_app.errors import LIST_RUNS, BadInput
from scheduler_app.models import fields
from scheduler_app.models.coordinators import Coordinator
from scheduler_app.models.fields import SettingsField
from scheduler_app.models.jobs import Job, Project, data_store
from scheduler_app.models.locks import lock
from scheduler_app.models.states import ENDED, LIVE, Reason, State, state_of_set
from scheduler_app.protocol.data_store import Copy
from scheduler_app.spec.settings import Settings

ID = re.compile(r"(\d{1,18})(?:\.(\d{1,9}))?", re.ASCII)


class UnknownId(BadInput):
    def __init__(self, label: str) -> None:
        super().__init__(f"There is no experiment or run {label}.{LIST_RUNS}", advice=LIST_RUNS)


class Extent(NamedTuple):
    """How far a run is, in the unit that its length was given in."""

    done: int
    total: int  # 0 where a script does not say
    unit: str  # "round" or "step"

    def __str__(self) -> str:
        return f"{self.fraction} {self.unit}s"

    @property
    def fraction(self) -> str:
        return f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"


class Experiment(models.Model):
    """One submission. Its state and times follow from those of its runs."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="experiments")
    job = models.ForeignKey(Job, models.PROTECT, related_name="experiments")
    name = fields.CharField(max_length=255)
    owner = models.ForeignKey(django_settings.AUTH_USER_MODEL, models.SET_NULL, null=True, blank=True)
    # The owner's id, which outlasts the account. So a deleted user is not taken for the command line.
    submitter = models.BigIntegerField(null=True, editable=False)
    settings = SettingsField()
    init_digest = fields.CharField(max_length=64, blank=True)
    fingerprint = fields.CharField(max_length=64, blank=True, db_index=True)  # tells a retried submission
    data = fields.JSONField(default=list)  # "name", "digest", "size", "files" and "path" ("" if uploaded)
    run_count = models.PositiveBigIntegerField(default=1)
    shown_hourly = models.FloatField(null=True, blank=True)  # the USD an hour that its user agreed to
    dry_run_of = fields.JSONField(default=dict)  # for a dry run: the real "settings", and how many "runs"
    state = fields.CharField(max_length=10, choices=State, default=State.PENDING, db_index=True)
    created_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["-id"]
        permissions = [
            ("run_local", "Can run jobs on the server itself"),
            ("rent_machines", "Can rent machines"),
            ("use_ray", "Can run jobs on the Ray cluster"),
        ]

    def __str__(self) -> str:
        return str(self.pk)

    @classmethod
    def find(cls, label: str) -> Self:
        """The experiment of an id such as 7 or 7.2."""
        match = ID.fullmatch(label.strip())
        found = cls.objects.filter(pk=match[1]).first() if match else None
        if not match or not found or not 1 <= int(match[2] or 1) <= found.run_count:
            raise UnknownId(label)
        return found

    @property
    def spec(self) -> Settings:
        return Settings.model_validate(self.settings)

    @property
    def is_set(self) -> bool:
        return self.run_count > 1

    def data_sources(self) -> list[DataSource]:
        sources = []
        for entry in self.data:
            if not (copy := Copy(data_store(), entry["digest"])).is_begun:
                raise BadInput(
                    f"What was stored of the data {entry['name']} is gone. Submit it again.", "data"
                )
            path = Path(entry["path"]) if entry["path"] else copy.content
            sources.append(DataSource(entry["name"], entry["digest"], entry["size"], path))
        return sources

    @transaction.atomic(savepoint=False)
    def follow_runs(self) -> None:
        """Of two runs that end at once, the second waits here, and so sees the end of the first."""
        [stored] = lock(Experiment.objects.filter(pk=self.pk))
        self.started_at = stored.started_at
        self.ended_at = stored.ended_at
        self.state = state_of_set(set(self.runs.order_by().values_list("state", flat=True).distinct()))
        if self.state in LIVE:
            self.started_at = self.started_at or timezone.now()
        self.ended_at = (self.ended_at or timezone.now()) if self.state in ENDED else None
        self.save(update_fields=["state", "started_at", "ended_at"])


class JobRun(models.Model):
    """One training."""

    experiment = models.ForeignKey(Experiment, models.CASCADE, related_name="runs")
    number = models.PositiveBigIntegerField()
    settings = SettingsField()
    params = fields.JSONField(default=dict)
    mended_job = models.ForeignKey(Job, models.PROTECT, null=True, blank=True, related_name="mended_runs")

    state = fields.CharField(max_length=10, choices=State, default=State.PENDING, db_index=True)
    reason = fields.CharField(max_length=20, choices=Reason, blank=True)
    message = models.TextField(blank=True)
    # What code needs to know of the message, so that none has to read it.
    waits_for_room = models.BooleanField(default=False, editable=False)
    advised_budget = models.FloatField(null=True, editable=False)  # the total to resume with, in USD
    result = fields.JSONField(default=dict)  # the latest evaluation, as strict JSON
    rounds_done = models.PositiveBigIntegerField(default=0)
    steps_done = models.PositiveBigIntegerField(default=0)  # by each worker, in those rounds
    steps_planned = models.PositiveBigIntegerField(default=0)  # by a script, if it says
    account = fields.JSONField(default=dict)  # the totals of engine.account; empty for older runs
    sending = fields.JSONField(default=dict)  # data under way: "names", "nodes", "done", "total" and "rate"
    cost_usd = models.FloatField(default=0.0)
    environment = fields.JSONField(default=dict)
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)

    queued = models.BooleanField(default=True)  # any scheduler may take it; otherwise only its owner
    owner = models.ForeignKey(Coordinator, models.SET_NULL, null=True, blank=True, related_name="runs")
    attempt = models.PositiveBigIntegerField(default=0)
    crashes = models.PositiveBigIntegerField(default=0)  # deaths of its scheduler since it last saved a round
    stop_requested = models.BooleanField(default=False)
    last_seq = models.PositiveBigIntegerField(default=0)
    last_batch = models.UUIDField(null=True, editable=False)  # tells whether a commit went through
    # Newest first: {"file", "rounds", "steps", "best" (a file or null), "frozen" (a file or null)}.
    # One that `resume --round` chose also has "went_back".
    checkpoints = fields.JSONField(default=list)

    class Meta:
        ordering = ["experiment_id", "number"]
        constraints = [models.UniqueConstraint(fields=["experiment", "number"], name="run_number")]
        indexes = [models.Index(fields=["experiment", "state"], name="run_by_state")]

    def __str__(self) -> str:
        return self.label

    @classmethod
    def named(cls, label: str) -> models.QuerySet["JobRun"]:
        """The run 7.2, or all the runs of 7."""
        runs = Experiment.find(label).runs.all()
        _, _, number = label.strip().partition(".")
        return runs.filter(number=int(number)) if number else runs

    @classmethod
    def find(cls, label: str) -> "JobRun":
        """The run 7.2, or the only run of 7."""
        first, *others = cls.named(label)[:2]
        if others:
            raise BadInput(
                f"{label} is a set of {first.experiment.run_count} runs. Name one, such as {first}."
            )
        return first

    @property
    def label(self) -> str:
        return f"{self.experiment_id}.{self.number}"

    @property
    def spec(self) -> Settings:
        return Settings.model_validate(self.settings)

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def job(self) -> Job:
        """The code of its latest attempt, which a resume may have replaced."""
        return self.mended_job or self.experiment.job

    @property
    def is_script(self) -> bool:
        return self.settings["args"] is not None

    @property
    def is_unjoined(self) -> bool:
        """A script on one worker that has merged nothing. It may never join, and so has no steps or model."""
        return self.is_script and self.settings["nodes"] == 1 and not (self.rounds_done or self.steps_planned)

    @property
    def extent(self) -> Extent:
        if self.settings["steps"] or self.is_script:
            return Extent(self.steps_done, self.settings["steps"] or self.steps_planned, "step")
        return Extent(self.rounds_done, self.settings["rounds"], "round")

    @property
    def rounds_saved(self) -> int:
        return self.checkpoints[0]["rounds"] if self.checkpoints else 0

    @property
    def kept_rounds(self) -> list[int]:
        """Those that a checkpoint ends with, in order."""
        return sorted({pointer["rounds"] - 1 for pointer in self.checkpoints if pointer["rounds"]})

    @property
    def folder(self) -> Path:
        return Path(django_settings.ROUNDHOUSE_HOME, "runs", self.label)

    @property
    def files_folder(self) -> Path:
        """What the job wrote to `output_dir`."""
        return self.folder / "files"

    def change_state(self, state: str, message: str = "", reason: str = "") -> None:
        """Saves the run with its new state and an event. The caller's transaction holds its row."""
        self.state = state
        self.message = message
        self.reason = reason
        self.waits_for_room = False
        if state in LIVE:
            self.started_at = self.started_at or timezone.now()
        self.ended_at = timezone.now() if self.ended else None
        self.append_event(Kind.STATE, state=state, reason=reason or None, message=message)
        self.experiment.follow_runs()
        if self.ended and not self.experiment.dry_run_of:  # whoever asked for that is watching
            self.endings.create(state=state, reason=reason, message=message)

    def append_event(self, kind: Kind, **data: Any) -> None:
        """Saves the run with one more event. The caller's transaction holds its row."""
        self.last_seq += 1
        self.save()
        self.events.create(
            seq=self.last_seq, kind=kind, time=timezone.now().timestamp(), data=strict_json(data)
        )

    def let_go(self, state: str, message: str = "", reason: str = "") -> None:
        """Leaves the run ended or PENDING, with no owner, seats or live workers."""
        self.owner = None
        self.stop_requested = False
        self.crashes = 0 if state in ENDED else self.crashes
        self.seats.all().delete()
        self.workers.exclude(state__in=ENDED).update(
            state=State.KILLED, reason=Reason.INTERRUPTED, ended_at=timezone.now()
        )
        self.change_state(state, message, reason)
