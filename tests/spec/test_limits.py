"""Every limit on what is submitted, at its real size, against a `train` with little memory and CPU time."""

import json
import os
import struct
import subprocess
import sys
import zipfile

import pytest

from tests import services
from tests.support import ROOT

JOB = "def make_model(extra=None): ...\ndef make_data(): ...\n"
# CPU time, unlike the clock, is the same on a loaded machine. Past it, SIGPROF ends the process.
CAPPED = """
import contextlib, io, json, resource, signal, sys
import psutil
from dashboard.manage import main

def train(*arguments):
    sys.argv = ["roundhouse", "train", *arguments, "--detach"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main()
        except SystemExit as exit:
            return exit.code, said.getvalue()
    return 0, said.getvalue()

train("absent.py")  # makes the database, and imports everything
cap = psutil.Process().memory_info().vms + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for line in sys.stdin:
    signal.setitimer(signal.ITIMER_PROF, 20)
    print(json.dumps(train(line.strip())), flush=True)
"""

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="macOS does not cap memory")]


@pytest.fixture(scope="module")
def capped_train(tmp_path_factory):
    environment = os.environ | services.NONE
    environment["ROUNDHOUSE_HOME"] = str(tmp_path_factory.mktemp("home"))
    environment["DJANGO_SETTINGS_MODULE"] = "dashboard.settings"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CAPPED], cwd=ROOT, env=environment, **pipes) as process:

        def train(path):
            print(path, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, f"train ended with {process.wait()}"
            return json.loads(answer)

        yield train


def zipped(members, method=zipfile.ZIP_DEFLATED):
    def make(folder):
        with zipfile.ZipFile(folder / "job.zip", "w", method) as archive:
            for name, content in ({"job.py": JOB} | members).items():
                archive.writestr(name, content)
        return folder / "job.zip"

    return make


def zip_that_declares(size, content):
    def make(folder):
        path = zipped({"zeros": content})(folder)
        raw = bytearray(path.read_bytes())
        struct.pack_into("<L", raw, raw.rindex(b"PK\1\2") + 24, size)
        path.write_bytes(raw)
        return path

    return make


def zip_of_a_million_members(folder):
    raw = zipped({})(folder).read_bytes()
    start, end = raw.index(b"PK\1\2"), raw.index(b"PK\5\6")
    listing = raw[start:end] * 1_000_000
    ending = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, len(listing), start, 0)
    (folder / "job.zip").write_bytes(raw[:start] + listing + ending)
    return folder / "job.zip"


def sparse(name, target=""):
    def make(folder):
        with (folder / name).open("ab") as file:
            file.truncate((2 << 30) + 1)
        return folder / target

    return make


def folder_of_many_files(folder):
    (folder / "some").mkdir()
    for number in range(230):
        (folder / "some" / str(number)).touch()
        (folder / f"link-{number}").symlink_to("some")
    return folder


def written(name, text):
    def make(folder):
        (folder / name).write_text(text)
        return folder / name

    return make


def experiment(*lines):
    return written("exp.yaml", "\n".join(["job: job.py", *lines]))


def swept(low, high, step, name="lr"):
    return f"  {name}: {{range: {{min: {low}, max: {high}, step: {step}}}}}"


ALIASES = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))]
CASES = {
    "folder of 2 GiB": (sparse("data"), "limit of 2 GiB"),
    "folder of many files": (folder_of_many_files, "limit of 50,000 files"),
    "huge main file": (sparse("job.py"), "limit of 1 MiB for a job's main file"),
    "huge modules": (
        zipped(
            {"job.py": "from m0 import *"}
            | {f"m{n}.py": f"from m{n + 1} import *#{'-' * 10**6}" for n in range(3)}
        ),
        "limit of 2 MiB",
    ),
    "long expression": (written("job.py", JOB + f"def evaluate(x={'1+' * 900}1): ..."), "nested too deeply"),
    "many headers": (written("job.py", "# /// script\n" * 50_000 + JOB), "line 2: a second header"),
    "zip of 2 GiB": (zip_that_declares((2 << 30) + 1, ""), "limit of 2 GiB"),
    "zip that lies": (zip_that_declares(10, bytes(1 << 20)), "cannot be unpacked"),
    "zip of many files": (zipped(dict.fromkeys(map(str, range(50_000)), ""), 0), "limit of 50,000 files"),
    "zip of a million files": (zip_of_a_million_members, "limit of 50,000 files"),
    "zip by bzip2": (zipped({}, zipfile.ZIP_BZIP2), "not compressed with Deflate"),
    "zip that climbs": (zipped({"a/../../escape": ""}), "outside its folder"),
    "zip that climbs on Windows": (zipped({"..\\escape": ""}), "outside its folder"),
    "zip with a drive": (zipped({"C:\\escape": ""}), "outside its folder"),
    "zip of deep folders": (zipped({"a/" * 1500 + "b": ""}), "limit of 100 folders deep"),
    "huge settings": (sparse("exp.yaml", "exp.yaml"), "limit of 1 MiB for a settings file"),
    "deep settings": (experiment("name: " + "[" * 500_000), "limit of 32 levels"),
    "aliases": (experiment(*ALIASES), "limit of 100,000 values"),
    "tiny step": (experiment("sweep:", swept(0, 1, "1e-300")), "limit of 10,000 runs"),
    "step below any float": (experiment("sweep:", swept(0, 1, "1e-9999999")), "limit of 10,000 runs"),
    "wide grid": (experiment("sweep:", swept(1, 9999, 1), swept(1, 9999, 1, "seed")), "limit of 10,000 runs"),
    "heavy runs": (
        experiment("params:", f"  extra: {'x' * 100_000}", "sweep:", swept(1, 9999, 1)),
        "limit of 100 MiB",
    ),
    "workers": (experiment("nodes: 257"), "less than or equal to 256"),
    "swept workers": (experiment("sweep:", "  nodes: [2, 1000000000]"), "less than or equal to 256"),
    "long amount": (experiment(f"mem: {'1' * 100_000}!", f"budget: {'1' * 100_000}!"), "mem cannot be 111"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_limit_is_named_before_memory_or_time_runs_out(capped_train, tmp_path, case):
    make, words = CASES[case]
    (tmp_path / "job.py").write_text(JOB)

    status, said = capped_train(make(tmp_path))

    assert status == 2 and words in said, said


def test_links_and_imports_that_go_in_circles_are_followed_once(capped_train, tmp_path):
    everything = "".join(f"from m{number} import *\n" for number in range(20))
    for number in range(20):
        (tmp_path / f"m{number}.py").write_text(everything)
        (tmp_path / f"loop{number}").symlink_to(".")
    (tmp_path / "job.py").write_text(JOB + everything)

    assert capped_train(tmp_path)[0] == 0
