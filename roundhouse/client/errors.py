"""All are RoundhouseErrors. A BadInput was refused before anything started, and has the `field` at fault."""

from scheduler_app.errors import BadInput, RoundhouseError


class Forbidden(BadInput):
    """The user's role does not allow it."""


class NotFound(BadInput):
    pass


class Unreachable(RoundhouseError):
    pass


class Unauthorized(RoundhouseError):
    """The token is missing, unknown or revoked."""


class WrongVersion(RoundhouseError):
    pass


class ServerError(RoundhouseError):
    """The server failed, or its disk is full."""


class NotFinished(RoundhouseError):
    """An experiment that was waited for failed or was stopped."""
