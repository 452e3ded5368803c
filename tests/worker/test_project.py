"""Installing a command's project with the real pip, and no index."""

import os
import subprocess
import sys

import pytest

from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.node.project import install_project
from tests.folders import write_files

PROJECT = '[project]\nname = "pkg"\nversion = "1"\ndependencies = ["absent"]\n'
SCRIPTS = '[project.scripts]\npkg-train = "pkg:main"\n'
LOOSE_FILES = {"first.py": "", "second.py": ""}  # Setuptools will not guess which one is the package.


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "do not isolate".


def install(tmp_path, files):
    return install_project(sys.executable, write_files(tmp_path / "job", files), tmp_path / "target", print)


def test_a_console_script_runs_and_the_folder_stays_as_it_was(tmp_path):
    files = {"pyproject.toml": PROJECT + SCRIPTS, "src/pkg/__init__.py": "def main(): print('trained')"}
    assert install(tmp_path, files)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "target")}
    assert subprocess.check_output([tmp_path / "target/bin/pkg-train"], env=environment) == b"trained\n"
    left = {path.name for path in (tmp_path / "job").rglob("*")}
    assert left == {"pyproject.toml", "src", "pkg", "__init__.py"}


@pytest.mark.parametrize("files", [{}, {"pyproject.toml": "[tool.ruff]\n"}, {"pyproject.toml": PROJECT}])
def test_what_is_no_package_is_not_installed(tmp_path, files):
    assert not install(tmp_path, LOOSE_FILES | files)


def test_a_package_that_cannot_be_built_is_the_jobs_fault(tmp_path):
    with pytest.raises(BuildFailed, match="could not install the project") as failure:
        install(tmp_path, LOOSE_FILES | {"pyproject.toml": PROJECT + SCRIPTS})
    assert failure.value.job_at_fault
