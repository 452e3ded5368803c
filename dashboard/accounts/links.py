"""One-time sign-in links, which stand in for a default password."""

import itertools
import secrets
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from dashboard.accounts.models import SignInLink, digest_of
from scheduler_app.models.locks import lock_key

LIFETIME = timedelta(hours=1)


@transaction.atomic
def first_staff_user() -> User:
    """Whoever can run commands on the data folder acts as this user, who is made if there is none."""
    lock_key("first staff user")
    if found := User.objects.filter(is_active=True, is_staff=True).order_by("-is_superuser", "id").first():
        return found
    names = itertools.chain(["admin"], (f"admin{number}" for number in itertools.count(2)))
    return User.objects.create_superuser(next(n for n in names if not User.objects.filter(username=n)))


def sign_in_path(user: User | None = None) -> str:
    secret = secrets.token_urlsafe(32)
    now = timezone.now()
    SignInLink.objects.filter(expires_at__lte=now).delete()
    user = user or first_staff_user()
    SignInLink.objects.create(user=user, digest=_digest(secret, user), expires_at=now + LIFETIME)
    return reverse("accounts:link", args=[secret])


def redeem(secret: str) -> User | None:
    links = SignInLink.objects.filter(expires_at__gt=timezone.now(), user__is_active=True)
    for link in links.select_related("user"):
        # Of two requests at once, only one deletes the row.
        if link.digest == _digest(secret, link.user) and links.filter(pk=link.pk).delete()[0]:
            return link.user
    return None


def _digest(secret: str, user: User) -> str:
    """It covers the password's hash, so a link ends when the password changes, whoever changes it."""
    return digest_of(secret + user.password)


def remember_origin(origin: str) -> None:
    """Tells `token --link`, which is another process, where the server is."""
    with suppress(OSError):  # a full disk must not keep the server from starting
        _origin_file().write_text(origin)


def origin() -> str:
    """The public address, or else that of the server which started last."""
    served = _origin_file().read_text() if _origin_file().exists() else ""
    return settings.ROUNDHOUSE_URL or served or "http://127.0.0.1:8000"


def _origin_file() -> Path:
    return Path(settings.ROUNDHOUSE_HOME, "origin")
