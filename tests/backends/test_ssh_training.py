"""Real training over real OpenSSH."""

import zipfile
from pathlib import Path

import pytest

from scheduler_app.backends.ssh.keys import write_key
from scheduler_app.models import Node
from tests.dashboard.people import person, with_session
from tests.sshd import add_node
from tests.support import run_command, until
from tests.training import exported_bytes, in_background, printed, resume, source, tools

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.timeout(600)]


def write_wheel(folder):
    with zipfile.ZipFile(folder / "tiny_helper-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny_helper.py", "ANSWER = 42\n")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tiny-helper\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"tiny_helper-1.0.dist-info/{name}", text)


@pytest.mark.cold
def test_the_same_bytes_as_local_by_config_name_jump_host_agent_and_noisy_shell(
    train, start_sshd, ssh_folder, agent
):
    gate, box = start_sshd(), start_sshd(noisy=True)
    for server in (gate, box):
        agent(server.key)
    (ssh_folder / "config").write_text(
        f"Host box\n HostName 127.0.0.1\n Port {box.port}\n ProxyJump 127.0.0.1:{gate.port}\n"
    )
    assert add_node("box", slots=2).problem == ""
    settings = {"nodes": 2, "cpus": 0.5, "compress": "none", "seed": 7}

    remote = train(backend="inventory", **settings)

    assert remote.state == "FINISHED", remote.message
    assert exported_bytes(remote) == exported_bytes(train(**settings))
    assert {worker.node_name for worker in remote.workers.all()} == {"box"}


def test_an_environment_is_built_once_and_code_goes_once_per_hash(train, start_sshd, tmp_path):
    write_wheel(tmp_path)
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null"}
    add_node(start_sshd(env=pip).line)
    job = """
        # /// script
        # dependencies = ["tiny-helper"]
        # ///
        def evaluate(model):
            import tiny_helper
            return {"answer": tiny_helper.ANSWER}
    """

    first, second = train(job, backend="inventory", nodes=1, sweep={"seed": [0, 1]}).experiment.runs.all()

    assert first.result == second.result == {"answer": 42}
    assert first.events.filter(data__state="BUILDING", data__message="Installing tiny-helper").exists()
    assert "Successfully installed tiny-helper" in printed(first)
    assert not second.output.exists()
    assert first.events.get(kind="deploy").bytes > 0 == second.events.get(kind="deploy").bytes


def test_a_changed_host_key_gets_neither_code_nor_secrets(train, sshd, monkeypatch):
    add_node(sshd.line)
    sshd.stop()
    write_key(sshd.host_key)
    sshd.start()
    monkeypatch.setenv("TOKEN", "secret")

    run = train(backend="inventory", nodes=1, max_restarts=0, env=["TOKEN"])

    assert run.reason == "nodes_lost" and "has changed" in run.message
    assert "Accepted" not in sshd.log.read_text()
    assert f"`nodes check {Node.objects.get().name} --forget-host-key`" in Node.objects.get().problem


def test_a_node_that_a_run_cannot_reach_says_so_and_only_staff_read_how_it_is_reached(train, sshd):
    add_node(sshd.line, name="box")
    accepted = sshd.key.read_bytes()
    write_key(sshd.key)
    viewer, staff = with_session(person("viewer", "viewer")), with_session(person("chief", "staff"))

    run = train(backend="inventory", nodes=1, max_restarts=0)

    assert "No login to box: it refuses our keys." in run.message
    assert "UNREACHABLE" in viewer.get("/nodes/").text
    of_nodes = ["/nodes/", "/nodes/?csv=nodes", "/api/nodes"]
    assert all(str(sshd.key) in staff.get(path).getvalue().decode() for path in of_nodes)
    for path in [*of_nodes, f"/runs/{run}/", f"/api/runs/{run}/events", f"/api/experiments/{run.experiment}"]:
        reply = viewer.get(path)
        assert reply.status_code == 200
        page = reply.getvalue().decode()
        assert str(sshd.key) not in page and f":{sshd.port}" not in page, path

    sshd.key.write_bytes(accepted)
    Path(f"{sshd.key}.pub").unlink()
    assert resume(run).state == "FINISHED"
    assert "READY" in viewer.get("/nodes/").text


def test_removing_a_node_in_use_loses_no_run(write_job, sshd, tmp_path):
    node = add_node(sshd.line)
    job = write_job(source(tools(tmp_path), "def before_step(model): wait_for('go')"))
    with in_background(job, backend="inventory", nodes=1, rounds=2, local_steps=1) as run:
        until(node.workers.filter(state="RUNNING").exists)
        assert "only disabled" in run_command("nodes", "remove", node.name).stderr
        (tmp_path / "go").touch()
    assert (run.state, run.workers.count(), Node.objects.get(pk=node.pk).enabled) == ("FINISHED", 1, False)
