"""The first release made its PostgreSQL tables through a backend of its own.

tests/stored/1.sql.gz is what its `import_sqlite` made of 1.zip, as `pg_dump --no-owner --inserts` prints it.
"""

import gzip
import shutil

import psycopg

from tests.stored.test_stored import assert_opens_whole
from tests.support import ROOT

SCHEMA = """
    SELECT table_name, column_name, udt_name, collation_name, is_nullable FROM information_schema.columns
    WHERE starts_with(table_name, 'scheduler_app_')
    UNION ALL
    SELECT conrelid::regclass::text, pg_get_constraintdef(oid), '', '', '' FROM pg_constraint
    WHERE starts_with(conrelid::regclass::text, 'scheduler_app_')
"""


def schema(url):
    with psycopg.connect(url) as database:
        return set(database.execute(SCHEMA))


def test_a_released_database_opens_whole_and_ends_with_the_columns_of_a_new_one(db, postgres, tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/1.zip", tmp_path)
    with psycopg.connect(url := postgres.new_database("released")) as database:
        database.execute(gzip.decompress((ROOT / "tests/stored/1.sql.gz").read_bytes()))

    assert_opens_whole(tmp_path, url)

    assert schema(url) == schema(postgres.url)
