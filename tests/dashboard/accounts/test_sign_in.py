from datetime import timedelta

import pytest
from django.contrib.auth import get_user
from django.contrib.auth.models import User
from django.db.models import F
from django.test import Client

from dashboard.accounts import links
from dashboard.accounts.models import FailedSignIn, SignInLink
from tests.dashboard.people import PASSWORD, person, with_session

pytestmark = pytest.mark.django_db
NEW_PASSWORD = {"new_password1": "seven slow engines", "new_password2": "seven slow engines"}


def sign_in(password, username="staff", url="/accounts/login/", **request):
    return Client().post(url, {"username": username, "password": password}, **request)


def let_pass(**time):
    FailedSignIn.objects.update(at=F("at") - timedelta(**time))


def test_the_first_link_makes_a_superuser_without_a_password_and_works_once(client):
    path = links.sign_in_path()
    admin = User.objects.get()
    assert admin.is_superuser and not admin.has_usable_password()
    assert path.split("/")[-2] not in str(list(SignInLink.objects.values()))

    assert client.get(path).url == "/"
    assert get_user(client) == admin
    assert client.get(path).url == "/"

    other = Client()
    assert "expired or was used" in other.get(path).text
    assert get_user(other).is_anonymous


def test_later_links_are_for_the_same_user():
    links.sign_in_path()
    links.sign_in_path()
    assert User.objects.count() == 1


def test_a_viewer_called_admin_is_not_promoted(client):
    viewer = person("admin", "viewer")
    client.get(links.sign_in_path())
    assert get_user(client) != viewer
    assert get_user(client).is_superuser


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: SignInLink.objects.update(expires_at=F("expires_at") - links.LIFETIME),
        lambda: User.objects.update(is_active=False),
    ],
    ids=["expired", "switched off"],
)
def test_a_spoilt_link_signs_nobody_in(client, spoil):
    path = links.sign_in_path()
    spoil()
    assert client.get(path).status_code == 403
    assert "_auth_user_id" not in client.session


def test_after_a_link_a_user_can_set_a_password_without_the_old_one(client):
    client.get(links.sign_in_path(person("staff", "staff")))
    assert client.post("/accounts/password/", NEW_PASSWORD).status_code == 302
    assert sign_in("seven slow engines").status_code == 302
    assert "old_password" in client.get("/accounts/password/").text


def test_changing_a_password_needs_the_old_one_and_ends_other_sessions():
    user = person("staff", "staff")
    here, elsewhere = with_session(user), with_session(user)
    assert here.post("/accounts/password/", NEW_PASSWORD).status_code == 200
    weak = {"old_password": PASSWORD, "new_password1": "password", "new_password2": "password"}
    assert "too common" in here.post("/accounts/password/", weak).text
    assert here.post("/accounts/password/", NEW_PASSWORD | {"old_password": PASSWORD}).status_code == 302
    assert here.get("/api/nodes").status_code == 200
    assert elsewhere.get("/api/nodes").status_code == 401


@pytest.mark.parametrize(("wanted", "reached"), [("/nodes/", "/nodes/"), ("https://example.org/", "/")])
def test_signing_in_returns_only_to_our_own_pages(wanted, reached):
    person("staff", "staff")
    assert sign_in(PASSWORD, url=f"/accounts/login/?next={wanted}").url == reached


def test_signing_out_ends_the_session():
    client = with_session(person("staff", "staff"))
    assert client.post("/accounts/logout/").url == "/accounts/login/"
    assert client.get("/api/nodes").status_code == 401


@pytest.mark.parametrize("url", ["/accounts/login/", "/admin/login/"])
def test_failures_make_the_wait_double_even_for_the_right_password(url):
    person("staff", "staff")
    assert [sign_in("wrong", url=url).status_code for _ in range(5)] == [200] * 5
    FailedSignIn.objects.update(at=F("at") + timedelta(hours=1))  # however slow this machine is
    refused = sign_in(PASSWORD, url=url)
    assert refused.status_code == 429
    assert f"Try again in {refused['Retry-After']} s" in refused.text

    let_pass(hours=1, seconds=15)
    assert sign_in("wrong", url=url).status_code == 200
    FailedSignIn.objects.update(at=F("at") + timedelta(hours=1))
    assert int(sign_in(PASSWORD, url=url)["Retry-After"]) > 3615

    let_pass(hours=1, seconds=30)
    assert sign_in(PASSWORD, url=url).status_code == 302
    assert not FailedSignIn.objects.exists()


def test_a_strangers_failures_do_not_lock_the_user_out():
    person("staff", "staff")
    assert [sign_in("wrong", REMOTE_ADDR="127.0.0.9").status_code for _ in range(6)][-1] == 429
    assert sign_in(PASSWORD).status_code == 302


def test_trying_many_names_from_one_address_is_slowed():
    statuses = [sign_in("wrong", f"user{number}").status_code for number in range(31)]
    assert statuses == [200] * 30 + [429]
    assert "user1" not in str(list(FailedSignIn.objects.values()))


def test_trying_one_name_from_many_addresses_is_slowed():
    statuses = [sign_in("wrong", REMOTE_ADDR=f"127.0.1.{number}").status_code for number in range(101)]
    assert statuses == [200] * 100 + [429]


@pytest.mark.parametrize(("behind_proxy", "address"), [(False, "127.0.0.1"), (True, "2001:db8::/64")])
def test_only_a_declared_proxy_is_believed_about_the_address(settings, behind_proxy, address):
    settings.ROUNDHOUSE_BEHIND_PROXY = behind_proxy
    sign_in("wrong", headers={"X-Forwarded-For": "127.0.0.7, 2001:db8::5"})
    assert FailedSignIn.objects.get().address == address


def test_pages_carry_the_policy_and_an_unknown_host_is_refused(client):
    policy = client.get("/accounts/login/")["Content-Security-Policy"]
    assert "default-src 'self';" in policy and "frame-ancestors 'none'" in policy
    assert client.get("/accounts/login/", headers={"Host": "example.org"}).status_code == 400


def test_a_link_ends_when_its_users_password_changes(db, client):
    user, other = person("member", "member"), person("other", "member")
    before, others = links.sign_in_path(user), links.sign_in_path(other)
    new = {"password1": "quite another password", "password2": "quite another password"}
    with_session(person("chief", "staff")).post(f"/admin/auth/user/{user.pk}/password/", new)

    assert client.get(before).status_code == 403
    assert client.get(others).status_code == 302
