"""Environments built by the real pip and uv, from local wheels, a loopback index and a local repository."""

import base64
import hashlib
import itertools
import os
import subprocess
import sys
import threading
import zipfile
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from scheduler_app import actions
from scheduler_app.engine.policy import recipe_of
from scheduler_app.models import Coordinator
from scheduler_app.protocol.outside import LEVELS, NEST, place_of
from scheduler_app.protocol.snapshot import extract
from scheduler_app.runner.headless import run_to_end
from scheduler_app.spec.project import COMMAND
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.sources import packed
from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.node.provision import Provider
from scheduler_app.worker.resources import installed_version
from tests.folders import write_files
from tests.training import printed

TOKEN = "a-secret-token"
TORCH = installed_version("torch").partition("+")[0]
PROJECT = '[project]\nname = "pkg"\nversion = "1"\n'
SCRIPTS = '[project.scripts]\npkg-train = "pkg:main"\n'
# It builds at once, where setuptools takes a second or two each time.
BACKEND = """
import os, tomllib, zipfile
def build_wheel(folder, *_, is_editable=False, **__):
    name = tomllib.load(open("pyproject.toml", "rb"))["project"]["name"]
    with zipfile.ZipFile(f"{folder}/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.pth", os.getcwd()) if is_editable else wheel.write(f"{name}.py")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return f"{name}-1-py3-none-any.whl"
def build_editable(folder, *_, **__):
    return build_wheel(folder, is_editable=True)
"""


def library(name, folder="", more=""):
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {
        "pyproject.toml": f'{build}[project]\nname = "{name}"\nversion = "1"\n{more}',
        "backend.py": BACKEND,
        f"{name}.py": "VERSION = 'old'",
    }
    return {folder + path: text for path, text in files.items()}


def wheel(folder, name, version, needs=None):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as file:
        record = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        file.writestr(f"{name}.py", f"VERSION = {version!r}")
        file.writestr(f"{record}/METADATA", metadata + f"Requires-Dist: {needs}\n" * bool(needs))
        file.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        file.writestr(f"{record}/RECORD", "")
    return path


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "no-index").as_uri())
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "do not isolate".
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_NO_WARN_CONFLICTS", "1")  # It reads all of our packages, which takes seconds.
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def index(tmp_path):
    """The address of one that serves `tmp_path/index` to whoever has the token."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode():
                super().do_GET()
            else:
                self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "index")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@dataclass
class Start:
    python: Path
    job: Path
    announced: list[str]
    shown: str

    def versions(self, *modules):
        code = f"print(*(__import__(name).VERSION for name in {modules}))"
        return subprocess.check_output([self.python, "-I", "-c", code], text=True).split()

    def output_of(self, program):
        return subprocess.check_output([self.python.with_name(program)], text=True).strip()


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path / "project", {".git/HEAD": ""})


@pytest.fixture
def start(tmp_path, project):
    """Packs the project as a command's, and prepares one start of it on a node."""
    numbers = itertools.count()

    def start(files={}, setup=None, **variables):  # noqa: B006
        rank = tmp_path / f"rank {next(numbers)}"
        job = rank.joinpath(*[NEST] * (LEVELS + 1))
        job.mkdir(parents=True)
        snapshot = rank / "snapshot"
        outline = packed(write_files(project, files), ["true"], snapshot, entry=COMMAND).outline
        with zipfile.ZipFile(snapshot) as archive:
            extract(archive, archive.infolist(), partial(place_of, job))
        recipe = recipe_of(outline, Settings(setup=setup), "name")
        announced, shown = [], []
        provider = Provider(recipe, variables, snapshot, tmp_path / "node", announced.append, shown.append)
        try:
            python = provider.provide(job, rank / "environment").python
        finally:
            print(*shown, sep="")
        return Start(Path(python), job, announced, "".join(shown))

    return start


