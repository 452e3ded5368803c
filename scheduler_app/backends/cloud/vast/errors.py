from scheduler_app.errors import RoundhouseError


class VastError(RoundhouseError):
    """The service refused a request, or could not be asked."""


class AccountError(VastError):
    """No key, a bad key or too few permissions. Nothing works until a person acts."""


class NoCredit(VastError):
    def __init__(self) -> None:
        super().__init__("The vast.ai account has too little credit. Add some under Billing in its console.")


class NoOffers(VastError):
    def __init__(self, message: str, setting: str) -> None:
        super().__init__(message)
        self.setting = setting  # the one to loosen


class QuotaExceeded(VastError):
    def __init__(self) -> None:
        super().__init__(
            "Today's vast.ai search quota is used up. It is renewed at midnight UTC; "
            "machines that are already rented go on."
        )


class NotFound(VastError):
    """The service itself says that it has no such offer or instance."""


class Unavailable(VastError):
    """The request had no effect, and may work later."""


class Unanswered(Unavailable):
    """The request may or may not have had its effect."""


class LeftStopped(VastError):
    """A create failed, and yet made an instance whose disk is billed."""

    def __init__(self, message: str, instance_id: int) -> None:
        super().__init__(message)
        self.instance_id = instance_id
