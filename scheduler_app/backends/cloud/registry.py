"""The one place that knows which company is behind `Provider`."""

from django.conf import settings

from scheduler_app.backends.cloud.provider import Clock, Provider


def get_provider() -> Provider:
    from scheduler_app.backends.cloud.vast.provider import Vast  # httpx is slow to import

    return Vast(settings.VAST_URL, Clock(settings.ROUNDHOUSE_VAST_PACE))
