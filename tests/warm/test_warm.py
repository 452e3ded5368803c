"""Were the warm start lost, every other test would still pass, only more slowly."""

import os
import signal
import sys

import pytest

from tests.scripts.conftest import script  # noqa: F401
from tests.sshd import add_node
from tests.support import run_python
from tests.training import journal
from tests.warm import pythons

pytestmark = pytest.mark.skipif(not pythons.MAY_FORK, reason="every start is cold here")
warm_and_cold = pytest.mark.parametrize("has_torch", [True, pytest.param(False, marks=pytest.mark.cold)])


@warm_and_cold
def test_a_command_has_torch_unless_the_test_is_cold(has_torch):
    assert run_python("-c", "import sys; print('torch' in sys.modules)").stdout == f"{has_torch}\n"


@warm_and_cold
@pytest.mark.parametrize("backend", ["local", "inventory"])
def test_a_script_has_torch_unless_the_test_is_cold(script, sshd, tmp_path, backend, has_torch):  # noqa: F811
    add_node(sshd.line)
    script("note(has_torch='torch' in sys.modules)", backend=backend)

    assert journal(tmp_path) == [{"has_torch": has_torch}]


def test_a_warm_python_is_our_child_with_its_own_folder_arguments_and_variables(tmp_path):
    code = "import os, sys; print(sys.executable, os.getppid(), os.getcwd(), *sys.argv, os.environ['COLOUR'])"
    done = run_python("-c", code, "word", cwd=tmp_path, env={"COLOUR": "red"})

    assert done.stdout == f"{sys.executable} {os.getpid()} {tmp_path} -c word red\n"


@pytest.mark.parametrize(
    ("ending", "status", "written"),
    [
        ("sys.exit(3)", 3, "unflushed"),
        ("1 / 0", 1, "unflushed"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
)
def test_a_warm_python_ends_as_a_cold_one_does(tmp_path, ending, status, written):
    code = f"import os, sys; file = open('file', 'w'); file.write('unflushed'); {ending}"
    done = run_python("-c", code, cwd=tmp_path)

    assert (done.returncode, (tmp_path / "file").read_text()) == (status, written)
