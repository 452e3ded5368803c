"""Viewers look, members submit and change their own experiments, and staff do everything."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, get_args

from django.contrib.auth.models import AnonymousUser, Permission, User
from django.core.exceptions import PermissionDenied
from django.db import models

from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.models import Experiment, Job
from scheduler_app.spec.plan import layered
from scheduler_app.spec.settings import Settings

Visitor = User | AnonymousUser

SUBMIT = "scheduler_app.add_experiment"
RUN_LOCAL = "scheduler_app.run_local"
RENT = "scheduler_app.rent_machines"
USE_RAY = "scheduler_app.use_ray"


class Guard(NamedTuple):
    permission: str
    deed: str  # completes "You may not …"


GUARDED_BACKENDS = {
    "local": Guard(RUN_LOCAL, "run jobs on the server itself"),
    RENTING_BACKEND: Guard(RENT, "rent machines"),
    "ray": Guard(USE_RAY, "run jobs on the Ray cluster"),  # from which a job can reach the server
}


class Role(models.TextChoices):
    VIEWER = "viewer"
    MEMBER = "member"
    STAFF = "staff"


def assigned(user: User) -> dict[str, Any]:
    """The arguments that `assign` was given, also for a user who is switched off."""
    held = {f"scheduler_app.{permission.codename}" for permission in user.user_permissions.all()}
    role = Role.STAFF if user.is_staff else Role.MEMBER if SUBMIT in held else Role.VIEWER
    return {"role": role, "run_local": RUN_LOCAL in held, "rent": RENT in held, "use_ray": USE_RAY in held}


def assign(
    user: User, role: str, *, run_local: bool = False, rent: bool = False, use_ray: bool = False
) -> None:
    """Saves `user` with exactly this role."""
    user.is_staff = role == Role.STAFF
    user.is_superuser = user.is_superuser and user.is_staff
    user.save()
    wanted = {SUBMIT: True, RUN_LOCAL: run_local, RENT: rent, USE_RAY: use_ray} if role == Role.MEMBER else {}
    names = [permission.partition(".")[2] for permission, held in wanted.items() if held]
    user.user_permissions.set(
        Permission.objects.filter(content_type__app_label="scheduler_app", codename__in=names)
    )


def can_submit(user: Visitor) -> bool:
    return user.has_perm(SUBMIT)


def can_change(user: Visitor, experiment: Experiment) -> bool:
    return can_submit(user) and (user.is_staff or experiment.owner_id == user.pk)


def allowed_backends(user: Visitor) -> list[str]:
    if not can_submit(user):
        return []
    backends = get_args(Settings.model_fields["backend"].annotation)
    return [
        name
        for name in backends
        if name not in GUARDED_BACKENDS or user.has_perm(GUARDED_BACKENDS[name].permission)
    ]


def check_member(user: Visitor) -> None:
    """Call it before storing an upload; `check_submit` needs the stored job."""
    if not can_submit(user):
        raise PermissionDenied("Viewers can only look. Ask staff to make you a member.")


def check_submit(user: Visitor, job: Job, given: Mapping[str, Any]) -> None:
    check_member(user)
    # Read exactly as `submit` will: the job's header may name the backend, in any spelling.
    _check_backend(user, Settings.parse(layered(job.outline.settings, given)).backend)


def check_change(user: Visitor, experiment: Experiment) -> None:
    check_member(user)
    if not can_change(user, experiment):
        raise PermissionDenied(
            f"Experiment {experiment} is not yours. Only its owner or staff can change it."
        )


def check_rent(user: Visitor) -> None:
    if RENTING_BACKEND not in allowed_backends(user):
        raise PermissionDenied("You may not rent machines. Ask staff for that permission.")


def check_resume(user: Visitor, experiment: Experiment) -> None:
    check_change(user, experiment)
    _check_backend(user, experiment.spec.backend)


def check_steer(user: Visitor, experiment: Experiment) -> Callable[[], None]:
    """Gives `steer` its check_growth: an owner who may no longer use the backend may still use less of it."""
    check_change(user, experiment)
    return partial(_check_backend, user, experiment.spec.backend)


def _check_backend(user: Visitor, backend: str) -> None:
    if backend not in (allowed := allowed_backends(user)):
        raise PermissionDenied(
            f"You may not {GUARDED_BACKENDS[backend].deed} (backend {backend}). "
            f"Use the backend {' or '.join(allowed)}, or ask staff for that permission."
        )
