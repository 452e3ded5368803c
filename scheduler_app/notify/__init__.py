"""Messages to people, by e-mail or webhook. `post` stores one, and `send_news` is the chore that sends."""

from scheduler_app.notify.endings import announce_endings
from scheduler_app.notify.outbox import deliver_due, post

__all__ = ["post", "send_news"]


def send_news() -> None:
    """Blocks on the network, so it needs a thread that no run waits for."""
    announce_endings()
    deliver_due()
