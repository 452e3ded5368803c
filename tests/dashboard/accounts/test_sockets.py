import pytest
from channels.generic.websocket import AsyncWebsocketConsumer
from channels.testing import WebsocketCommunicator

from dashboard.accounts import sockets
from dashboard.accounts.models import Token
from tests.dashboard.people import person, with_session
from tests.support import PATIENCE


class Greeter(AsyncWebsocketConsumer):
    channel_layer_alias = None  # as the event stream

    async def connect(self):
        await self.accept()
        await self.send(self.scope["user"].username)


@pytest.fixture
def credentials(transactional_db):
    viewer = person("viewer", "viewer")
    return {
        "session": {"cookie": f"sessionid={with_session(viewer).cookies['sessionid'].value}"},
        "token": {"authorization": f"Bearer {Token.issue(viewer, 'test')}"},
        "nothing": {},
        "wrong session": {"cookie": "sessionid=0123456789abcdef"},
        "wrong token": {"authorization": "Bearer rh_wrong"},
    }


def socket(headers):
    pairs = [
        (name.encode(), value.encode()) for name, value in ({"host": "localhost:8000"} | headers).items()
    ]
    return WebsocketCommunicator(sockets.guard(Greeter.as_asgi()), "/ws/", pairs)


@pytest.mark.parametrize(
    ("shown", "headers", "let_in"),
    [
        ("session", {"origin": "http://localhost:8000"}, True),
        ("session", {"origin": "https://train.example.org"}, True),
        ("token", {}, True),
        ("session", {"origin": "https://example.org"}, False),
        ("session", {"origin": "http://localhost:6006"}, False),
        ("session", {"origin": "null"}, False),
        ("session", {"origin": "http://example.org", "host": "example.org"}, False),
        ("nothing", {"origin": "http://localhost:8000"}, False),
        ("wrong session", {}, False),
        ("wrong token", {}, False),
    ],
)
async def test_a_socket_needs_a_user_and_our_origin(credentials, settings, shown, headers, let_in):
    settings.CSRF_TRUSTED_ORIGINS = ["https://train.example.org"]
    client = socket(credentials[shown] | headers)
    assert (await client.connect(PATIENCE))[0] == let_in
    if let_in:
        assert await client.receive_from(PATIENCE) == "viewer"
        await client.disconnect(timeout=PATIENCE)


async def test_revoking_a_token_closes_its_open_socket(credentials, monkeypatch):
    monkeypatch.setattr(sockets, "RECHECK_SECONDS", 0.01)
    client = socket(credentials["token"])
    await client.connect(PATIENCE)
    await client.receive_from(PATIENCE)
    await Token.objects.all().adelete()
    assert await client.receive_output(PATIENCE) == {"type": "websocket.close", "code": sockets.SIGNED_OUT}
    await client.disconnect(timeout=PATIENCE)
