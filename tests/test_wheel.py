"""The wheel, in an environment that has what it declares and nothing else, used away from the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from tests.serving import Server
from tests.support import PATIENCE, ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index"]


def needed_by(distribution, extras=(), found=None):
    """Each installed distribution that it needs, however indirectly, with the extras asked of it."""
    found = {} if found is None else found
    for need in map(Requirement, distribution.requires or []):
        wanted = not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ["", *extras])
        if wanted and (key := (need.name, *sorted(need.extras))) not in found:
            found[key] = metadata.distribution(need.name)
            needed_by(found[key], need.extras, found)
    return found


def files_under(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts)}


@pytest.fixture
def environment(tmp_path):
    """The dependencies are links to ours, which spares installing torch again."""
    folder = tmp_path / "new environment"
    venv.create(folder, symlinks=True)
    subprocess.run([*PIP, "wheel", *OFFLINE, "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", *OFFLINE, wheel], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (ours,) = metadata.distributions(path=[str(packages)])
    for distribution in needed_by(ours).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return folder, packages


def test_the_wheel_trains_an_example_and_serves_its_pages(environment, tmp_path):
    folder, packages = environment
    bundled = {
        Path("bundled", name, path)
        for name in ("jobs", "static", "templates")
        for path in files_under(ROOT / name)
    }
    assert files_under(packages / "dashboard") == files_under(ROOT / "dashboard") | bundled
    assert files_under(packages / "scheduler_app") == files_under(ROOT / "scheduler_app")
    ours = {path.name for path in packages.iterdir() if not (path.is_symlink() or path.suffix)}
    assert ours == {"dashboard", "roundhouse", "scheduler_app"}

    (elsewhere := tmp_path / "elsewhere").mkdir()
    env = {"PATH": os.defpath, "HOME": str(elsewhere), "VAST_URL": os.environ["VAST_URL"]}
    options = {"env": env, "cwd": elsewhere, "text": True, "stdout": subprocess.PIPE}
    version = subprocess.run([folder / "bin/roundhouse", "--version"], **options).stdout
    (installed,) = metadata.distributions(name="roundhouse-train", path=[str(packages)])
    assert version == f"Roundhouse {installed.version}\n"
    train = [folder / "bin/roundhouse", "train", "mnist", "--json"]
    document = json.loads(subprocess.run(train, check=True, timeout=PATIENCE, **options).stdout)
    assert document["runs"][0]["result"]["accuracy"] > 0.8

    with subprocess.Popen([folder / "bin/roundhouse", "serve", "--port", "0"], **options) as process:
        try:
            server = Server.of(process)
            assets = visit(server, ["/", "/submit/", "/runs/1.1/", "/admin/", "/api/docs"])
            assert server.stop() == 0
        finally:
            process.kill()
    for expected in ("/dashboard/css/", "/admin/css/", "/plotly", "/swagger-ui"):
        assert any(expected in asset for asset in assets), expected


def visit(server, pages):
    """Signs in, and fetches the pages and every static file that they name, which it returns."""
    with httpx.Client(
        base_url=server.url, follow_redirects=True, trust_env=False, timeout=PATIENCE
    ) as client:
        client.get(server.link).raise_for_status()
        assets = set()
        for page in pages:
            response = client.get(page).raise_for_status()
            assert response.url.path == page
            assets |= set(re.findall(r'"(/static/[^"]+)"', response.text))
        for asset in assets:
            client.get(asset).raise_for_status()
    return assets
