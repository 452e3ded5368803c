from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.services import NONE
from tests.serving import Server
from tests.support import PATIENCE, run_command, start_command


@dataclass
class Folder:
    """A data folder, used only as a user can."""

    home: Path
    database_url: str = ""

    @property
    def env(self):
        return NONE | {"ROUNDHOUSE_HOME": str(self.home), "DATABASE_URL": self.database_url}

    def run(self, *arguments):
        done = run_command(*arguments, env=self.env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def serving(self, token):
        with start_command("serve", "--port", 0, "--no-scheduler", env=self.env, stderr=None) as process:
            server, headers = Server.of(process), {"Authorization": f"Bearer {token}"}
            try:
                with httpx.Client(
                    base_url=server.url, headers=headers, timeout=PATIENCE, trust_env=False
                ) as web:
                    yield web
            finally:
                server.stop()
