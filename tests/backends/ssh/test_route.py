"""An SSH configuration means what it means to ssh. Nothing here connects."""

from pathlib import Path

import pytest

from scheduler_app.backends.inventory import PinnedKeys
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.route import Hop, resolve
from scheduler_app.errors import NodeError
from scheduler_app.models import Node
from tests.support import need


@pytest.fixture
def route(ssh_folder):
    need("ssh")

    def resolved(line, config=""):
        (ssh_folder / "config").write_text(config)
        return resolve(SshLine.parse(line))

    return resolved


def test_comments_are_comments_in_included_files_too(route, ssh_folder):
    (ssh_folder / "lab").write_text("""
        Host old  # replaced by box
            HostName 127.0.0.2
        Host box
            HostName 127.0.0.3  # the 19" rack
            IdentityFile ~/.ssh/lab-key  # a note
            ServerAliveInterval 2m
            PubkeyAuthentication unbound
    """)
    assert route("me@box", f"Include {ssh_folder}/lab") == [
        Hop("127.0.0.3", 22, "me", "127.0.0.3", keys=(ssh_folder / "lab-key",))
    ]


def test_tokens_are_filled_in_and_a_proxy_commands_variables_are_left_to_its_shell(route, monkeypatch):
    monkeypatch.setenv("KEYS", "/keys")
    config = """
        HostName 127.0.0.3
        IdentityFile "${KEYS}/%r at %n"
        CertificateFile %d/%h-100%%
        ProxyCommand ${RELAY} %h:%p | cat
    """
    [hop] = route("-p 2222 me@box", config)
    assert hop.keys == (Path("/keys/me at box"),)
    assert hop.certificates == (Path.home() / "127.0.0.3-100%",)
    assert hop.proxy_command == "${RELAY} 127.0.0.3:2222 | cat"


def test_the_line_wins_over_the_file_and_may_have_options_of_another_system(route):
    config = "Host box\n  Port 1\n  User nobody\n  ProxyCommand false\n"
    gate, box = route("-o Port=2 -o UseKeychain=yes -J you@127.0.0.4:3 me@box", config)
    assert (gate.user, gate.host, gate.port) == ("you", "127.0.0.4", 3)
    assert (box.user, box.port, box.proxy_command, box.keys) == ("me", 2, None, ())


def test_a_misspelt_option_is_refused_with_its_line(route):
    with pytest.raises(NodeError, match=r"config: line 2: Bad configuration option: hots\.$"):
        route("box", "Host old\nHots box\n  HostName 127.0.0.3\n")


def test_a_machine_without_ssh_finds_the_same_route(route, monkeypatch):
    config = """
        Host box
            HostName 127.0.0.3
            IdentityFile ~/.ssh/%r
            IdentitiesOnly yes
            ProxyJump gate
        Host gate
            Port 2222
            ProxyCommand relay %h %p
    """
    line = "-o IdentityAgent=none -o HostKeyAlias=mine me@box"
    gate, box = route(line, config)
    assert (gate.proxy_command, box.pin_name) == ("relay gate 2222", "mine via gate:2222")
    monkeypatch.setenv("PATH", "")
    assert route(line, config) == [gate, box]


@pytest.mark.django_db(transaction=True)
async def test_a_key_that_was_pinned_under_capitals_still_holds(route):
    node = await Node.objects.acreate(name="box", host_keys={"GPU-Box": "ssh-ed25519 AAAA"})
    assert await PinnedKeys(node).pinned(route("GPU-Box")[0].pin_name) == "ssh-ed25519 AAAA"
