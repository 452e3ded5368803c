"""A stand-in for vast.ai on loopback, whose instances are real sshd processes. It costs nothing."""

from scheduler_app.backends.cloud.vast.standin.faults import Fault
from scheduler_app.backends.cloud.vast.standin.server import StandIn

__all__ = ["Fault", "StandIn"]
