import hashlib
import secrets
from datetime import timedelta
from typing import Self

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models
from django.utils import timezone


def digest_of(secret: str) -> str:
    """A fast hash is enough: these secrets are 256 random bits, not passwords."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Token(models.Model):
    """Acts as its user on every route. Deleting it revokes it."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    beginning = models.CharField(max_length=12, help_text="Enough of the token to recognise it by.")
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now)
    used_at = models.DateTimeField("last used", null=True, blank=True)

    class Meta:
        ordering = ["-id"]
        verbose_name = "API token"

    def __str__(self) -> str:
        return f"{self.name} ({self.beginning}…)"

    @classmethod
    def issue(cls, user: User, name: str) -> str:
        """Returns the secret, which is stored nowhere."""
        secret = f"rh_{secrets.token_urlsafe(32)}"
        cls.objects.create(user=user, name=name, beginning=secret[:9], digest=digest_of(secret))
        return secret

    @classmethod
    def accept(cls, secret: str) -> Self | None:
        tokens = cls.objects.filter(digest=digest_of(secret), user__is_active=True)
        token = tokens.select_related("user").first()
        now = timezone.now()
        # A write for every request would queue readers behind the runs that are recording.
        if token and (not token.used_at or now - token.used_at > timedelta(minutes=1)):
            cls.objects.filter(pk=token.pk).update(used_at=now)
        return token


class SignInLink(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"sign-in link for {self.user}"


class FailedSignIn(models.Model):
    name_digest = models.CharField(max_length=64, db_index=True)  # people type passwords in the name field
    address = models.CharField(max_length=64, db_index=True)
    at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"from {self.address} at {self.at}"
