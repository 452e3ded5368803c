"""What any release stored opens, whole, in this version. make.py writes the archives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from tests.stored.folder import Folder

ARCHIVES = ["1.zip", "2.zip", "3.zip", "4.zip", "5.zip"]


def kept(then, now):
    """`now` without the keys that were added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: kept(then[key], now[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(kept, then, now))
    return now


@pytest.fixture(params=ARCHIVES)
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    return tmp_path


def test_its_records_models_and_pages_open(stored):
    assert_opens_whole(stored)


def assert_opens_whole(stored, database_url=""):
    expected = json.loads((stored / "expected.json").read_text())

    with Folder(stored / "home", database_url).serving(expected["token"]) as web:
        for route, then in expected["answers"].items():
            assert kept(then, web.get(f"/api/{route}").json()) == then
        for index, route in enumerate(expected["models"]):
            then = load_file(stored / f"{index}.safetensors")
            torch.testing.assert_close(load(web.get(f"/api/{route}").content), then, rtol=0, atol=0)
        for page in ("/", "/experiments/1/", "/runs/1.2/", "/runs/2.1/", "/nodes/", "/history/"):
            assert web.get(page).status_code == 200, page
        compared, *_ = web.get("/api/compare?runs=1.2,2.1&metric=train/loss&level=99").json()["runs"]
        assert compared["reached"]["steps"] > 0 and compared["reached"]["training_seconds"] > 0


def test_a_run_resumes_as_if_it_had_never_stopped(stored):
    model = stored / "resumed.safetensors"

    said = Folder(stored / "home").run("resume", "1.2", "--rounds", 6, "--output", model, "--json")

    run = json.loads(said)["runs"][1]
    assert [merged["number"] for merged in run["rounds"]] == list(range(6))
    assert run["account"]["bytes"]["updates"] == sum(merged["pulled_bytes"] for merged in run["rounds"])
    torch.testing.assert_close(load_file(model), load_file(stored / "after-6-rounds.safetensors"))


@pytest.mark.parametrize("archive", ["2-script.zip", "3-script.zip"])
def test_a_script_goes_on_in_the_middle_of_its_epoch_with_each_row_once(archive, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(archive), tmp_path)
    then = Path(__file__).with_name("script.py").read_text()
    script, model = tmp_path / "script.py", tmp_path / "model.safetensors"
    script.write_text(then.replace("range(3)", "run.epochs(3)").replace("= True", "= False"))

    Folder(tmp_path / "home").run("resume", "1", "--job", script, "--output", model)

    # The mean of two workers, of which one has trained on the row.
    assert load_file(model)["rows"].tolist() == [[rate / 2] * 60 for rate in (1, 2, 4)]
