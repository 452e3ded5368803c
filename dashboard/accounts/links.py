"""One-time sign-in links, which stand in for a default password."""

import itertools
import secrets
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from dashboard.accounts.models import SignInLink, digest_of

LIFETIME = timedelta(hours=1)


@transaction.atomic
def first_staff_user() -> User:
    """Whoever can run commands on the data folder acts as this user, who is made if there is none."""
    if found := User.objects.filter(is_active=True, is_staff=True).order_by("-is_superuser", "id").first():
        return found
    names = itertools.chain(["admin"], (f"admin{number}" for number in itertools.count(2)))
    return User.objects.create_superuser(next(n for n in names if not User.objects.filter(username=n)))


def sign_in_path(user: User | None = None) -> str:
    secret, now = secrets.token_urlsafe(32), timezone.now()
    SignInLink.objects.filter(expires_at__lte=now).delete()
    SignInLink.objects.create(
        user=user or first_staff_user(), digest=digest_of(secret), expires_at=now + LIFETIME
    )
    return reverse("accounts:link", args=[secret])


def redeem(secret: str) -> User | None:
    links = SignInLink.objects.filter(
        digest=digest_of(secret), expires_at__gt=timezone.now(), user__is_active=True
    )
    link = links.select_related("user").first()
    # Of two requests at once, only one deletes the row.
    return link.user if link and links.delete()[0] else None
