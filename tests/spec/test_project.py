"""What goes along with a script or a command, what stays behind, and what is said of that."""

import os
import stat
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from scheduler_app.errors import BadInput
from scheduler_app.spec import archive, script_bundle
from scheduler_app.spec.bundle import Bundle, Label
from scheduler_app.spec.contents import Layout, Reason, summary_of
from scheduler_app.spec.data import as_setting, laid_over, located
from scheduler_app.spec.project import COMMAND
from scheduler_app.spec.repacking import repack
from scheduler_app.spec.sources import packed, requested
from tests.folders import write_files

PYPROJECT = '[project]\nname = "pkg"\ndependencies = ["humanize"]\n'
KEY_HEADING = "-----BEGIN PRIVATE KEY-----"
KEY = f"{KEY_HEADING}\n{'A' * 64}"


@dataclass
class Packed:
    bundle: Bundle
    path: Path

    @property
    def names(self):
        with zipfile.ZipFile(self.path) as snapshot:
            return set(snapshot.namelist())

    @property
    def left(self):
        return {left.path: left.why for left in self.bundle.outline.contents.left_behind}


@pytest.fixture
def pack(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_files(tmp_path / "home", {".profile": ""})))
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def pack(start, source=None, args=(), **wishes):
        """Without a source it is a command."""
        monkeypatch.chdir(start)
        entry = None if source else COMMAND
        target = tmp_path / "snapshot.zip"
        return Packed(packed(Path(source or "."), args, target, entry=entry, **wishes), target)

    return pack


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("has_git", [True, False])
def test_a_project_goes_without_what_is_private_ignored_or_data(pack, tmp_path, has_git):
    going = {
        "pyproject.toml": "",
        "run.sh": "",
        "code/train.py": "",
        "code/old.py": "print 1",
        "keep.log": "",
    }
    going |= {"code/heading.py": f"HEADING = '{KEY_HEADING}'", "code/deep/a.txt": ""}
    staying = {".env": "", "env/pyvenv.cfg": "", "out/model.pt": "", "code/a.log": "", "corpus/a.txt": ""}
    staying |= {"account.json": f'{{"private_key": "{KEY_HEADING}\\n{"A" * 64}"}}', "code/deep/b.csv": ""}
    rules = {".gitignore": "out/\n*.log\n!keep.log\n!\n/saves/\n", "code/deep/.gitignore": "*.csv"}
    top = write_files(
        tmp_path / "project", going | staying | rules | {"empty/.gitkeep": "", "saves/.gitkeep": ""}
    )
    write_files(tmp_path / "elsewhere", {"secret.txt": "hunter2"})
    (top / "run.sh").chmod(0o700)
    (top / "code" / "inside").symlink_to(top / "run.sh")
    (top / "outward").symlink_to("../elsewhere")
    (top / "outward.txt").symlink_to(tmp_path / "elsewhere" / "secret.txt")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "deploy"], cwd=top, check=True)
    if has_git:
        git(top, "init")

    result = pack(top / "code", "train.py", data={"corpus": str(top / "corpus")})

    assert result.names == {*going, "deploy.pub", "code/inside", "empty/", "saves/"}
    assert result.left == {
        **dict.fromkeys(["outward", "outward.txt"], Reason.LINK),
        **dict.fromkeys(["deploy", "account.json"], Reason.KEY),
        **dict.fromkeys(["out", "code/a.log", "code/deep/b.csv"], Reason.IGNORED),
        ".env": Reason.HIDDEN,
        "env": Reason.ENVIRONMENT,
    }
    with zipfile.ZipFile(result.path) as snapshot:
        assert snapshot.getinfo("run.sh").external_attr >> 16 & 0o777 == 0o755
        assert stat.S_ISLNK(snapshot.getinfo("code/inside").external_attr >> 16)
        assert snapshot.read("code/inside") == b"../run.sh"
    outline = result.bundle.outline
    assert (result.bundle.entry, outline.layout.start, outline.layout.package) == ("train.py", "code", ".")
    summary = summary_of(outline.contents, outline.layout)
    assert summary["Goes along"].startswith("project/ (8 files, ")
    assert "../out/, a.log, deep/b.csv (ignored by git); ../.env (hidden)" in summary["Stays behind"]

    assert repack(result.path, Label.of(result.bundle), tmp_path / "again.zip") == result.bundle
    assert (tmp_path / "again.zip").read_bytes() == result.path.read_bytes()


