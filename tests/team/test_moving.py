"""Moving from SQLite to PostgreSQL, and the documented backup and restore of each."""

import json
import os
import shutil
import subprocess

from tests.support import need, run_command
from tests.team.conftest import documented


def test_a_run_and_all_records_survive_a_restore_a_move_and_another_restore(postgres, write_job, tmp_path):
    env = {"ROUNDHOUSE_HOME": str(tmp_path / "home-0"), "DATABASE_URL": ""}

    def manage(*arguments, status=0):
        done = run_command(*arguments, env=env)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    def records():
        dumped = json.loads(manage("dumpdata", "--exclude=scheduler_app.installation"))
        return {(row["model"], row["pk"]): json.dumps(row["fields"]) for row in dumped}

    def restore_to(home, url):
        def follow(steps):
            path = {"PATH": f"{os.environ['PATH']}:{postgres.program.parent}"}
            subprocess.run([need("bash"), "-ec", documented(steps)], cwd=tmp_path, env=env | path, check=True)

        follow("back up")
        shutil.rmtree(env["ROUNDHOUSE_HOME"])
        env.update(ROUNDHOUSE_HOME=str(tmp_path / home), DATABASE_URL=url)
        follow("restore")

    manage("train", write_job(), "--nodes=1", "--rounds=2", "--local-steps=1", "--param=hidden=5")
    manage("token")
    before = records()
    assert len({model for model, _ in before}) > 12

    restore_to("home-1", "")
    assert "Set DATABASE_URL" in manage("import_sqlite", status=2)
    env["DATABASE_URL"] = postgres.new_database("moved")
    assert manage("import_sqlite").startswith("Copied")
    assert "in use already" in manage("import_sqlite", status=2)
    restore_to("home-2", postgres.new_database("restored"))

    assert records() == before
    [run] = json.loads(manage("resume", 1, "--rounds=3", "--json"))["runs"]
    assert [merged["number"] for merged in run["rounds"]] == [0, 1, 2]
