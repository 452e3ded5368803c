from pathlib import Path

import pytest
from django.conf import settings

from dashboard.accounts.models import Token
from tests.commands.conftest import command  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def forget_servers():
    yield
    Path(settings.ROUNDHOUSE_HOME, "servers.json").unlink(missing_ok=True)


@pytest.fixture
def remotely(transactional_db, command, monkeypatch):  # noqa: F811
    """`remotely(server, user)` is like `command`, from a laptop that has that user's token."""

    def laptop(server, user):
        token = user if isinstance(user, str) else Token.issue(user, "test")

        def run(*arguments):
            with monkeypatch.context() as patch:
                patch.setenv("ROUNDHOUSE_SERVER", getattr(server, "url", server))
                patch.setenv("ROUNDHOUSE_TOKEN", token)
                return command(*arguments)

        return run

    return laptop


@pytest.fixture
def quiet_server(spawn):
    """A real server that takes no runs. Its log goes nowhere near what `command` captures."""
    from tests.serving import Server

    return Server.of(spawn("serve", "--port", 0, "--no-scheduler"))
