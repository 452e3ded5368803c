"""Runs a command on a copy of the test's data folder, on a small disk of its own that is really full."""

import subprocess

import pytest
from django.conf import settings
from django.db import connection

from tests.support import need, run_command

# Its arguments are the data folder, where to mount the disk, the KiB to leave free, and the command.
SCRIPT = """
mount -t tmpfs -o size=$(($(du -k "$1/roundhouse.sqlite3" | cut -f1) + 16384))k tmpfs "$2" &&
  cp "$1"/installation "$1"/secret-key "$1"/roundhouse.sqlite3* "$2"
truncate -s 32k "$2/roundhouse.sqlite3-shm" # SQLite would shrink a larger one, and so make room
[ -z "$HAS_RENTED" ] || touch "$2/rentals-key"
dd if=/dev/zero of="$2/room" bs=1k count="$3" 2>/dev/null
cat /dev/zero >"$2/filler" 2>/dev/null
rm "$2/room"
shift 3
exec "$@"
"""


@pytest.fixture
def on_full_disk(transactional_db, tmp_path):
    if connection.vendor != "sqlite":
        pytest.skip("the database is not in the data folder")
    private = [need("unshare"), "--mount", "--map-root-user"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this system does not let a user mount a disk")
    (disk := tmp_path / "disk").mkdir()

    def run(*arguments, free_kib=0, has_rented=False):
        connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or its log has room to write in
        within = [*private, "sh", "-c", SCRIPT, "sh", settings.ROUNDHOUSE_HOME, disk, str(free_kib)]
        env = {"ROUNDHOUSE_HOME": str(disk), "TMPDIR": str(disk), "HAS_RENTED": "yes" * has_rented}
        return run_command(*arguments, within=within, env=env)

    return run
