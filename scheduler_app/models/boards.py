import os
from typing import Self

from django.db import models, transaction

from scheduler_app.models import fields
from scheduler_app.models.coordinators import process_start, this_host
from scheduler_app.models.locks import lock
from scheduler_app.models.runs import Experiment


class Board(models.Model):
    """A process that serves TensorBoard for an experiment. It ends when its row is deleted."""

    experiment = models.OneToOneField(Experiment, models.CASCADE, related_name="+")
    url = fields.CharField(max_length=200)
    host = fields.CharField(max_length=300)
    pid = models.PositiveBigIntegerField()
    process_start = fields.CharField(max_length=40)

    def __str__(self) -> str:
        return self.url

    @classmethod
    def serving(cls, experiment: Experiment | None = None) -> list[Self]:
        boards = cls.objects.filter(host=this_host(), **({"experiment": experiment} if experiment else {}))
        return [board for board in boards if process_start(board.pid) == board.process_start]

    @classmethod
    def url_of(cls, experiment: Experiment) -> str | None:
        return next((board.url for board in cls.serving(experiment)), None)

    @classmethod
    @transaction.atomic
    def for_this_process(cls, experiment: Experiment, url: str) -> Self:
        lock(Experiment.objects.filter(pk=experiment.pk))
        cls.objects.filter(experiment=experiment).delete()
        pid = os.getpid()
        return cls.objects.create(
            experiment=experiment, url=url, host=this_host(), pid=pid, process_start=process_start(pid) or ""
        )
