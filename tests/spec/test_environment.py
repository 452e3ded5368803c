"""What the coordinator learns of an environment before anything is rented."""

import zipfile

import pytest

from scheduler_app.backends.cloud.torch_builds import torch_needs
from scheduler_app.errors import BadInput
from scheduler_app.spec.bundle import Label
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.repacking import repack
from scheduler_app.spec.settings import Settings
from tests.folders import write_files
from tests.spec.test_project import pack  # noqa: F401

PROJECT = '[project]\nname = "pkg"\n'
INDEX = "https://example.org/whl"
POETRY = '[tool.poetry]\nname = "pkg"\n'
FORKED_LOCK = """
[[package]]
name = "pkg"
dependencies = [{ name = "timm" }]
optional-dependencies.new = [{ name = "torch", version = "2.12.0" }]
[[package]]
name = "timm"
dependencies = [
    { name = "torch", version = "2.12.0", marker = "sys_platform == 'darwin'" },
    { name = "torch", version = "2.5.1+cu121", marker = "sys_platform == 'linux'" },
]
[[package]]
name = "torch"
version = "2.12.0"
[[package]]
name = "torch"
version = "2.5.1+cu121"
"""
UV_INDEX = f"""dependencies = ["torch==2.7.1"]
[tool.uv]
sources.torch = {{ index = "cuda" }}
index = [{{ name = "cuda", url = "{INDEX}/cu128", explicit = true }}]
"""


@pytest.fixture
def packed(pack, tmp_path):  # noqa: F811
    return lambda files: pack(
        write_files(tmp_path / "project", {".git/HEAD": "", "train.py": ""} | files), "train.py"
    )


@pytest.mark.parametrize(
    ("files", "runs_on"),
    [
        ({"requirements.txt": "torch==2.4.1 --hash=sha256:00"}, "V100"),
        ({"requirements.txt": "-c pins.txt\ntimm", "pins.txt": "torch<2.8"}, "V100"),
        ({"requirements.txt": f"-i {INDEX}/cu128\ntorch==2.7.1"}, "V100 5090 new-driver"),
        ({"requirements.txt": f"--extra-index-url={INDEX}/cu130\ntorch==2.9.1"}, "new-driver"),
        ({"requirements.txt": f"-i {INDEX}/cu118\ntorch"}, "V100 5090 new-driver"),  # The image's stays.
        ({"requirements.txt": f"{INDEX}/torch-2.5.1%2Bcu121-cp311-cp311-linux_x86_64.whl"}, "V100"),
        (
            {
                "requirements.txt": "-e .[a]",
                "pyproject.toml": PROJECT + 'optional-dependencies.a = ["torch<2.8"]',
            },
            "V100",
        ),
        ({"pyproject.toml": PROJECT + 'dependencies = ["torch>=2.11"]'}, "new-driver"),
        ({"pyproject.toml": PROJECT + UV_INDEX}, "V100 5090 new-driver"),
        ({"pyproject.toml": PROJECT, "uv.lock": FORKED_LOCK}, "V100"),
        (
            {
                "pyproject.toml": PROJECT
                + 'dynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies.file = "deps.in"',
                "deps.in": "torch==2.4.1  # old",
            },
            "V100",
        ),
        ({"pyproject.toml": POETRY + 'dependencies.torch = "~2.4.1"'}, "V100"),
        ({"pyproject.toml": POETRY, "poetry.lock": '[[package]]\nname = "torch"\nversion = "2.4.1"'}, "V100"),
        ({"setup.py": "import setuptools; setuptools.setup(install_requires=['torch==2.4.1'])"}, "V100"),
        (
            {"setup.py": "import setuptools", "setup.cfg": "[options]\ninstall_requires =\n  torch<2.8"},
            "V100",
        ),
    ],
)
def test_a_pinned_torch_chooses_the_offers_wherever_it_stands(packed, files, runs_on):
    machines = {"V100": (7.0, 12.8), "5090": (12.0, 12.8), "new-driver": (12.0, 13.0)}
    needs = torch_needs(packed(files).bundle.outline, Settings())
    assert [name for name, machine in machines.items() if needs.runs_on(*machine)] == runs_on.split()


