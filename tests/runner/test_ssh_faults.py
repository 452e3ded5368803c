"""Links that drop, over real OpenSSH."""

import select
import socket
import threading
from contextlib import contextmanager, suppress

from tests.sshd import add_node
from tests.support import is_alive, until
from tests.training import errors, in_background, journal, source, tools


@contextmanager
def proxy(port, *, idle_limit):
    """Forwards loopback connections to `port`, and cuts those that are idle for too long."""
    listener, connections = socket.create_server(("127.0.0.1", 0)), []

    def forward(near):
        with near, socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
            while readable := select.select([near, far], [], [], idle_limit)[0]:
                if not (data := readable[0].recv(1 << 16)):
                    return
                (far if readable[0] is near else near).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                threading.Thread(target=forward, args=[connections[-1]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield listener.getsockname()[1], connections
        listener.shutdown(socket.SHUT_RDWR)


def test_a_long_quiet_round_keeps_its_link_and_a_cut_link_ends_the_job_and_is_replaced(
    transactional_db, sshd, write_job, tmp_path
):
    code = """
        def lr_scale(progress):
            if once("quiet"):
                time.sleep(10)
            if progress >= 0.5 and once():
                note(pid=os.getpid())
                time.sleep(600)
            return 1
    """
    with proxy(sshd.port, idle_limit=2) as (port, connections):
        add_node(sshd.line.replace(f"-p {sshd.port}", f"-p {port}"))
        job = write_job(source(tools(tmp_path), code))
        with in_background(job, backend="inventory", nodes=1, rounds=2, local_steps=1) as run:
            pid = until(lambda: journal(tmp_path))[0]["pid"]
            connections[-1].shutdown(socket.SHUT_RDWR)
            until(lambda: not is_alive(pid))

    assert run.state == "FINISHED"
    assert [(number, rank) for number, rank, _ in errors(run)] == [(1, 0)]
    assert run.rounds.first().train_seconds >= 10
    assert run.events.filter(kind="pull").count() == 2


def test_a_rank_whose_node_has_vanished_moves_to_a_free_one(
    transactional_db, start_sshd, write_job, tmp_path
):
    code = """
        def lr_scale(progress):
            if progress >= 0.5 and once():
                note(pid=os.getpid())
                wait_for("never")
            return 1
    """
    first, spare = start_sshd(), start_sshd()
    add_node(first.line, name="first")
    add_node(spare.line, name="spare")
    with in_background(
        write_job(source(tools(tmp_path), code)), backend="inventory", nodes=1, rounds=2
    ) as run:
        until(lambda: journal(tmp_path))
        first.stop()

    assert run.state == "FINISHED"
    assert [worker.node_name for worker in run.workers.exclude(pid=None)] == ["first", "spare"]
