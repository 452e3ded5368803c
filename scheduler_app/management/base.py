from typing import Any

from django.core.management.base import BaseCommand, CommandError

from scheduler_app.errors import BadInput, RoundhouseError


class RoundhouseCommand(BaseCommand):
    """Turns our errors into a message and an exit status: 2 for bad input, 1 for the rest."""

    requires_system_checks: list[str] = []

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except RoundhouseError as error:
            raise CommandError(str(error), returncode=2 if isinstance(error, BadInput) else 1) from None
