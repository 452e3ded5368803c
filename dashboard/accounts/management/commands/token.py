from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from dashboard.accounts import links
from dashboard.accounts.models import Token
from scheduler_app.errors import BadInput, suggestion
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs


class Command(RoundhouseCommand):
    help = "Print a new API token. List and revoke tokens at /accounts/tokens/."
    needs = Needs.VIEWER

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--user", help="Whom it acts as (on a server you; here the first staff user)")
        parser.add_argument("--name", default="command line", help="What it is for")
        parser.add_argument("--link", action="store_true", help="Print a one-time sign-in link instead")

    def needs_for(self, options: dict[str, Any]) -> Needs:
        """A link lets its holder set a password without the old one, which a token alone must not."""
        is_own = options["user"] in (None, self.caller.user and self.caller.user.username)
        return Needs.VIEWER if is_own and not options["link"] else Needs.STAFF

    def handle(self, *, user: str | None, name: str, link: bool, **options: Any) -> str:
        if not 0 < len(name) <= 100 or not name.isprintable():
            raise BadInput("--name takes 1 to 100 printable characters.")
        holder = (self.caller.user or links.first_staff_user()) if user is None else _find(user)
        if link:
            return links.origin() + links.sign_in_path(holder)
        return Token.issue(holder, name)


def _find(username: str) -> User:
    active = {user.username: user for user in User.objects.filter(is_active=True)}
    if username not in active:
        hint = suggestion(username, active) or " Add one in the admin, or leave out --user."
        raise BadInput(f"There is no active user called {username!r}.{hint}")
    return active[username]
