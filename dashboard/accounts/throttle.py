"""Slows repeated failed sign-ins by refusing early tries, so that no thread sleeps."""

import ipaddress
import math
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Max
from django.http import HttpRequest
from django.utils import timezone

from dashboard.accounts.models import FailedSignIn, digest_of
from scheduler_app.models.locks import lock_key

MEMORY = timedelta(hours=24)
FIRST_WAIT, LONGEST_WAIT = 15, 900  # seconds; each further failure doubles it
# Failures that cost nothing. The wider counts allow more, so a stranger cannot easily lock a user out.
FREE_FAILURES = {("name_digest", "address"): 5, ("address",): 30, ("name_digest",): 100}


@transaction.atomic
def admit(request: HttpRequest, username: str) -> int:
    """The seconds left to wait. With none, the try counts as failed until `forgive`, so bursts count too."""
    lock_key("sign-in")
    now = timezone.now()
    who = _who(request, username)
    FailedSignIn.objects.filter(at__lt=now - MEMORY).delete()
    wait = 0.0
    for fields, free in FREE_FAILURES.items():
        failures = FailedSignIn.objects.filter(**{field: who[field] for field in fields})
        found = failures.aggregate(count=Count("id"), latest=Max("at"))
        if found["count"] >= free:
            penalty = min(FIRST_WAIT * 2 ** (found["count"] - free), LONGEST_WAIT)
            wait = max(wait, penalty - (now - found["latest"]).total_seconds())
    if not wait:
        FailedSignIn.objects.create(at=now, **who)
    return math.ceil(wait)


def forgive(request: HttpRequest, username: str) -> None:
    FailedSignIn.objects.filter(**_who(request, username)).delete()


def _who(request: HttpRequest, username: str) -> dict[str, str]:
    return {"name_digest": digest_of(username.casefold()), "address": _address(request)}


def _address(request: HttpRequest) -> str:
    address = request.META.get("REMOTE_ADDR", "")
    if settings.ROUNDHOUSE_BEHIND_PROXY:  # only the last entry is our proxy's word
        address = request.headers.get("X-Forwarded-For", address).rpartition(",")[2].strip()
    with suppress(ValueError):  # one IPv6 client holds a whole /64
        ipv6 = ipaddress.IPv6Address(address)
        return str(ipv6.ipv4_mapped or ipaddress.IPv6Network((int(ipv6), 64), strict=False))
    return address[:64]
