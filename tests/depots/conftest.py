import shlex
import shutil
from contextlib import suppress

import psutil
import pytest

from tests.sshd import add_node
from tests.support import until

# Other nodes' logins, which fail while the file "split" is there.
SSH = """#!/bin/sh
[ -e {split} ] && echo 'ssh: connect to host 10.0.0.7 port 22: No route to host' >&2 && exit 255
exec {ssh} "$@"
"""


class Machines:
    """Real OpenSSH servers in the inventory, one for each worker."""

    def __init__(self, start_sshd, folder):
        self._start_sshd = start_sshd
        self._split = folder / "split"
        self._programs = folder / "bin"
        self._programs.mkdir()
        (self._programs / "ssh").write_text(SSH.format(split=self._split, ssh=shutil.which("ssh")))
        (self._programs / "ssh").chmod(0o755)
        self.servers = {}

    def add(self, count):
        for _ in range(count):
            server = self._start_sshd(login=f"PATH={shlex.quote(str(self._programs))}:$PATH\necho Welcome\n")
            self.servers[add_node(server.line).name] = server

    def merging(self):
        """The server with the only depot, and that depot's process."""
        [folder] = until(lambda: len(self.depots()) == 1 and self.depots())
        [server] = (server for server in self.servers.values() if folder.is_relative_to(server.home))
        return server, psutil.Process(int((folder.parents[1] / "seats" / folder.name).read_text()))

    def depots(self):
        folders = (server.home.glob(".cache/roundhouse/depots/*-depot") for server in self.servers.values())
        return [folder for some in folders for folder in some]

    def split(self):
        self._split.touch()
        for process in psutil.process_iter(["name"]):
            is_client = process.info["name"] == "ssh"
            with suppress(psutil.Error):  # A client may end by itself meanwhile, or be another user's.
                if is_client and any(server.has_started(process) for server in self.servers.values()):
                    process.kill()

    def assert_nothing_is_left(self):
        def left():
            homes = [server.home for server in self.servers.values()]
            keys = [path for home in homes for path in home.glob(".cache/**/door-*")]
            lines = [path for home in homes for path in home.glob(".ssh/*") if path.read_text()]
            folders = [path for home in homes for path in home.glob(".cache/roundhouse/depots/*/")]
            return folders + keys + lines

        until(lambda: not left())


@pytest.fixture
def machines(transactional_db, start_sshd, tmp_path):
    return Machines(start_sshd, tmp_path)