def test_git_decides_also_in_repositories_within(pack, tmp_path):
    files = {
        "a.py": "",
        "kept.log": "",
        "deleted.py": "",
        "scratch/try.py": "import mine",
        "scratch/mine.py": "",
    }
    files |= {".gitignore": "*.log\nscratch/\n", "lib/b.log": "", "lib/b.bin": "", "lib/.gitignore": "*.bin"}
    top = write_files(tmp_path / "project", files)
    git(top, "init")
    git(top, "add", "--force", "kept.log", "deleted.py")
    git(top / "lib", "init")
    (top / "deleted.py").unlink()

    assert pack(top).names == {"a.py", "kept.log", "lib/b.log"}
    # What the project ignores is no part of it.
    assert pack(top / "scratch").names == {"try.py", "mine.py"}
    assert pack(top, "scratch/try.py").names == {"scratch/try.py", "scratch/mine.py"}


def test_a_home_folder_is_no_project_even_with_a_repository(pack, tmp_path):
    files = {".gitignore": "*", "Documents/tax.txt": "", "train.py": "print('Documents')", "work/a.py": ""}
    home = write_files(
        tmp_path / "home", files | {"work/b.txt": "", "real/pyproject.toml": "", "real/a.py": ""}
    )
    git(home, "init")

    alone = pack(home, "train.py", ["--out", ".", "../home"])
    assert (alone.names, alone.left) == ({"train.py"}, {".": Reason.UNNAMED})
    assert pack(home / "work", "a.py").names == {"a.py"}
    assert pack(home, "real/a.py").names == {"real/a.py", "real/pyproject.toml"}
    for start, source in ((home, None), (tmp_path, None), (home, ".")):
        with pytest.raises(BadInput, match="a folder of its own"):
            pack(start, source)


def test_outside_a_project_what_is_imported_or_named_goes(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(script_bundle, "MAX_BYTES_BY_CODE", 100)
    script = "import os, helper\nos.path.join('weights', name), 'large', '.env', 'key.pem'"
    going = {"train.py": script, "helper.py": "", "weights/start.json": "", "images/a.png": "x" * 200}
    staying = {"other.py": "", "large/a.bin": "x" * 200, ".env": "", "key.pem": KEY, "weights/.token": ""}
    top = write_files(tmp_path / "loose", going | staying | {"checkpoints/.gitkeep": ""})
    write_files(tmp_path / "beside", {"a.txt": ""})

    result = pack(top, "train.py", ["--images=images", "../beside"])

    assert result.names == {*going, "checkpoints/", "_outside/beside/a.txt"}
    assert result.left == {
        "large": Reason.LARGE,
        "key.pem": Reason.KEY,
        "other.py": Reason.UNNAMED,
        ".env": Reason.HIDDEN,
        "weights/.token": Reason.HIDDEN,
    }


def test_include_and_arguments_bring_what_would_stay(pack, tmp_path):
    header = "# /// script\n# [tool.roundhouse]\n# include = '.settings'\n# ///\n"
    going = {"train.py": header, "pyproject.toml": "", ".settings": "", "a.ckpt": "", "named.pem": KEY}
    going |= {"data/a.txt": "", "conf/a.yaml": "", "run.yaml": "script: train.py\ninclude: '*.ckpt'\n"}
    staying = {".gitignore": "*.ckpt\ndata\nconf", "conf/.env": "", "conf/key.pem": KEY, "data/.env": ""}
    top = write_files(tmp_path / "project", going | staying)

    with requested(top / "run.yaml", {"include": ["conf/*", "named.pem"]}) as request:
        result = pack(top, "train.py", ["data"], include=request.include)
        given = request.settings(result.bundle.outline)

    assert result.names == set(going)
    assert given["include"] == [".settings", "*.ckpt", "conf/*", "named.pem"]
    for pattern in ("..", "../home/.profile", "/etc/passwd", "."):
        with pytest.raises(BadInput, match="inside the job's folder"):
            pack(top, include=[pattern])


def test_a_file_of_secrets_goes_only_if_include_names_it(pack, tmp_path):
    going = {"conf/a.yaml": "", "conf/secrets.py": "", "tokens.txt": "", "paths.env": ""}
    staying = {"prod.env": "", "kaggle.json": "", "hf_token": "", "conf/local/credentials.yml": ""}
    top = write_files(tmp_path / "project", going | staying | {".gitignore": "local/"})

    result = pack(top, args=["--config-dir", "conf"], include=["paths.env", "*.json"])

    assert result.names == {*going, "conf/local/"}
    assert result.left == dict.fromkeys(staying, Reason.SECRET)
    assert result.bundle.outline.contents.asked_for == ["conf"]


def test_the_mark_of_a_projects_top_goes_although_it_is_hidden(pack, tmp_path):
    top = write_files(tmp_path / "project", {".project-root": "# Do not delete.", ".here/token": ""})
    assert pack(top).names == {".project-root"}


def test_python_path_is_kept_in_the_project_and_copied_from_elsewhere(pack, tmp_path, monkeypatch):
    top = write_files(
        tmp_path / "project", {"pyproject.toml": "", "a.py": "import own", "src/own.py": "import far"}
    )
    library = write_files(tmp_path / "library", {"far.py": "", "unused.py": ""})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["src", str(library)]))
    result = pack(top, "a.py")
    assert result.names == {"pyproject.toml", "a.py", "src/own.py", "far.py"}
    assert result.bundle.outline.layout.python_path == ["src"]


