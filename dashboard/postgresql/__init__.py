"""A database backend: PostgreSQL, made to keep the promises of SQLite that the rest of the code relies on."""
