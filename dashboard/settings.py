"""Django settings. Everything an operator may change comes from the environment."""

import logging
import math
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
import platformdirs

from dashboard.home import generated_once, open_home
from scheduler_app.bundled import BASE_DIR

env = environ.Env()


def _names(variable: str) -> list[str]:
    return [name.strip() for name in env.list(variable, default=[]) if name.strip()]


def _number(variable: str, default: float) -> float:
    """Not `env.float`, which drops letters and so reads 5m as 5."""
    text = env.str(variable, "").strip()
    with suppress(ValueError):
        if 0 <= (number := float(text or default)) < math.inf:
            return number
    sys.exit(f"{variable} cannot be {text}. Write a number of 0 or more with no unit, such as {default:g}.")


def _mail_server(url: str) -> dict[str, object]:
    """Django's EMAIL_ settings."""
    usual_ports = {"smtp": 25, "smtp+tls": 587, "smtp+ssl": 465}
    try:
        port = usual_ports[urlsplit(url).scheme]
        server = env.email_url_config(url)
    except (KeyError, ValueError):
        sys.exit(
            "Write ROUNDHOUSE_EMAIL_URL as smtp+tls://user:password@host:587 (or smtp, or smtp+ssl), "
            "with any @, / or # in the password percent-encoded."
        )
    return server | {"EMAIL_PORT": server["EMAIL_PORT"] or port}


def _service(variable: str, schemes: tuple[str, ...], module: str, example: str) -> str:
    """The address of one of a team's servers, or ""."""
    url = env.str(variable, "").strip()
    try:
        if url and (urlsplit(url).scheme not in schemes or urlsplit(url).port == 0):
            raise ValueError
    except ValueError:
        sys.exit(
            f"Write {variable} as {example}, with any @, / or # in the password percent-encoded. "
            "If it is meant for another program, unset it."
        )
    if url and not find_spec(module):
        sys.exit(
            f"{variable} needs the extra `scale`. Run `pip install '.[scale]'` in the clone, or unset it."
        )
    return url


