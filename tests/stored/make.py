"""Stores a small data folder as this version writes it: python -m tests.stored.make NAME.zip

It holds a job's runs, or a script's unfinished run if NAME ends in "-script".
Add one for each release that changes a stored format. Never remake or remove an older one.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.stored.folder import Folder
from tests.support import run_command

HERE = Path(__file__).parent
TRAINING = "--rounds 3 --local-steps 2 --batch-size 8 --lr 0.3 --gpus 0 --eval-every 1 --best loss:min"
METHOD = "--strategy diloco --outer-warmup 1 --sweep hidden=5,7"
SCRIPT = "--nodes 2 --min-nodes 2 --local-steps 10 --gpus 0 --strategy average --max-restarts 0"
ROUTES = ["experiments/1", "experiments/2", "runs/1.2/events", "runs/1.2/metrics", "runs/1.2/output"]
MODELS = ["runs/1.1/model", "runs/1.2/model", "runs/1.2/model?best=true"]
KEPT = ["roundhouse.sqlite3", "files", "runs", "installation"]
ANONYMOUS = """
    DELETE FROM django_session;
    UPDATE scheduler_app_node SET name = 'local (stored)', facts = '{}';
    UPDATE scheduler_app_worker SET node_name = 'local (stored)';
    UPDATE scheduler_app_event SET data = json_replace(data, '$.node', 'local (stored)');
    VACUUM;
"""


def make(stored: Path, scratch: Path) -> None:
    folder = Folder(stored / "home")
    job = shutil.copy(HERE / "job.py", scratch)  # away from git, so that it has no commit
    folder.run("train", job, *TRAINING.split(), *METHOD.split())
    folder.run("train", job, "--detach", "--rounds", 2, "--gpus", 0)
    token = folder.run("token").strip()
    make_anonymous(folder)

    with folder.serving(token) as web:
        answers = {route: web.get(f"/api/{route}").raise_for_status().json() for route in ROUTES}
        for index, route in enumerate(MODELS):
            (stored / f"{index}.safetensors").write_bytes(web.get(f"/api/{route}").raise_for_status().content)
    (stored / "expected.json").write_text(json.dumps({"token": token, "answers": answers, "models": MODELS}))

    unbroken = Folder(scratch / "unbroken")
    longer = [*TRAINING.split(), *METHOD.split()[:-2], "--param", "hidden=7", "--rounds", 6]
    unbroken.run("train", job, *longer, "--output", stored / "after-6-rounds.safetensors")


def make_script(stored: Path, scratch: Path) -> None:
    folder = Folder(stored / "home")
    done = run_command("run", *SCRIPT.split(), shutil.copy(HERE / "script.py", scratch), env=folder.env)
    assert list(folder.home.rglob("*.safetensors")), done.stdout + done.stderr
    make_anonymous(folder)


def make_anonymous(folder: Folder) -> None:
    with closing(sqlite3.connect(folder.home / "roundhouse.sqlite3")) as database:
        database.executescript(ANONYMOUS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch:
        name = Path(sys.argv[1]).stem
        (make_script if name.endswith("-script") else make)(Path(stored), Path(scratch))
        for path in Path(stored, "home").iterdir():
            if path.name not in KEPT:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        print(shutil.make_archive(str(HERE / name), "zip", stored))
