"""A stand-in for vast.ai, which this process and the commands that it starts are pointed at."""

import threading
from contextlib import ExitStack

import pytest

from scheduler_app.backends.cloud.registry import get_provider
from scheduler_app.backends.cloud.vast import offers
from scheduler_app.backends.cloud.vast.standin import StandIn, instance
from scheduler_app.models import Worker
from tests.support import PATIENCE, need, until
from tests.warm.pythons import warm_login

PACE = 0.04
# `gpus=0` spares each machine the seconds that importing torch for the GPU check takes.
RENTING = {"backend": "vast", "budget": 50, "gpus": 0, "cpus": 1}


@pytest.fixture
def start_vast(tmp_path, ssh_folder, settings, monkeypatch):
    """Starts a stand-in with StandIn's options."""
    need("sshd")
    monkeypatch.setattr(offers, "_cache", {})
    monkeypatch.setattr(offers, "_quota_ends", {})
    monkeypatch.setattr(instance, "LOGIN", instance.LOGIN + warm_login())
    with ExitStack() as running:

        def start(**options):
            standin = running.enter_context(StandIn(tmp_path / "vast", **{"pace": PACE} | options))
            settings.VAST_URL, settings.ROUNDHOUSE_VAST_PACE = standin.url, standin.pace
            monkeypatch.setenv("VAST_URL", standin.url)
            monkeypatch.setenv("VAST_API_KEY", standin.key)
            monkeypatch.setenv("ROUNDHOUSE_VAST_PACE", str(standin.pace))
            return standin

        yield start


@pytest.fixture
def vast(start_vast):
    return start_vast()


def vast_client():
    return get_provider().client


def sent(standin, route):
    """The requests that were not turned away as too frequent."""
    return [request for request in list(standin.requests) if request.route == route and request.status != 429]


class Hold:
    """As a stand-in's `before` or `after`, keeps the first request of a route there until let go."""

    def __init__(self, route):
        self.route, self.reached, self._go = route, threading.Event(), threading.Event()

    def __call__(self, request):
        if request.route == self.route and not self.reached.is_set():
            self.reached.set()
            self._go.wait(PATIENCE)

    def let_go(self):
        self._go.set()


def paused_job(folder):
    """Job code that waits at a third of the run for a file, and at two thirds for another."""
    return f"""
import os, time

def lr_scale(progress):
    for share, name in ((0.3, "outbid"), (0.6, "replaced")):
        while progress >= share and not os.path.exists({str(folder)!r} + "/" + name):
            time.sleep(0.02)
    return 1.0
"""


def lose_one_to_a_higher_bid(standin, folder):
    """Steers a `paused_job` on three machines."""
    running = Worker.objects.filter(state="RUNNING")
    until(lambda: running.count() == 3, timeout=2 * PATIENCE)
    lost = until(running.filter(run__rounds_done__gt=0).first)
    standin.find(lost.node.rental.instance_id).outbid()
    (folder / "outbid").touch()
    until(lambda: running.exclude(pk=lost.pk).count() == 3, timeout=2 * PATIENCE)
    (folder / "replaced").touch()
