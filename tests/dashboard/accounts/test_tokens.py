import re

import pytest
from django.test import Client

from dashboard.accounts.models import Token
from tests.dashboard.people import person, with_session, with_token
from tests.support import run_command


def status_with(secret, url="/api/nodes"):
    return Client().get(url, headers={"Authorization": f"Bearer {secret}"}).status_code


def test_a_token_is_shown_once_stored_as_a_hash_and_can_be_revoked(db):
    client = with_session(person("viewer", "viewer"))
    made = client.post("/accounts/tokens/", {"name": "<b>CI</b>"})
    secret = re.search(r'id="new-token">(\S+)<', made.text)[1]
    assert "no-store" in made["Cache-Control"] and "<b>CI" not in made.text
    assert secret not in client.get("/accounts/tokens/").text
    assert secret[9:] not in str(list(Token.objects.values()))

    assert status_with(secret) == status_with(secret, "/accounts/tokens/") == 200
    assert Token.objects.get().used_at
    client.post(f"/accounts/tokens/{Token.objects.get().pk}/revoke/")
    assert status_with(secret) == status_with(secret, "/accounts/tokens/") == 401


def test_a_token_opens_no_session_and_dies_with_its_user(db):
    user = person("staff", "staff")
    client = with_token(user)
    assert client.get("/admin/").status_code == 200
    assert "sessionid" not in client.cookies
    user.is_active = False
    user.save()
    assert client.get("/admin/").status_code == 401


@pytest.mark.parametrize("header", ["Bearer", "Bearer rh_wrong", "bearer é"])
def test_a_bad_token_is_refused_even_with_a_session(db, header):
    reply = with_session(person("staff", "staff")).get("/api/nodes", headers={"Authorization": header})
    assert reply.status_code == 401
    assert "unknown or revoked" in reply.json()["detail"]


def test_a_proxys_basic_sign_in_is_left_alone(db):
    client = with_session(person("staff", "staff"))
    assert client.get("/api/nodes", headers={"Authorization": "Basic YTpi"}).status_code == 200


def test_the_command_prints_only_a_token_on_a_fresh_data_folder(tmp_path):
    done = run_command("token", env={"ROUNDHOUSE_HOME": str(tmp_path / "new")})
    assert (done.returncode, done.stderr) == (0, "")
    assert re.fullmatch(r"rh_[\w-]{43}\n", done.stdout)


def test_the_command_acts_for_a_named_user(transactional_db, client):
    member = person("member", "member")
    assert Token.accept(run_command("token", "--user", "member").stdout.strip()).user == member

    link = run_command("token", "--user", "member", "--link", env={"ROUNDHOUSE_URL": "http://localhost:9/"})
    client.get(link.stdout.strip().removeprefix("http://localhost:9"))
    assert client.session["_auth_user_id"] == str(member.pk)

    unknown = run_command("token", "--user", "membre")
    assert (unknown.returncode, unknown.stdout) == (2, "")
    assert "Did you mean member?" in unknown.stderr
