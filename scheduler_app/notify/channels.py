"""Hands one message to the mail server or the webhook."""

import hmac
import html
import json
import smtplib
from collections.abc import Callable

from django.conf import settings
from django.core.mail import EmailMultiAlternatives

from scheduler_app.errors import RoundhouseError
from scheduler_app.models import Message
from scheduler_app.reports.formats import one_line

DISCORD_LIMIT = 2000  # UTF-16 code units


class Undelivered(RoundhouseError):
    pass


class Unreachable(Undelivered):
    """No other message would get through now either."""


class Rejected(Undelivered):
    """The message itself is at fault, so sending it again would not help."""


def channels_set_up() -> list[str]:
    wanted = {
        Message.Channel.EMAIL: settings.ROUNDHOUSE_EMAIL_URL or settings.ROUNDHOUSE_NOTIFY_EMAIL,
        Message.Channel.WEBHOOK: settings.ROUNDHOUSE_NOTIFY_WEBHOOK,
    }
    return [channel for channel, address in wanted.items() if address]


def send_email(message: Message) -> None:
    headers = {"Message-ID": f"<{message.key}@roundhouse>", "Auto-Submitted": "auto-generated"}
    mail = EmailMultiAlternatives(
        f"[Roundhouse] {message.subject}", message.body, to=[message.recipient], headers=headers
    )
    if message.html:
        mail.attach_alternative(message.html, "text/html")
    try:
        mail.send()
    except (smtplib.SMTPRecipientsRefused, smtplib.SMTPDataError, ValueError) as error:
        raise Undelivered(f"The mail to {message.recipient} was refused: {one_line(str(error))}") from None
    except OSError as error:
        server = f"{settings.EMAIL_HOST}:{settings.EMAIL_PORT}"
        raise Unreachable(f"{server} failed: {one_line(str(error))}. Check ROUNDHOUSE_EMAIL_URL.") from None


def call_webhook(message: Message) -> None:
    import httpx  # It is slow to import, and most installations have no webhook.

    from scheduler_app.http_failures import in_words

    # Chat services show `text`, and would read <...> in it as a link or a mention.
    text = html.escape(f"{message.subject}\n{message.body}", quote=False)
    # Discord shows `content` instead, and is told to ping nobody that it names.
    units = f"{message.subject}\n{message.body}".encode("utf-16-le", "replace")[: 2 * DISCORD_LIMIT]
    discord = {"content": units.decode("utf-16-le", "ignore"), "allowed_mentions": {"parse": []}}
    body = json.dumps(message.data | {"id": str(message.key), "text": text} | discord).encode()
    headers = {"Content-Type": "application/json"}
    if secret := settings.ROUNDHOUSE_WEBHOOK_SECRET:
        headers["Roundhouse-Signature"] = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    url, timeout = settings.ROUNDHOUSE_NOTIFY_WEBHOOK, settings.ROUNDHOUSE_NOTIFY_TIMEOUT
    advice = "Check ROUNDHOUSE_NOTIFY_WEBHOOK."
    try:
        with httpx.stream("POST", url, content=body, headers=headers, timeout=timeout) as reply:
            if reply.status_code in (400, 413, 422):
                raise Rejected(f"The webhook answered {reply.status_code}, rejecting the message. {advice}")
            if not reply.is_success:
                raise Undelivered(f"The webhook answered {reply.status_code}. {advice}")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise Unreachable(f"The webhook failed: {in_words(error)}. {advice}") from None


SENDERS: dict[str, Callable[[Message], None]] = {
    Message.Channel.EMAIL: send_email,
    Message.Channel.WEBHOOK: call_webhook,
}
