"""Starts dashboard/private_server.py, a server on this machine's data folder, for one Client."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from roundhouse.client.errors import ServerError
from roundhouse.client.servers import LOCAL, Server, data_folder
from roundhouse.client.ssh import last_line

PROGRAM = "from dashboard.manage import serve_one_client; serve_one_client()"


class LocalServer:
    """It learns that its client has gone when its input closes, so also if this process is killed."""

    def __init__(self) -> None:
        own = {
            "DJANGO_SETTINGS_MODULE": "dashboard.settings",
            "ROUNDHOUSE_HOME": str(data_folder().resolve()),
            "ROUNDHOUSE_SERVER": LOCAL,
            "ROUNDHOUSE_BEHIND_PROXY": "false",
        }
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM],
                cwd=Path(__file__).resolve().parents[2],
                env=os.environ | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Interrupting a notebook's cell must stop no run.
            )
            assert process.stdin and process.stdout
            self._input = process.stdin
            threading.Thread(target=process.wait, name="local server", daemon=True).start()
            try:
                with process.stdout:
                    greeting = process.stdout.readline()
                if not greeting:
                    errors.seek(0)
                    raise ServerError(f"Roundhouse did not start here: {last_line(errors.read())}.")
            except BaseException:
                self.close()
                raise
        self.server = Server(LOCAL, **json.loads(greeting))

    def close(self) -> None:
        self._input.close()
