import re

import pytest
from django.contrib.auth.models import AnonymousUser, User
from django.core.exceptions import PermissionDenied

from dashboard.accounts import rules
from dashboard.accounts.models import Token
from scheduler_app import actions
from tests.dashboard.people import person, queue, with_session

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("role", "permissions", "backends"),
    [
        ("viewer", {"run_local": True}, set()),
        ("member", {}, {"inventory"}),
        ("member", {"run_local": True}, {"inventory", "local"}),
        ("member", {"rent": True}, {"inventory", "vast"}),
        ("member", {"use_ray": True}, {"inventory", "ray"}),
        ("staff", {}, {"inventory", "local", "vast", "ray"}),
    ],
)
def test_backends_follow_permissions(role, permissions, backends):
    assert set(rules.allowed_backends(person("someone", role, **permissions))) == backends


@pytest.mark.parametrize(
    ("header", "given", "refusal"),
    [
        ("", {}, "on the server itself"),
        ('backend = "vast"', {"budget": 1}, "rent machines"),
        ('backend = "Ray"', {}, "on the Ray cluster"),
        ('Backend = "vast"', {"budget": 1}, "rent machines"),
        ('backend = "inventory"', {" BACKEND": "local"}, "on the server itself"),
        ('backend = "inventory"', {}, None),
        ('backend = "local"', {"backend": "inventory"}, None),
    ],
)
def test_the_backend_counts_wherever_it_is_named(write_job, header, given, refusal):
    job = actions.snapshot(write_job(f"# /// script\n# [tool.roundhouse]\n# {header}\n# ///\n"))
    member = person("member", "member")
    if refusal:
        with pytest.raises(PermissionDenied, match=refusal):
            rules.check_submit(member, job, given)
    else:
        assert rules.check_submit(member, job, given) is None


def test_only_its_owner_and_staff_change_an_experiment(write_job):
    owner, other, staff = person("owner", "member"), person("other", "member"), person("staff", "staff")
    owned, from_terminal = queue(write_job(), owner), queue(write_job())
    everyone = [owner, other, staff, AnonymousUser()]
    assert [user for user in everyone if rules.can_change(user, owned)] == [owner, staff]
    assert [user for user in everyone if rules.can_change(user, from_terminal)] == [staff]

    with pytest.raises(PermissionDenied, match="on the server itself"):
        rules.check_resume(owner, owned)
    rules.assign(owner, "viewer")
    assert not rules.can_change(User.objects.get(pk=owner.pk), owned)


def test_staff_add_a_member_in_the_admin_and_send_them_a_link(client):
    staff = with_session(person("staff", "staff"))
    new = {"username": "member", "usable_password": "false", "role": "member", "rent": "on"}
    assert staff.post("/admin/auth/user/add/", new).status_code == 302
    member = User.objects.get(username="member")
    assert rules.allowed_backends(member) == ["inventory", "vast"]
    assert "member, rents" in staff.get("/admin/auth/user/").text
    assert staff.get(f"/admin/auth/user/{member.pk}/change/").context["adminform"].form["rent"].value()

    page = staff.post("/admin/auth/user/", {"action": "make_links", "_selected_action": member.pk})
    client.get(re.search(r"<code>(.+)</code>", page.text)[1])
    assert client.session["_auth_user_id"] == str(member.pk)
    assert client.get("/admin/", follow=True).status_code == 403


def test_a_demoted_superuser_loses_everything():
    first = User.objects.create_superuser("admin")
    change = {"username": "admin", "is_active": "on", "role": "viewer"}
    with_session(person("staff", "staff")).post(f"/admin/auth/user/{first.pk}/change/", change)
    assert not rules.can_submit(User.objects.get(pk=first.pk))


@pytest.mark.parametrize("change", [{"role": "member", "is_active": "on"}, {"role": "staff"}])
def test_staff_cannot_lock_themselves_out(change):
    staff = person("staff", "staff")
    client = with_session(staff)
    assert (
        "lock you out"
        in client.post(f"/admin/auth/user/{staff.pk}/change/", change | {"username": "staff"}).text
    )
    assert client.post(f"/admin/auth/user/{staff.pk}/delete/", {"post": "yes"}).status_code == 403


def test_staff_revoke_anyones_token():
    secret = Token.issue(person("member", "member"), "CI")
    staff = with_session(person("staff", "staff"))
    staff.post(f"/admin/accounts/token/{Token.objects.get().pk}/delete/", {"post": "yes"})
    assert Token.accept(secret) is None
