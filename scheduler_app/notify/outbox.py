"""Keeps each message until its channel has taken it: at least once, never waiting inside a transaction."""

import logging
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.conf import settings

from scheduler_app.models import Message, clock
from scheduler_app.notify.channels import SENDERS, Rejected, Undelivered, Unreachable, channels_set_up

logger = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 15, 3600  # These are seconds. Each failure doubles the wait.
TRIES_IF_REJECTED, NEVER = 3, 100 * 365 * 86400
CLAIM = timedelta(minutes=2)  # After this long, another process takes over from a sender that died.


def post(
    subject: str, body: str, data: dict[str, Any], *, html: str = "", also_to: Iterable[str] = ()
) -> None:
    """`data` is for the webhook. `also_to` adds e-mail addresses to the operator's."""
    addresses = dict.fromkeys([*settings.ROUNDHOUSE_NOTIFY_EMAIL, *filter(None, also_to)])
    content = {"subject": subject, "body": body, "html": html, "data": data}
    Message.objects.bulk_create(
        Message(channel=channel, recipient=recipient, next_try_at=clock.now(), **content)
        for channel in channels_set_up()
        # Each recipient has its own row, so that one refused address holds up no other.
        for recipient in (addresses if channel == Message.Channel.EMAIL else [""])
    )


def deliver_due() -> None:
    for channel in channels_set_up():
        due = Message.objects.filter(channel=channel, next_try_at__lte=clock.now())
        for message in due.order_by("tries", "id")[:100]:
            if not due.filter(pk=message.pk).update(next_try_at=clock.now() + CLAIM):
                continue
            try:
                SENDERS[channel](message)
            except Undelivered as error:
                _put_off(message, error)
                if isinstance(error, Unreachable):  # The other messages would each wait for the same timeout.
                    break
            else:
                message.delete()


def _put_off(message: Message, error: Undelivered) -> None:
    problem = str(error)
    wait = min(FIRST_WAIT * 2 ** min(message.tries, 20), LONGEST_WAIT)
    if isinstance(error, Rejected) and message.tries + 1 >= TRIES_IF_REJECTED:
        wait = NEVER
    if problem != message.problem:
        logger.warning("Could not send %r, which stays in the outbox. %s", message.subject, problem)
    Message.objects.filter(pk=message.pk).update(
        tries=message.tries + 1, problem=problem, next_try_at=clock.now() + timedelta(seconds=wait)
    )
