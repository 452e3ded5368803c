"""The tutorial's commands and the manual's examples, as they are printed there."""

import os
import re
import shlex
import textwrap
from collections import defaultdict

import pytest
import safetensors.torch
from django.core.management import get_commands, load_command_class

from scheduler_app.backends.ssh.listing import read_listing
from scheduler_app.management.flags import given_settings
from scheduler_app.models import Experiment, MetricSummary
from scheduler_app.spec.header import read_header
from scheduler_app.spec.settings import Settings
from tests.commands.conftest import command  # noqa: F401 (a fixture)
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
README, TUTORIAL = PAGES[0], ROOT / "docs/tutorial.md"
JOBS = ROOT / "docs/jobs.md"


def blocks(page, language):
    return re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", (ROOT / page).read_text())


def commands(page):
    """The arguments of each of our commands in the page's shell blocks."""
    shell = "".join(map(textwrap.dedent, blocks(page, "sh"))).replace("\\\n", " ")
    lines = re.findall(r"(?m)^(?:\w+=\S+ )*(?:roundhouse|python manage\.py) ([^>|&\n]*)", shell)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.django_db(transaction=True)
def test_the_tutorial(command, tmp_path, monkeypatch, vast):  # noqa: F811
    [program] = blocks(TUTORIAL, "python")
    folder = tmp_path / "own"
    folder.mkdir()
    (folder / "train.py").write_text(program)
    monkeypatch.chdir(folder)
    ids = {}  # the tutorial's, and this database's
    printed = defaultdict(list)
    for words in commands(TUTORIAL):
        if words[0] == "standin":  # the fixture is one. Its scratch folder would count from 1 again
            ids.clear()
            continue
        if words[0] == "export":
            words[1] = ids[words[1]]
        elif words[0] == "compare":
            words[1:] = [ids[word] for word in words[1:]]
        elif words[0] == "run":
            words[1:1] = ["--cpus", "1"]  # on a loaded machine, torch's threads wait for each other
            if printed["run"]:  # torchrun has each worker import torch twice, so only the first run takes it
                assert words[-3:] == ["--", "torchrun", "train.py"]
                words[-3:] = ["train.py"]
        done = command(*words)
        assert done.status == 0, (words, done)
        printed[words[0]].append(done.out)
        if words[0] == "run":
            ids[str(len(ids) + 1)] = Experiment.objects.latest("pk").pk

    runs = [experiment.runs.get() for experiment in Experiment.objects.order_by("pk")]
    places = [(run.settings["backend"], run.settings["nodes"]) for run in runs]
    assert places == [("local", 1), ("local", 2), ("vast", 1), ("vast", 2)]
    assert all(MetricSummary.objects.get(run=run, name="train/loss").last < 0.3 for run in runs)
    assert (tmp_path / "results/model.pt").exists() and "vast" not in printed["nodes"][0]
    local, rented = printed["compare"]
    verdict = r"\(2 workers\): (as soon|[\d.,]+ times (sooner|later))"
    assert re.search(rf"{verdict}\.", local), local
    assert re.search(rf"{verdict}, for [\d.,]+ times the money", rented), rented


@pytest.mark.django_db(transaction=True)
def test_the_first_job_trains_and_its_model_loads(command, tmp_path):  # noqa: F811
    job, _, loading = blocks(JOBS, "python")
    (tmp_path / "job.py").write_text(job)
    [words] = commands(JOBS)
    assert command(*words, "--cpus", "1").status == 0

    exec(job + loading, names := {"safetensors": safetensors})
    inputs, targets = names["make_data"]().tensors
    assert (names["model"](inputs).argmax(1) == targets).float().mean() > 0.9


def test_every_message_in_troubleshooting_is_one_that_we_give():
    files = (path for package in ("scheduler_app", "roundhouse") for path in (ROOT / package).rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in files))
    messages = re.findall(r"(?m)^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert messages and [message for message in messages if message not in source] == []


def test_the_index_leads_to_every_page():
    index = (ROOT / "docs/README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.name}" not in index] == ["README.md"]


def test_the_readmes_scripts_can_be_run():
    scripts = re.findall(r"scripts/\w+", "".join(blocks(README, "sh")))
    assert scripts and all(os.access(ROOT / script, os.X_OK) for script in scripts)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_in_the_manual_is_accepted(page):
    for name, *arguments in commands(page):
        parser = load_command_class(get_commands()[name], name).create_parser("roundhouse", name)
        ours = arguments[: arguments.index("--")] if "--" in arguments else arguments  # not a script's
        options = vars(parser.parse_args(ours))
        if name in ("train", "run", "resume", "set", "offers"):
            Settings.parse(given_settings(options), partial=name != "train")


def test_the_manuals_files_are_read_as_it_says(command, tmp_path):  # noqa: F811
    (tmp_path / "search.yaml").write_text(blocks("docs/sweeps.md", "yaml")[0])
    assert command("train", "search.yaml", "--detach").status == 0
    assert Experiment.objects.get().runs.count() == 12

    header = read_header("job.py", blocks(JOBS, "python")[1])
    assert header.dependencies and header.settings.keys() > {"include"}

    [table] = blocks("docs/machines.md", "csv")
    listing = read_listing(table.encode(), "lab.csv")
    assert (len(listing.entries), listing.unread) == (table.count("\n") - 1, [])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
