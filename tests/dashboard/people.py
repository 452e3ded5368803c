"""Users of each role, and experiments that wait in the queue."""

from django.contrib.auth.models import User
from django.test import Client

from dashboard.accounts import rules
from dashboard.accounts.models import Token
from scheduler_app import actions

PASSWORD = "a roundhouse has a turntable"


def person(name, role, **permissions):
    rules.assign(User.objects.create_user(name, password=PASSWORD), role, **permissions)
    return User.objects.get(username=name)


def with_session(user, **options):
    client = Client(**options)
    client.force_login(user)
    return client


def with_token(user):
    secret = Token.issue(user, "test")
    return Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {secret}"})


def queue(path, user=None, **settings):
    return actions.submit(actions.snapshot(path), settings, user=user)
