"""A value that changes nothing is warned of, and is not listed as if it had been used."""

import pytest

from dashboard.forms import SubmitForm
from scheduler_app import actions
from scheduler_app.actions.submission import warnings_of
from scheduler_app.models import Job
from scheduler_app.spec.outline import read_outline
from scheduler_app.spec.plan import make_plan
from tests.commands.conftest import command  # noqa: F401 (a fixture)

MODEL = "def make_model(hidden=8): return Net(hidden)\n"
PLAIN = MODEL + "def make_data(): return Digits()\n"
OWN_RATE = PLAIN + "def make_optimizer(model{}): return Adam(model.parameters(), lr=1e-3)\n"
LOADER = MODEL + "def make_data():\n loader = data.DataLoader(Digits(), batch_size=4)\n return loader\n"
IGNORES_BOTH = LOADER + "def make_optimizer(model): return Adam(model.parameters())\n"
TWO_DEFAULTS = MODEL + "def make_data(hidden=32): return Digits(hidden)\n"


def outline_of(source):
    return read_outline("job.py", {"job.py": source.encode()}.get)


@pytest.mark.parametrize(
    ("source", "given", "start"),
    [
        (OWN_RATE.format(""), {"lr": "0.01"}, "lr has no effect: make_optimizer sets its own"),
        (OWN_RATE.format(", lr"), {"sweep": {"lr": "1,2"}}, "The sweep of lr compares nothing"),
        ("# /// script\n# tool.roundhouse.lr = 1\n# ///\n" + OWN_RATE.format(""), {}, "lr has no effect"),
        (LOADER, {"Batch-Size": 8}, "batch-size has no effect: make_data makes its own"),
        (MODEL + "def make_data(): yield 1", {"loader_workers": 2}, "loader-workers has no effect"),
        (PLAIN + "def prepare(a_b=1): ...", {"params": {"a_b": 2}}, "a_b has no effect: prepare takes it"),
        (PLAIN, {"eval_every": 2}, "eval-every has no effect: the job has no evaluate"),
        (PLAIN, {"outer_lr": 1, "outer_momentum": 0}, "outer-lr, outer-momentum have no effect"),
        (
            PLAIN,
            {"strategy": "diloco", "rounds": 4, "outer_warmup": 4},
            "strategy has no effect: DiLoCo would start only",
        ),
        (PLAIN, {"steps": 50, "rounds": 9}, "rounds has no effect: steps sets"),
        (PLAIN, {"local_steps": 5, "round_seconds": 9}, "local-steps has no effect"),
        (PLAIN, {"gpu_type": "H100"}, "gpu-type has no effect: the backend local rents nothing"),
        (PLAIN, {"concurrency": 4}, "concurrency has no effect"),
        (
            MODEL + "def make_data(seed=1): return Digits(seed)\ndef evaluate(seed=2): return score(seed)",
            {},
            "The default seed=2 of evaluate has no effect",
        ),
        (PLAIN + "def make_optimizer(lr=RATE * 2): return Adam(lr)", {}, "The default lr=RATE * 2 has no"),
    ],
    ids=range(15),
)
def test_a_value_without_effect_is_warned_of(source, given, start):
    [warning] = make_plan(outline_of(source), given).warnings
    assert warning.startswith(start)


@pytest.mark.parametrize(
    ("source", "given"),
    [
        (IGNORES_BOTH, {}),
        (PLAIN, {"lr": 1, "batch_size": 8, "loader_workers": 2, "seed": 3, "params": {"hidden": 2}}),
        (PLAIN + "def make_optimizer(model, lr): return Adam(**locals())", {"lr": 1}),
        (PLAIN + "make_optimizer = partial(build, decay=1)", {"lr": 1}),
        (MODEL + "def make_data(batch_size): return DataLoader(Digits(), batch_size)", {"batch_size": 8}),
        (MODEL + "def make_data(): return [1, 2]\ncollate = Padder()", {"batch_size": 8}),
        (MODEL + "def make_data():\n def rows(): yield 1\n return Table(rows())", {"batch_size": 8}),
        (PLAIN + "def prepare(image=1): fetch(image)", {"sweep": {"image": "1,2"}}),
        (PLAIN, {"outer_lr": 1, "sweep": {"strategy": "average,diloco"}}),
        ("# /// script\n# tool.roundhouse.budget = 5\n# ///\n" + PLAIN, {}),
        (IGNORES_BOTH, make_plan(outline_of(IGNORES_BOTH), {}).settings.model_dump()),  # as a schedule does
    ],
    ids=range(11),
)
def test_a_value_that_may_count_is_not(source, given):
    assert make_plan(outline_of(source), given).warnings == []


def test_each_functions_own_default_is_listed_until_one_value_is_given():
    outline = outline_of(TWO_DEFAULTS)
    assert make_plan(outline, {}).runs[0].params == {"hidden": 8, "make_data.hidden": 32}
    form = SubmitForm(outline, ["local"], None, {"params.hidden": "8"})
    assert "8 in make_model and 32 in make_data" in form["params.hidden"].help_text
    assert form.is_valid()
    assert make_plan(outline, form.given()).runs[0].params == {"hidden": 8}


@pytest.mark.django_db(transaction=True)
def test_the_command_warns_and_the_page_marks_the_value(command, tmp_path, admin_client):  # noqa: F811
    (tmp_path / "job.py").write_text(IGNORES_BOTH)
    done = command("train", "job.py", "--lr", 0.5, "--batch-size", 8, "--detach", "--json")
    assert "lr has no effect" in done.err and "batch-size has no effect" in done.err
    assert "lr has no effect" in command("logs", done.document["id"]).out
    assert "0.5 (no effect)" in admin_client.get(f"/runs/{done.document['id']}.1/").text


@pytest.mark.django_db
def test_a_job_that_an_earlier_version_stored_is_read_anew(tmp_path):
    (tmp_path / "job.py").write_text(IGNORES_BOTH)
    old = actions.snapshot(tmp_path / "job.py")
    Job.objects.update(declared={"functions": old.outline.functions})
    experiment = actions.submit(actions.snapshot(tmp_path / "job.py"), {"lr": 0.5})
    assert experiment.job == old and len(warnings_of(experiment)) == 1
