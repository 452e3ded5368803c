"""The `nodes` command and the admin, against real OpenSSH."""

import io
import platform
from importlib.metadata import version

import pytest
from django.core.management import CommandError, call_command

from scheduler_app import actions
from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.models import Node, Seat
from tests.support import run_command

pytestmark = pytest.mark.django_db(transaction=True)
NODES = "/admin/scheduler_app/node/"
TWO_GPUS = """#!/bin/sh
for n in 0 1; do echo "$n, GPU-$n, RTX 4090, 0$n, 0, 0, 24564, 9, 450, 30"; done
"""


def nodes(*arguments):
    """The command's exit status and output."""
    out = io.StringIO()
    try:
        call_command("nodes", *map(str, arguments), stdout=out, stderr=out)
    except SystemExit as ending:
        return ending.code, out.getvalue()
    except CommandError as error:
        return error.returncode, str(error)
    return 0, out.getvalue()


def act(client, action, *chosen):
    form = {"action": action, "_selected_action": [node.pk for node in chosen], "post": "yes"}
    return client.post(NODES, form, follow=True).text


@pytest.fixture
def busy_node(write_job):
    node = Node.objects.create(name="busy", ssh="ssh -p 1 127.0.0.1")
    experiment = actions.submit(actions.snapshot(write_job()), {"backend": "inventory", "nodes": 1})
    Seat.objects.create(run=experiment.runs.get(), rank=0, node=node, slot=0)
    return node


def test_add_checks_at_once_past_a_noisy_login(start_sshd):
    sshd = start_sshd(noisy=True)
    done = run_command(
        "nodes", "add", f"ssh -p {sshd.port} 127.0.0.1 -L 8080:localhost:8080", "--key", sshd.key
    )

    assert (done.returncode, done.stderr) == (0, "")
    assert f"Python {platform.python_version()}" in done.stdout
    assert f"torch {version('torch')}" in done.stdout
    node = Node.objects.get()
    assert (node.name, len(node.host_keys)) == (f"127.0.0.1:{sshd.port}", 1)
    assert "READY" in nodes("list")[1]


def test_slots_follow_the_gpus_unless_given(start_sshd):
    sshd = start_sshd(login='PATH="$HOME:$PATH"')
    (sshd.home / "nvidia-smi").write_text(TWO_GPUS)
    (sshd.home / "nvidia-smi").chmod(0o755)
    assert "2 × RTX 4090 (24.0 GiB)" in nodes("add", sshd.line)[1]
    assert Node.objects.get().slots == 2
    nodes("add", sshd.line, "--slots", 5)
    nodes("check")
    assert Node.objects.get().slots == 5


def test_a_changed_host_key_fails_the_check_until_it_is_forgotten(sshd):
    nodes("add", sshd.line, "--name", "box")
    sshd.stop()
    write_key(sshd.host_key)
    sshd.start()

    status, said = nodes("check")
    assert status == 1 and "has changed" in said
    assert nodes("add", sshd.line)[0] == 1
    assert nodes("check", "box", "--forget-host-key")[0] == 0
    assert Node.objects.get().problem == ""


def test_import_adds_all_or_nothing_and_twice_adds_no_more(start_sshd, tmp_path):
    up, down = start_sshd(), start_sshd()
    down.stop()
    file = tmp_path / "machines.csv"
    table = f"Name;Host;Port;Key\nup;127.0.0.1;{up.port};{up.key}\ndown;127.0.0.1;{down.port};\n"
    file.write_text(table + "up;127.0.0.1;1;\n")
    status, said = nodes("import", file)
    assert status == 2 and "Another node is called up" in said
    assert not Node.objects.exists()

    file.write_text(table)
    nodes("import", file, "--no-check")
    status, said = nodes("import", file)
    assert status == 1 and "✓ up" in said and "✗ down" in said
    assert Node.objects.count() == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["add", "ssh -p 1 127.0.0.1", "--slots", "0"], "slots cannot be 0"),
        (["add", "ssh -p 1 127.0.0.1", "--key", "absent.pem"], "no key file absent.pem"),
        (["add", "ssh -p 1 127.0.0.1", "--name", "a\x1b[2J"], "must be one line"),
        (["check"], "no machine to check"),
        (["remove", "box"], "no node called box"),
        (["import", "absent.csv"], "Cannot read absent.csv"),
    ],
)
def test_bad_input_stores_nothing(arguments, complaint):
    status, said = nodes(*arguments)
    assert status == 2 and complaint in said
    assert not Node.objects.exists()


def test_removing_a_node_in_use_only_disables_it(busy_node):
    status, said = nodes("remove", "busy")
    assert status == 1 and "in use by run" in said
    assert (Node.objects.get().enabled, Seat.objects.count()) == (False, 1)
    Seat.objects.all().delete()
    assert nodes("remove", "busy") == (0, "Removed busy.\n")


def test_the_admin_adds_checks_disables_and_forgets_a_key(admin_client, sshd):
    page = admin_client.post(f"{NODES}add/", {"ssh": sshd.line, "enabled": "on"}, follow=True).text
    assert f"torch {version('torch')}" in page
    node = Node.objects.get()
    assert "SHA256:" in admin_client.get(f"{NODES}{node.pk}/change/").text
    assert "already" in admin_client.post(f"{NODES}add/", {"ssh": sshd.line}).text

    sshd.stop()
    assert "refused the connection" in act(admin_client, "check_nodes", node)
    write_key(sshd.host_key)
    sshd.start()
    assert "has changed" in act(admin_client, "check_nodes", node)
    act(admin_client, "forget_host_keys", node)
    act(admin_client, "disable", node)
    node.refresh_from_db()
    assert (node.problem, node.enabled) == ("", False)


def test_the_admin_refuses_a_bad_line_and_shows_a_nodes_words_as_text(admin_client):
    assert "port cannot be x" in admin_client.post(f"{NODES}add/", {"ssh": "ssh -p x box"}).text
    Node.objects.create(name="box", problem="<b>bold</b>")
    assert "&lt;b&gt;bold" in admin_client.get(NODES).text


def test_the_admin_can_delete_neither_a_node_in_use_nor_a_record(admin_client, busy_node):
    act(admin_client, "delete_selected", busy_node)
    assert Node.objects.filter(name="busy").exists()
    run = Seat.objects.get().run
    for model, pk in (("jobrun", run.pk), ("experiment", run.experiment_id), ("job", run.experiment.job_id)):
        base = f"/admin/scheduler_app/{model}/"
        assert (
            admin_client.get(base).status_code == admin_client.get(f"{base}{pk}/change/").status_code == 200
        )
        assert admin_client.post(f"{base}{pk}/change/").status_code == 403
        assert admin_client.post(f"{base}{pk}/delete/", {"post": "yes"}).status_code == 403
