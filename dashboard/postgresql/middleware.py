import threading
from collections.abc import Callable

from django.db import connection
from django.http import HttpRequest, HttpResponse

REQUESTS_AT_ONCE = 12
View = Callable[[HttpRequest], HttpResponse]


def few_at_once(respond: View) -> View:
    """Each request has a thread and a connection of its own, and a crowd must not take the server's last."""
    places = threading.BoundedSemaphore(REQUESTS_AT_ONCE)

    def in_turn(request: HttpRequest) -> HttpResponse:
        with places:
            try:
                return respond(request)
            finally:
                if not connection.in_atomic_block:
                    connection.close()

    return in_turn
