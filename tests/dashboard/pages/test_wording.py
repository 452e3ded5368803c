"""Where a page has a control, it names that and not a command."""

import html
import re

import pytest

from scheduler_app.errors import GIVE_PYTHON, Advice, BadInput
from scheduler_app.models import Node
from scheduler_app.reports.text.page_wording import for_page
from scheduler_app.worker.resources import machine_facts
from tests.conftest import TINY_JOB
from tests.dashboard.pages.test_submit import form_for
from tests.reports.stored import store_run
from tests.support import ROOT


def read(reply):
    return html.unescape(reply.text)


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("It is gone. Continue it with `resume 4.1`.", "It is gone. Press Resume to continue it."),
        ("Continue with a higher total: `resume 4.1 --budget USD`.", "Resume it with a higher total budget."),
        ("No login to box. `nodes check box` says more.", "The Nodes page tells staff more."),
    ],
)
def test_a_runs_page_rewords_its_stored_messages(staff, stored, shown):
    run = store_run(state="FAILED", message=stored)
    run.workers.create(rank=0, state="FAILED", reason="unreachable", message=stored)
    page = read(staff.get(f"/runs/{run}/"))
    assert shown in page and stored not in page


def test_a_refused_resume_speaks_of_its_field(staff):
    run = store_run(settings={"rounds": 3})
    assert "such as 6 rounds." in read(staff.post(f"/runs/{run}/resume/", follow=True))


@pytest.mark.parametrize("path", ["/nodes/", "/admin/scheduler_app/node/"])
def test_a_nodes_problem_points_to_the_admin(staff, path):
    Node.objects.create(name="a", problem="If it was reinstalled, run `nodes check NAME --forget-host-key`.")
    Node.objects.create(name="b", problem="Install one there, or give its path with --python.")
    page = read(staff.get(path))
    assert "forget its host keys under Admin → Nodes" in page and "in the node's Python field" in page
    assert "--python" not in page and "nodes check" not in page


def test_all_that_nodes_say_of_the_python_flag_is_reworded():
    files = ("worker/boot/loader.py", "backends/ssh/pythons.py")
    source = "".join((ROOT / "scheduler_app" / name).read_text() for name in files)
    said = [str(GIVE_PYTHON), *re.findall(r".*--python.*", source)]
    assert len(said) >= 2 and "--python" not in for_page("\n".join(said))


def test_a_node_without_torch_points_to_the_admin(staff):
    facts = machine_facts() | {"torch": None}
    Node.objects.create(name="a", facts=facts)
    page = read(staff.get("/admin/scheduler_app/node/"))
    assert "unless the node's Python field in the admin names" in page and "--python" not in page


def test_a_refusal_is_reworded_by_its_advice_and_not_by_its_words():
    advice = Advice("pass --seed", "fill in the seed")
    assert for_page(BadInput(f"No seed, so {advice}.", advice=advice)) == "No seed, so fill in the seed."
    quoted = "name cannot be such as --budget 5 `status --all` lists them."
    assert for_page(BadInput(quoted)) == quoted


def test_the_form_asks_for_a_budget_without_naming_a_flag(staff):
    url, fields = form_for(staff, TINY_JOB)
    page = read(staff.post(url, fields | {"backend": "vast"}))
    assert "Set one in USD, such as 5." in page
