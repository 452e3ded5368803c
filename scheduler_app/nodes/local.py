"""This machine."""

from functools import cache

from scheduler_app.engine.machines import Facts
from scheduler_app.worker.resources import machine_facts


@cache
def local_facts() -> Facts:
    return Facts.model_validate(machine_facts())
