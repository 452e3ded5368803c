import os
import subprocess
import sys

import psycopg
import pytest

from tests.support import PATIENCE, ROOT, run_command


def refusal(**env):
    done = run_command("status", env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr and "s3cret" not in done.stderr
    return done.stderr


def test_first_commands_at_once_make_one_set_of_tables_for_one_data_folder(postgres, spawn, tmp_path):
    env = {"DATABASE_URL": postgres.new_database("fresh"), "ROUNDHOUSE_HOME": str(tmp_path / "shared")}
    for command in [spawn("token", env=env) for _ in range(3)]:
        assert command.wait(PATIENCE) == 0, command.stderr.read()
    with psycopg.connect(env["DATABASE_URL"]) as database:
        assert database.execute("SELECT count(*) FROM auth_user").fetchone() == (1,)
    assert not list(tmp_path.rglob("*.sqlite3"))

    said = refusal(**env | {"ROUNDHOUSE_HOME": str(tmp_path / "other")})
    assert "another data folder" in said and (tmp_path / "shared/installation").read_text() in said


def test_another_programs_database_is_left_alone(postgres):
    with psycopg.connect(url := postgres.new_database("shop"), autocommit=True) as database:
        database.execute("CREATE TABLE orders ()")
        assert "another program's table orders" in refusal(DATABASE_URL=url)
        assert database.execute("SELECT relname FROM pg_stat_user_tables").fetchall() == [("orders",)]


def test_a_wrong_address_is_explained_without_its_password(postgres):
    assert "Write DATABASE_URL as postgresql://" in refusal(DATABASE_URL="mysql://a:s3cret@127.0.0.1/b")
    assert "Write REDIS_URL as redis://" in refusal(REDIS_URL="redis://:s3cret@127.0.0.1:port")
    wrong = postgres.url.replace(postgres.address.password, "s3cret")
    assert "password authentication failed" in refusal(DATABASE_URL=wrong)


@pytest.mark.parametrize(
    ("variable", "module"), [("DATABASE_URL", "psycopg"), ("REDIS_URL", "channels_redis")]
)
def test_a_missing_extra_is_named(variable, module):
    code = f"import sys; sys.modules['{module}'] = None; import dashboard.settings"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith(f"{variable} needs the extra `scale`")
