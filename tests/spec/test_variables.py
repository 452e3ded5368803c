"""`env NAME=VALUE`, from each place where it can be given."""

import pytest

from dashboard.forms import SubmitForm
from scheduler_app import actions
from scheduler_app.actions.secrets import secrets_for
from scheduler_app.errors import BadInput
from scheduler_app.management.commands.train import submit
from scheduler_app.spec.outline import Outline
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.settings import Settings

JOB = "def make_model(): ...\ndef make_data(): ...\n"
WITH_HEADER = Outline(settings={"env": {"MODE": "slow", "DEBUG": True, "OLD_TOKEN": None}})


def test_values_are_kept_as_typed_and_bare_names_are_secrets():
    plain = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "", "CARDS": "0,1", "FLAGS": "--a=1 --b=2 "}
    settings = Settings.parse({"env": ["HF_TOKEN", "SPACED = 1", *map("=".join, plain.items())]})
    assert (settings.variables, settings.secret_names) == (plain | {"SPACED": "1"}, ["HF_TOKEN"])
    assert Settings.parse(settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        *(
            ([f"{name}=hunter2"], f"{name} looks like a secret")
            for name in ("HF_TOKEN", "wandb_api_key", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB_PASS2")
        ),
        (["STORE=postgres://me:hunter2@db/x"], "STORE looks like a secret"),
        (["MODE=1, HF_TOKEN=hunter2"], "Give each on its own"),
        (["MODE=hunter2", "MODE"], "MODE twice"),
        (["MODE=hunter2\0"], "control character"),
        (["MODE=" + "hunter2" * 2000], "limit of 8,192"),
        (["hunter2!"], "write NAME=VALUE"),
        ({"MODE": ["hunter2"]}, "one value"),
    ],
)
def test_a_refusal_names_the_cause_and_never_the_value(entries, words):
    with pytest.raises(BadInput, match=words) as refusal:
        make_plan(Outline(), {"env": entries})
    assert "hunter2" not in str(refusal.value)


def test_a_flag_keeps_the_headers_other_plain_variables():
    settings = make_plan(WITH_HEADER, {"env": ["MODE=fast", "HF_TOKEN"]}).settings
    assert (settings.variables, settings.secret_names) == ({"MODE": "fast", "DEBUG": "true"}, ["HF_TOKEN"])


@pytest.mark.django_db
@pytest.mark.parametrize(
    "written", ["\n  MASK: 010\n  CARDS: 0,1\n  HF_TOKEN:", "\n- MASK=010\n- CARDS: 0,1\n- HF_TOKEN"]
)
def test_yaml_values_stay_text(tmp_path, written):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "run.yaml").write_text(f"job: job.py\nenv:{written}\n")
    assert submit(tmp_path / "run.yaml", {}).settings["env"] == ["MASK=010", "CARDS=0,1", "HF_TOKEN"]


def test_the_form_takes_one_on_each_line():
    def sent(text):
        return SubmitForm(WITH_HEADER, ["local"], None, {"env": text})

    assert sent("").initial["env"] == "MODE=slow\nDEBUG=true\nOLD_TOKEN"
    assert (form := sent("MODE=a, b\r\nDEBUG=\r\n\r\nONE, TWO")).is_valid()
    assert form.given()["env"] == ["MODE=a, b", "DEBUG=", "ONE", "TWO"]
    assert "header sets DEBUG" in sent("MODE=slow").errors["env"][0]


@pytest.mark.django_db
def test_over_the_web_a_plain_variable_needs_no_permission_and_is_shown(tmp_path, admin_user, admin_client):
    (tmp_path / "job.py").write_text(JOB)
    experiment = actions.submit(actions.snapshot(tmp_path / "job.py"), {"env": ["MODE=<b>"]}, user=admin_user)
    run = experiment.runs.get()
    assert secrets_for(run.spec, queued=True) == {}
    assert "<dt>MODE</dt><dd>&lt;b&gt;</dd>" in admin_client.get(f"/runs/{run}/").text
