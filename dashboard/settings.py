"""Django settings. Everything an operator may change comes from the environment."""

from pathlib import Path

import environ
import platformdirs

from dashboard.home import generated_once, open_home

env = environ.Env()

ROUNDHOUSE_HOME = open_home(Path(env.str("ROUNDHOUSE_HOME", "") or platformdirs.user_data_dir("roundhouse")))
# Tells this installation's workers and rentals from those of another that uses the same machines.
ROUNDHOUSE_INSTALLATION = generated_once(ROUNDHOUSE_HOME / "installation", size=6)
ROUNDHOUSE_EXAMPLES = Path(__file__).resolve().parent.parent / "jobs"
ROUNDHOUSE_ALLOWED_ENV = [name.strip() for name in env.list("ROUNDHOUSE_ALLOWED_ENV", default=[])]
ROUNDHOUSE_LEASE_SECONDS = env.float("ROUNDHOUSE_LEASE_SECONDS", 20.0)
ROUNDHOUSE_LINK_TIMEOUT = env.float("ROUNDHOUSE_LINK_TIMEOUT", 60.0)
ROUNDHOUSE_NODE_WAIT = env.float("ROUNDHOUSE_NODE_WAIT", 60.0)

SECRET_KEY = generated_once(ROUNDHOUSE_HOME / "secret-key", size=32)
DEBUG = False

INSTALLED_APPS = [
    "dashboard",
    "scheduler_app",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": ROUNDHOUSE_HOME / "roundhouse.sqlite3",
        # Without IMMEDIATE, two processes that read and then write get "database is locked".
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
            "init_command": "PRAGMA journal_mode=WAL;PRAGMA synchronous=NORMAL",
        },
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
CHANNEL_LAYERS = {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}
TIME_ZONE = "UTC"
STATIC_URL = "/static/"
