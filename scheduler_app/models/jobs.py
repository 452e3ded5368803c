from functools import cached_property
from pathlib import Path

from django.conf import settings
from django.db import models

from scheduler_app.models import fields
from scheduler_app.spec.outline import Outline


def stored_file(digest: str) -> Path:
    """Where a job's bundle or a file of starting weights is kept, by its SHA-256."""
    return Path(settings.ROUNDHOUSE_HOME, "files", digest)


def data_store() -> Path:
    """Where the manifests of `data` are kept, and the files of what was uploaded."""
    return Path(settings.ROUNDHOUSE_HOME, "data")


class Project(models.Model):
    name = fields.CharField(max_length=100, unique=True)

    def __str__(self) -> str:
        return self.name


class Job(models.Model):
    """An immutable snapshot of code."""

    FORMAT = 3  # of the bundle and of `declared`; 2 has no links, empty folders or layout, and 1 no scripts

    name = fields.CharField(max_length=255)
    digest = fields.CharField(max_length=64, db_index=True)
    format = models.PositiveBigIntegerField(default=FORMAT)
    entry = fields.CharField(max_length=255)
    declared = fields.JSONField(default=dict)
    commit = fields.CharField(max_length=80, blank=True)
    branch = fields.CharField(max_length=255, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"{self.name}@{self.digest[:8]}"

    @property
    def title(self) -> str:
        """An uploaded train.py is stored as "train (USER)", to have a cache and history of its own."""
        stem = Path(self.entry).stem
        return stem if self.name.startswith(f"{stem} (") else self.name

    @cached_property
    def outline(self) -> Outline:
        return Outline.model_validate(self.declared)

    @property
    def bundle(self) -> Path:
        return stored_file(self.digest)
