from collections.abc import Collection

from django.db import models


class State(models.TextChoices):
    CREATED = "CREATED"
    PENDING = "PENDING"
    BUILDING = "BUILDING"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    SERVING = "SERVING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    KILLED = "KILLED"


class Reason(models.TextChoices):
    JOB_ERROR = "job_error"
    DIVERGED = "diverged"
    NODES_LOST = "nodes_lost"
    BUDGET = "budget"
    INTERRUPTED = "interrupted"
    SYSTEM_ERROR = "system_error"


LIVE = (State.RUNNING, State.STARTING, State.BUILDING)
ENDED = (State.FINISHED, State.FAILED, State.KILLED)


def state_of_set(states: Collection[str]) -> State:
    return next((state for state in (*LIVE, State.PENDING, *ENDED) if state in states), State.CREATED)
