"""Walks every route that the URLconf and the websocket router have, so that a new one is covered too."""

import itertools
from pathlib import Path

import pytest
from asgiref.sync import async_to_sync
from channels.testing import WebsocketCommunicator
from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django.urls import URLResolver, get_resolver
from django.utils.regex_helper import normalize

from dashboard.accounts import links
from dashboard.accounts.models import Token
from dashboard.asgi import application, websocket_urlpatterns
from scheduler_app import actions
from scheduler_app.models import Batch, Experiment, Node, Project, Schedule, Series, State
from tests.conftest import TINY_JOB
from tests.dashboard.people import person, queue, with_session, with_token
from tests.support import PATIENCE

SECRET_NAME = "secret-project"
PUBLIC = ("/healthz", "/accounts/login/", "/admin/login/", "/accounts/link/")
METHODS = ("get", "post", "put", "patch", "delete")


@pytest.fixture
def world(transactional_db, write_job):
    """Another member's waiting set and stopped run. Gives the values to try for each part of a path."""
    owner = person("owner", "member")
    Node.objects.create(name="box", ssh="ssh 127.0.0.1", slots=8)
    shared = {"backend": "inventory", "project": SECRET_NAME}
    waiting = queue(write_job(), owner, sweep={"lr": [0.1, 0.2]}, **shared)
    stopped = queue(write_job(), owner, **shared)
    actions.stop(stopped.runs.all())
    Token.issue(owner, "CI")
    links.sign_in_path(owner)
    series = Series.objects.create(job=SECRET_NAME, metric="accuracy", better="higher")
    case = Batch.objects.create().cases.create(run=stopped.runs.get(), measured_at=stopped.created_at)
    result = series.results.create(case=case, value=1, verdict="regression")
    Schedule.objects.create(experiment=stopped, owner=owner, cron="@daily", next_at=stopped.created_at)
    labels = [waiting, f"{waiting}.1", stopped]
    return {
        "label": labels,
        "id": labels,
        "pk": [Token.objects.get().pk],
        "object_id": [owner.pk],
        "content_type_id": [1],
        "app_label": ["auth"],
        "secret": ["guess"],
        "url": ["anything"],
        "key": ["cpu"],
        "series": [series.pk],
        "result": [result.pk],
        "case": [case.pk],
        "kind": ["index"],
        "digest": ["0" * 64],
        "piece": [0],
        "name": ["notes.txt", "../../../secret-key"],
    }


def paths(patterns, values, prefix=""):
    for pattern in patterns:
        regex = prefix + pattern.pattern.regex.pattern.removeprefix("^")
        if isinstance(pattern, URLResolver):
            yield from paths(pattern.url_patterns, values, regex)
            continue
        for template, names in normalize(regex):
            assert set(names) <= values.keys(), f"Give `world` values for {names}, to walk {regex}"
            for chosen in itertools.product(*(values[name] for name in names)):
                yield "/" + template % dict(zip(names, chosen, strict=True))


def walk(client, values, skip=()):
    """Every method on every path, with a body that would do harm if it were let through."""
    for path, method in itertools.product(dict.fromkeys(paths(get_resolver().url_patterns, values)), METHODS):
        if path.startswith(skip):
            continue
        if method != "post":
            yield path, method, getattr(client, method)(path)
            continue
        job = {
            "job": SimpleUploadedFile("tiny.py", TINY_JOB.encode()),
            "settings": '{"backend": "inventory"}',
        }
        admin = {"post": "yes", "action": "delete_selected", "_selected_action": values["object_id"]}
        for body in ({}, job, admin):
            yield path, method, client.post(path, body)


def everything():
    """All rows but the visitors' own sessions and tokens, and all files of jobs and runs."""
    rows = {
        model._meta.label: model.objects.order_by("pk")
        for model in apps.get_models(include_auto_created=True)
    }
    del rows["sessions.Session"]
    rows["accounts.Token"] = Token.objects.filter(user__username="owner")
    files = [
        path for folder in ("files", "runs") for path in Path(settings.ROUNDHOUSE_HOME, folder).rglob("*")
    ]
    return {label: list(found.values()) for label, found in rows.items()} | {"files": sorted(files)}


def open_sockets(values, headers):
    async def connect(path):
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        socket = WebsocketCommunicator(application, path, pairs)
        accepted, _ = await socket.connect(PATIENCE)
        if accepted:
            await socket.send_json_to({"type": "stop", "action": "stop"})
        await socket.disconnect(timeout=PATIENCE)
        return accepted

    return [path for path in paths(websocket_urlpatterns, values) if async_to_sync(connect)(path)]


def test_a_stranger_sees_and_changes_nothing(world):
    before = everything()
    for path, method, reply in walk(Client(), world):
        assert SECRET_NAME not in reply.text, (method, path)
        if path.startswith("/api/"):
            assert reply.status_code == 401, (method, path)
        elif not path.startswith(PUBLIC):
            assert reply.status_code == 302 and reply.url.startswith(PUBLIC), (method, path)
    assert open_sockets(world, {}) == []
    assert everything() == before


@pytest.mark.parametrize(("role", "sign_in"), [("viewer", with_token), ("member", with_session)])
def test_a_viewer_or_another_member_looks_and_changes_nothing(world, role, sign_in):
    visitor = person("visitor", role, run_local=True, rent=True)
    client, seen = sign_in(visitor), set()
    before = everything()
    for path, method, reply in walk(client, world, skip=("/accounts/logout/",)):
        assert reply.status_code != 401 and "/accounts/login/" not in reply.get("Location", ""), (
            method,
            path,
        )
        if path.startswith("/admin/") and path != "/admin/logout/":
            assert reply.status_code == 403 or reply.url.startswith("/admin/login/"), (method, path)
        if reply.status_code == 200:
            seen.add(path)
    label = world["label"][1]
    assert {"/", f"/runs/{label}/", f"/api/runs/{label}/events"} <= seen

    if sign_in is with_token:
        headers = {"authorization": client.defaults["HTTP_AUTHORIZATION"]}
    else:
        headers = {"cookie": f"sessionid={client.cookies['sessionid'].value}"}
    assert f"/ws/runs/{label}/" in open_sockets(world, headers)

    own = Experiment.objects.filter(owner=visitor)
    assert own.exists() == (role == "member")
    own.delete()
    Project.objects.filter(experiments=None).delete()
    assert everything() == before


def test_the_same_walk_by_the_owner_does_change_things(world):
    waiting = Experiment.objects.get(state=State.PENDING)
    owner = with_session(User.objects.get(username="owner"))
    for _ in walk(owner, world, skip=("/accounts/logout/", "/admin/", "/api/", "/experiments/")):
        pass
    assert waiting.runs.filter(endings__state=State.KILLED).distinct().count() == 2
    assert not Token.objects.exists()
