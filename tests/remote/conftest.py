from pathlib import Path

import pytest
from django.conf import settings

from dashboard.accounts.models import Token
from tests.commands.conftest import command  # noqa: F401 (a fixture)
from tests.serving import Server
from tests.support import start_command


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


@pytest.fixture(scope="module")
def shared_server(django_db_setup):
    with start_command("serve", "--port", 0, "--no-scheduler", stderr=None) as process:
        try:
            yield Server.of(process)
        finally:
            process.kill()


@pytest.fixture
def quiet_server(transactional_db, shared_server):
    """A real server on the test's database, which takes no runs."""
    return shared_server
