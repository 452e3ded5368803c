import uuid

from django.db import models
from django.utils import timezone

from scheduler_app.models import fields


class Ending(models.Model):
    """A run's end that people have not been told of. Any process may write one, even one without mail."""

    run = models.ForeignKey("JobRun", models.CASCADE, related_name="endings")
    state = fields.CharField(max_length=10)
    reason = fields.CharField(max_length=20, blank=True)
    message = models.TextField(blank=True)
    at = models.DateTimeField(default=timezone.now, db_index=True)
    told = models.BooleanField(default=False)  # as a set's first failure; kept until the set ends

    def __str__(self) -> str:
        return f"{self.run} {self.state}"


class Message(models.Model):
    """The outbox. A message is deleted once it has been delivered."""

    class Channel(models.TextChoices):
        EMAIL = "email"
        WEBHOOK = "webhook"

    key = models.UUIDField(default=uuid.uuid4)  # lets a receiver drop a repeat
    channel = fields.CharField(max_length=10, choices=Channel)
    recipient = fields.CharField(max_length=254, blank=True)  # a hook's URL is a secret, and is not stored
    subject = models.TextField()
    body = models.TextField()
    html = models.TextField(blank=True)  # the same for a mail program that shows it
    data = fields.JSONField(default=dict)
    created_at = models.DateTimeField(default=timezone.now)
    tries = models.PositiveBigIntegerField(default=0)
    next_try_at = models.DateTimeField(default=timezone.now)
    problem = models.TextField(blank=True)  # why the last try failed

    class Meta:
        verbose_name = "unsent message"

    def __str__(self) -> str:
        return self.subject