@pytest.mark.parametrize(
    ("limit", "value", "largest"),
    [
        ("MAX_BYTES", 1000, r"are data \(9 files, 1.8KB\), a.bin"),
        ("MAX_FILES", 5, r"so far are data \(5 files"),
    ],
)
def test_too_much_is_refused_with_the_largest_entries(pack, tmp_path, monkeypatch, limit, value, largest):
    monkeypatch.setattr(archive, limit, value)
    files = {f"data/{number}": "x" * 200 for number in range(9)} | {"a.bin": "x" * 300}
    with pytest.raises(BadInput, match=f"{largest}.*--data"):
        pack(write_files(tmp_path / "project", files))


def test_a_crowd_of_ignored_files_is_one_entry(pack, tmp_path):
    files = {f"data/{number}.png": "" for number in range(150)} | {".gitignore": "*.png", "data/README": ""}
    assert pack(write_files(tmp_path / "project", files)).left == {"data": Reason.IGNORED}


def test_a_zips_links_stay_inside(pack, tmp_path):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as upload:
        upload.writestr("train.py", "")
        for name, target in {"out": "..", "absolute": "/etc/passwd", "here": ".", "same": "train.py"}.items():
            link = zipfile.ZipInfo(name)
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            upload.writestr(link, target)
        upload.writestr("here/a.txt", "")
    assert pack(tmp_path, "code.zip", uploaded=True).names == {"train.py", "same", "here/a.txt"}


def test_data_above_the_working_folder_keeps_its_path():
    places = located(["../data"], Path("/project/code"), Path("/project/code"))
    assert places == {"../data": "/project/data"} == located(as_setting(places), Path())
    assert laid_over({"data": "/header's", "other": "/other"}, places) == places | {"other": "/other"}
    names = ["../data", "../../data", "../../../../data", "../../job"]
    in_snapshot = ["data", "_outside/data", "code/data", "code/job"]
    assert list(map(Layout(start="code").place_of_data, names)) == in_snapshot


@pytest.mark.parametrize("source", [None, "train.py"])
@pytest.mark.parametrize(
    ("files", "dependencies"),
    [
        ({"pyproject.toml": PYPROJECT}, ["humanize"]),
        ({"pyproject.toml": "[tool.ruff]\n"}, []),
        ({"pyproject.toml": PYPROJECT, "requirements.txt": "peft>=0.10"}, ["peft>=0.10"]),
        ({"pyproject.toml": "", "requirements.txt": "peft", "code/requirements.txt": "timm"}, ["timm"]),
    ],
)
def test_the_nearest_requirements_win_over_pyproject(pack, tmp_path, source, files, dependencies):
    top = write_files(tmp_path / "project", files | {"code/train.py": ""})
    assert pack(top / "code", source).bundle.outline.dependencies == dependencies


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[project", "is not TOML"),
        ('[project]\ndependencies = "peft"', "write .project."),
        ("[project]\ndependencies = [3]", "cannot install `3`"),
    ],
)
def test_a_pyproject_that_gives_no_dependencies_is_refused(pack, tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        pack(write_files(tmp_path / "project", {"pyproject.toml": text}))
