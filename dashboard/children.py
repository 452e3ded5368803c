"""Commands that the server starts as processes of their own."""

import os

from django.conf import settings


def child_environment() -> dict[str, str]:
    """Keeps a command on the server's own data folder, whatever server its account has chosen."""
    return os.environ | {
        "DJANGO_SETTINGS_MODULE": "dashboard.settings",
        "ROUNDHOUSE_HOME": str(settings.ROUNDHOUSE_HOME),
        "ROUNDHOUSE_SERVER": "local",
    }