def test_requirements_mean_what_they_mean_to_pip_and_an_edit_installs_nothing(
    start, project, index, tmp_path
):
    for version in ("1", "2"):
        wheel(tmp_path / "index/private", "private", version)
    wheel(project / "wheels", "vendored", "3")
    wheel(project / "wheels", "extra", "4")
    repository = write_files(tmp_path / "repository", library("cloned"))
    committing = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm one"
    subprocess.run(committing, shell=True, cwd=repository, check=True)
    requirements = f"""
        --index-url http://me:${{INDEX_TOKEN}}@{index}/
        --find-links wheels
        -c pins/constraints.txt
        -r pins/more.txt
        absent; sys_platform == "win32"
        cloned @ git+file://localhost{repository}
        ./libs/copied
        -e .[train]
    """
    files = library("copied", "libs/copied/") | {
        "pyproject.toml": f'{PROJECT}optional-dependencies.train = ["extra"]\n{SCRIPTS}',
        "src/pkg/__init__.py": "def main(): print('old')",
        "requirements.txt": requirements,
        "pins/constraints.txt": "private<2",
        "pins/more.txt": "private\nvendored",
        ".gitignore": "*.whl",
    }

    first = start(files, INDEX_TOKEN=TOKEN)
    edits = {"src/pkg/__init__.py": "def main(): print('new')", "libs/copied/copied.py": "VERSION = 'new'"}
    second = start(edits, INDEX_TOKEN=TOKEN, UNRELATED="1")

    assert first.announced == ["Installing requirements.txt, the project"] and not second.announced
    assert second.versions("private", "vendored", "extra", "cloned") == ["1", "3", "4", "old"]
    assert (first.output_of("pkg-train"), second.output_of("pkg-train")) == ("old", "new")
    assert first.versions("copied") + second.versions("copied") == ["old", "new"]
    stored = (path for path in (tmp_path / "node").rglob("*") if path.is_file() and not path.is_symlink())
    assert TOKEN not in first.shown and not any(TOKEN.encode() in path.read_bytes() for path in stored)


def test_hashes_are_checked_and_a_changed_file_is_built_anew(start, project):
    digest = hashlib.sha256(wheel(project, "tiny", "1").read_bytes()).hexdigest()
    listing = "--find-links .\ntiny==1 \\\n  --hash=sha256:{}\n"
    assert start({"requirements.txt": listing.format(digest)}).versions("tiny") == ["1"]
    with pytest.raises(BuildFailed, match=f"(?s)could not install requirements.txt.*{digest}") as failure:
        start({"requirements.txt": listing.format("0" * 64)})
    assert failure.value.job_at_fault


