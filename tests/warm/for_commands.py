"""Imports what commands need, as far as it reads no settings: those come from a command's own variables."""

import importlib
import os
import pkgutil
import sys
from pathlib import Path

LIBRARIES = """
    django.contrib.admin django.contrib.auth.hashers django.core.handlers.asgi django.core.management
    django.db.backends.sqlite3.base django.db.migrations.executor django.db.models django.forms
    django.template django.test django.views.generic
    asyncssh autobahn.twisted.websocket environ filelock httpx platformdirs pydantic rich.console rich.live
    rich.table safetensors.torch twisted.internet.asyncioreactor twisted.internet.endpoints twisted.web.http
"""
OUR_PACKAGES = ("engine", "merging", "protocol", "spec")

sys.path.insert(0, str(Path(__file__).parents[2]))
for name in LIBRARIES.split():
    importlib.import_module(name)
for name in OUR_PACKAGES:
    package = importlib.import_module(f"scheduler_app.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)

pythons = importlib.import_module("tests.warm.pythons")
address = os.environ[pythons.WORKERS_ADDRESS]
pythons.warm_local_workers(lambda: address)
del sys.path[0]