def test_poetrys_tables_become_pips_where_there_is_no_package(packed):
    tables = f"""package-mode = false
        source = [{{ name = "own", url = "{INDEX}" }}]
        [tool.poetry.dependencies]
        python = "^3.10"
        a = "^0.10.2"
        b = {{ version = "1.2.*", extras = ["x"], platform = "linux" }}
        c = {{ git = "{INDEX}/c.git", tag = "v1" }}
        d = {{ version = "*", optional = true }}
        e = "*"
    """
    outline = packed({"pyproject.toml": POETRY + tables}).bundle.outline
    wanted = ["a<0.11,>=0.10.2", 'b[x]==1.2.*; sys_platform == "linux"', f"c @ git+{INDEX}/c.git@v1", "e"]
    assert (outline.dependencies, outline.recipe.package) == (wanted, "no")
    assert outline.recipe.indexes == [f"--extra-index-url {INDEX}"]


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"requirements.txt": "peft\n-i https://me:hunter2@example.org"}, "requirements.txt, line 2"),
        ({"requirements.txt": "-i https://${LOGIN}:hunter2@example.org"}, "requirements.txt, line 1"),
        ({"requirements.txt": "-c a.txt", "a.txt": f"a @ git+https://{'hunter2' * 3}@example.org"}, "a.txt"),
        ({"pyproject.toml": '[[tool.uv.index]]\nurl = "https://me:hunter2@example.org"'}, "pyproject.toml"),
        ({"train.py": '# /// script\n# dependencies = ["a @ https://b:hunter2@c.org"]\n# ///'}, "train.py"),
        (
            {"train.py": '# /// script\n# tool.roundhouse.setup = "curl https://b:hunter2@c.org"\n# ///'},
            "setup",
        ),
    ],
)
def test_a_credential_in_a_url_is_refused_and_not_repeated(packed, files, place):
    with pytest.raises(BadInput, match=f"{place}.*password or token") as refusal:
        packed(files)
    assert "hunter2" not in str(refusal.value)


def test_a_variable_that_pip_would_miss_is_refused(packed):
    outline = packed({"requirements.txt": "-i https://${LOGIN}:${TOKEN}@example.org"}).bundle.outline
    with pytest.raises(BadInput, match="Add TOKEN to env"):
        make_plan(outline, {"env": ["LOGIN=me"]})
    assert make_plan(outline, {"env": ["LOGIN=me", "TOKEN"]}).runs


@pytest.mark.parametrize(
    ("requirements", "cause"),
    [
        ("peft\nnumpy=1.26=py311", "line 2: a node cannot install `numpy=1.26=py311`"),
        ("-e ./absent", "cannot install `./absent`"),
        ("-r requirements.txt", "cannot be read from here"),
        ("-c .pins", r"needs \.pins, which would stay behind"),
    ],
)
def test_what_pip_would_not_find_on_the_node_is_refused(packed, requirements, cause):
    with pytest.raises(BadInput, match=cause):
        packed({"requirements.txt": requirements, ".pins": ""})


def test_a_lone_script_takes_what_its_requirements_name_also_to_a_server(pack, tmp_path):  # noqa: F811
    files = {"code/train.py": "", "code/requirements.txt": "-c ../pins.txt\n-e ../lib", "pins.txt": ""}
    top = write_files(tmp_path / "loose", files | {"lib/setup.py": "", "code/unrelated.txt": ""})
    result = pack(top / "code", "train.py")
    label = Label.model_validate_json(Label.of(result.bundle).model_dump_json())

    assert repack(result.path, label, tmp_path / "again").outline == result.bundle.outline
    with zipfile.ZipFile(tmp_path / "again") as snapshot:
        names = set(snapshot.namelist())
    assert names == {"train.py", "requirements.txt", "_outside/pins.txt", "_outside/lib/setup.py"}
    assert result.bundle.outline.recipe.inputs == sorted(names - {"train.py"})


def test_a_package_beside_the_project_goes_without_what_it_ignores(packed, tmp_path):
    write_files(tmp_path / "lib", {"setup.py": "", ".gitignore": "logins.py", "logins.py": ""})
    result = packed({"requirements.txt": "-e ../lib"})
    assert result.names == {"train.py", "requirements.txt", "_outside/lib/setup.py"}
    assert set(result.left) == {"../lib/logins.py"}