def _postgresql(url: str) -> dict[str, Any]:
    server = env.db_url_config(url)
    # A server that vanishes without a word is then noticed in 15 s, not in a quarter of an hour.
    impatient = {
        "connect_timeout": 5,
        "tcp_user_timeout": 15_000,
        "keepalives_idle": 5,
        "keepalives_interval": 3,
    }
    options = {"application_name": "roundhouse", **impatient, **server.get("OPTIONS", {})}
    # Connections are kept, or each poll would sign in anew.
    return server | {"OPTIONS": options, "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}


ROUNDHOUSE_HOME = open_home(Path(env.str("ROUNDHOUSE_HOME", "") or platformdirs.user_data_dir("roundhouse")))
# Tells this installation's workers and rentals from those of another that uses the same machines.
ROUNDHOUSE_INSTALLATION = generated_once(ROUNDHOUSE_HOME / "installation", size=6)
ROUNDHOUSE_ALLOWED_ENV = _names("ROUNDHOUSE_ALLOWED_ENV")
ROUNDHOUSE_LEASE_SECONDS = _number("ROUNDHOUSE_LEASE_SECONDS", 20)
ROUNDHOUSE_LINK_TIMEOUT = _number("ROUNDHOUSE_LINK_TIMEOUT", 60)
ROUNDHOUSE_NODE_WAIT = _number("ROUNDHOUSE_NODE_WAIT", 60)
ROUNDHOUSE_RAY_WAIT = _number("ROUNDHOUSE_RAY_WAIT", 600)
VAST_URL = (env.str("VAST_URL", "").strip() or "https://console.vast.ai").rstrip("/")
ROUNDHOUSE_VAST_PACE = _number("ROUNDHOUSE_VAST_PACE", 1)  # scales the waits; below 1 for a stand-in

SECRET_KEY = generated_once(ROUNDHOUSE_HOME / "secret-key", size=32)
DEBUG = False

INSTALLED_APPS = [
    "dashboard",
    "dashboard.accounts",
    "scheduler_app",
    "dashboard.accounts.site.SiteConfig",  # django.contrib.admin
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]

DATABASES: dict[str, dict[str, Any]] = {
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
DATABASE_PATIENCE = 120.0  # seconds for which work that is under way waits for the database
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
CHANNEL_LAYERS: dict[str, Any] = {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}
TIME_ZONE = "UTC"
STATIC_URL = "/static/"
STATICFILES_DIRS = [
    BASE_DIR / "static",
    # Swagger UI. With ninja among the apps, every command would wait for its import.
    Path(str(getattr(find_spec("ninja"), "origin", ""))).with_name("static"),
]

ROOT_URLCONF = "dashboard.urls"
ASGI_APPLICATION = "dashboard.asgi.application"
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "dashboard.accounts.middleware.ContentSecurityPolicyMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "dashboard.accounts.middleware.BearerTokenMiddleware",
    # Ahead of the CSRF check, which would parse a stranger's upload.
    "dashboard.accounts.middleware.SignInRequiredMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "dashboard.middleware.FullDiskMiddleware",
]

DATABASE_URL = _service(
    "DATABASE_URL", ("postgres", "postgresql"), "psycopg", "postgresql://user:password@host:5432/roundhouse"
)
REDIS_URL = _service(
    "REDIS_URL", ("redis", "rediss", "unix"), "channels_redis", "redis://:password@host:6379/0"
)
if DATABASE_URL:
    DATABASES["default"] = _postgresql(DATABASE_URL)
    MIDDLEWARE.insert(0, "dashboard.middleware.few_at_once")
if REDIS_URL:
    # The client's own timeout is no longer than the layer's 5 s wait for a message, and would end each.
    _redis = {"address": REDIS_URL, "socket_timeout": 15, "max_connections": 1000}
    CHANNEL_LAYERS["default"] = {
        "BACKEND": "channels_redis.core.RedisChannelLayer",
        "CONFIG": {"hosts": [_redis], "prefix": f"roundhouse-{ROUNDHOUSE_INSTALLATION}"},
    }

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [BASE_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

# Where people reach the dashboard, if not on loopback: https://train.example.org
ROUNDHOUSE_URL = env.str("ROUNDHOUSE_URL", "").strip().rstrip("/")
if ROUNDHOUSE_URL and not ROUNDHOUSE_URL.lower().startswith(("http://", "https://")):
    sys.exit("Write ROUNDHOUSE_URL with its scheme, such as https://train.example.org.")
ROUNDHOUSE_BEHIND_PROXY = env.bool("ROUNDHOUSE_BEHIND_PROXY", False)
_public = urlsplit(ROUNDHOUSE_URL)
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *_names("ROUNDHOUSE_ALLOWED_HOSTS")]
CSRF_TRUSTED_ORIGINS = _names("ROUNDHOUSE_TRUSTED_ORIGINS")
if _public.hostname:
    ALLOWED_HOSTS.append(f"[{_public.hostname}]" if ":" in _public.hostname else _public.hostname)
    CSRF_TRUSTED_ORIGINS.append(f"{_public.scheme}://{_public.netloc}")
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _public.scheme == "https"
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https") if ROUNDHOUSE_BEHIND_PROXY else None
if ROUNDHOUSE_BEHIND_PROXY and _public.scheme == "https":
    SECURE_SSL_REDIRECT, SECURE_SSL_HOST, SECURE_REDIRECT_EXEMPT = True, _public.netloc, ["^healthz$"]
    SECURE_HSTS_SECONDS = 365 * 86400
    # HSTS for subdomains, and in browsers' preload lists, is for the owner of the domain to decide.
    SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
# Plotly needs its inline styles, and data: and blob: images for its PNG export.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)

AUTHENTICATION_BACKENDS = ["dashboard.accounts.backends.RoleBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{rule}Validator"}
    for rule in ("UserAttributeSimilarity", "MinimumLength", "CommonPassword", "NumericPassword")
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "accounts:login"
LOGIN_REDIRECT_URL = "/"

_ends = ["FINISHED", "FAILED", "KILLED"]
ROUNDHOUSE_NOTIFY_ON = [state.upper() for state in _names("ROUNDHOUSE_NOTIFY_ON")] or _ends
ROUNDHOUSE_NOTIFY_EMAIL = _names("ROUNDHOUSE_NOTIFY_EMAIL")
ROUNDHOUSE_NOTIFY_WEBHOOK = env.str("ROUNDHOUSE_NOTIFY_WEBHOOK", "")
ROUNDHOUSE_WEBHOOK_SECRET = env.str("ROUNDHOUSE_WEBHOOK_SECRET", "")
ROUNDHOUSE_NOTIFY_TIMEOUT = EMAIL_TIMEOUT = 10
ROUNDHOUSE_EMAIL_URL = env.str("ROUNDHOUSE_EMAIL_URL", "")
DEFAULT_FROM_EMAIL = env.str("ROUNDHOUSE_EMAIL_FROM", "") or f"roundhouse@{_public.hostname or 'localhost'}"
globals().update(_mail_server(ROUNDHOUSE_EMAIL_URL or "smtp://localhost"))
if _unknown := set(ROUNDHOUSE_NOTIFY_ON) - set(_ends):
    sys.exit(f"ROUNDHOUSE_NOTIFY_ON cannot name {min(_unknown)}. Choose from FINISHED, FAILED and KILLED.")

ROUNDHOUSE_SUBMIT_RULE = "dashboard.accounts.rules.check_submit"  # for schedules, which know no dashboard
try:
    ROUNDHOUSE_REGRESSION_THRESHOLD = float(env.str("ROUNDHOUSE_REGRESSION_THRESHOLD", "").rstrip("% ") or 5)
except ValueError:
    ROUNDHOUSE_REGRESSION_THRESHOLD = 0
if not 0.01 <= ROUNDHOUSE_REGRESSION_THRESHOLD <= 1000:
    sys.exit("Write ROUNDHOUSE_REGRESSION_THRESHOLD as a percentage from 0.01 to 1000, such as 5.")

_level = env.str("ROUNDHOUSE_LOG_LEVEL", "").strip().upper() or "WARNING"
if _level not in logging.getLevelNamesMapping():
    sys.exit(f"ROUNDHOUSE_LOG_LEVEL cannot be {_level}. Choose from DEBUG, INFO, WARNING and ERROR.")
# With DEBUG off, Django's own configuration shows errors nowhere.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": _level},
    "loggers": {
        "django": {"handlers": [], "level": "NOTSET"},
        "django.request": {"level": "ERROR"},
        "httpx": {"level": "WARNING"},  # it logs URLs, and a webhook's is a secret
    },
}