def test_setup_py_brings_its_dependencies_and_hides_the_nodes_own_release(start, tmp_path, monkeypatch):
    with zipfile.ZipFile(wheel(tmp_path / "wheels", "pkg", "0")) as released:
        released.extractall(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    wheel(tmp_path / "wheels", "tiny", "1")
    script = "import setuptools; setuptools.setup(name='pkg', packages=['pkg'], install_requires=['tiny'])"
    files = {"setup.py": script, "pkg/__init__.py": "VERSION = 'ours'"}
    assert start(files, PIP_FIND_LINKS=str(tmp_path / "wheels")).versions("pkg", "tiny") == ["ours", "1"]


def test_uv_installs_the_lock_but_not_the_torch_that_the_node_has(start, project):
    wheel(project / "wheels", "tiny", "1")
    wheel(project / "wheels", "linter", "1")
    wheel(project / "wheels", "cuda_library", "1")
    wheel(project / "wheels", "torch", TORCH, needs="cuda_library")
    tables = """
        dependencies = ["tiny", "torch", "member"]
        [dependency-groups]
        dev = ["linter"]
        [tool.uv]
        no-index = true
        find-links = ["wheels"]
        workspace.members = ["libs/*"]
        sources.member = { workspace = true }
    """
    write_files(project, library("pkg", more=tables) | library("member", "libs/member/"))
    subprocess.run([sys.executable, "-m", "uv", "lock", "--python", sys.executable], cwd=project, check=True)
    wheel(project / "wheels", "tiny", "2")

    first = start({"requirements.txt": "absent"})
    second = start({"libs/member/member.py": "VERSION = 'new'"})

    assert second.versions("tiny", "linter", "pkg", "member") == ["1", "1", "old", "new"]
    assert first.versions("member") == ["old"] and not second.announced
    assert "+ tiny" in first.shown and "torch" not in first.shown and "cuda" not in first.shown

    (project / "uv.lock").unlink()
    (project / "requirements.txt").unlink()
    wheel(project / "wheels", "torch", "2.99.0")
    unlocked = start()
    assert unlocked.versions("tiny") == ["2"] and "+ torch" not in unlocked.shown


def test_setup_runs_once_and_each_start_gets_what_it_wrote(start):
    script = 'python -c "import sys; print(sys.prefix)" > made.txt; echo patched >> b.py; mkdir empty'
    first = start({"install.sh": script, "a.py": "", "b.py": "one\n"}, "sh install.sh")
    (first.job / "made.txt").write_text("overwritten by the script")
    second = start({"a.py": "edited"}, "sh install.sh")

    assert first.announced == ["Running setup"] and not second.announced
    assert (second.job / "made.txt").read_text() == f"{second.python.parents[1]}\n"
    assert (second.job / "a.py").read_text() == "edited" and (second.job / "empty").is_dir()
    assert (second.job / "b.py").read_text() == "one\npatched\n"
    assert (start({"b.py": "two\n"}, "sh install.sh").job / "b.py").read_text() == "two\npatched\n"
    assert start({"install.sh": ""}, "sh install.sh").announced
    assert start({}, "sh install.sh $FLAVOUR", FLAVOUR="a").announced
    assert start({}, "sh install.sh $FLAVOUR", FLAVOUR="b").announced


def test_native_code_is_built_anew_only_if_the_build_compiled(start):
    compiling = "cat */*.cu > kernel.so"
    for setup in (compiling, "true"):
        start({"csrc/kernel.cu": "one"}, setup)
    assert (start({"csrc/kernel.cu": "two"}, compiling).job / "kernel.so").read_text() == "two"
    assert not start({}, "true").announced


def test_a_failed_setup_is_the_jobs_fault_and_is_not_cached(start):
    for _ in range(2):
        with pytest.raises(
            BuildFailed, match=r"(?s)setup command ended with status 3.*no compiler"
        ) as failure:
            start({"a.py": ""}, "echo no compiler; exit 3")
        assert failure.value.job_at_fault


def test_loose_files_run_from_their_folder_but_a_package_must_build(start):
    loose = {"first.py": "", "second.py": ""}  # Setuptools will not guess which one is the package.
    assert start(loose | {"pyproject.toml": "[tool.ruff]\n"}).python == Path(sys.executable)
    assert "runs from its folder" in start({"pyproject.toml": PROJECT}).shown
    with pytest.raises(BuildFailed, match="could not install the project") as failure:
        start({"pyproject.toml": PROJECT + SCRIPTS})
    assert failure.value.job_at_fault


def test_another_torch_brings_the_torchvision_that_was_built_for_it(start, monkeypatch, tmp_path):
    wheels = tmp_path / "wheels"
    wheel(wheels, "torch", "2.5.0")
    wheel(wheels, "torchvision", "0.20.0", needs="torch==2.5.0")
    with zipfile.ZipFile(wheel(wheels, "torchvision", "0.23.0", needs="torch==2.8.0")) as file:
        file.extractall(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    started = start({"requirements.txt": "torch==2.5.0"}, PIP_FIND_LINKS=str(wheels))

    assert started.versions("torch", "torchvision") == ["2.5.0", "0.20.0"]


def test_a_run_starts_a_console_script_and_what_setup_wrote_is_no_result(transactional_db, project):
    main = "def main(): open('result.txt', 'w').write(open('made.txt').read()); print('trained')"
    files = {"pyproject.toml": PROJECT + SCRIPTS, "pkg/__init__.py": main}
    job = actions.snapshot(write_files(project, files), ["pkg-train"], entry=COMMAND)
    coordinator = Coordinator.for_this_process(takes_queue=False)
    given = {"command": "pkg-train", "setup": "echo made > made.txt", "cpus": 0.1}
    run = actions.submit(job, given, coordinator=coordinator).runs.get()

    run_to_end(coordinator)

    run.refresh_from_db()
    assert run.state == "FINISHED" and "trained" in printed(run), run.message
    files = {path.name: path.read_text() for path in (run.folder / "files").rglob("*") if path.is_file()}
    assert files == {"result.txt": "made\n"}


def test_uv_run_uses_the_environment_that_was_built(transactional_db, project):
    write_files(project, library("pkg", more="[tool.uv.sources]\n") | {"tools/show.py": "import pkg"})
    job = actions.snapshot(project, ["uv"], entry=COMMAND)
    coordinator = Coordinator.for_this_process(takes_queue=False)
    given = {"command": "uv run tools/show.py", "env": ["UV_OFFLINE=1", "UV_NO_CACHE=1"], "cpus": 0.1}
    run = actions.submit(job, given, coordinator=coordinator).runs.get()

    run_to_end(coordinator)

    run.refresh_from_db()
    assert run.state == "FINISHED" and not list((run.folder / "files").glob("*")), run.message
