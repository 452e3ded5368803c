import codecs
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scheduler_app.errors import BadInput
from scheduler_app.spec.outline import read_outline
from scheduler_app.spec.plan import layered, make_plan
from scheduler_app.spec.yaml_file import ExperimentFile

JOB = b"""
def make_model(hidden=8, weight_decay=0.0, tag="a", widths=(1, 2), extra=None): ...
def make_data(): ...
"""
OUTLINE = read_outline("job.py", {"job.py": JOB}.get)
CLEAN = """job: job.py
name: café
local_steps: 5
lr: 0.001
mem: 16
backend: local
params:
  weight_decay: 0.01
sweep:
  batch_size: [16, 32]
"""


@pytest.fixture
def plan(tmp_path):
    def read(content, **flags):
        path = tmp_path / "exp.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        file = ExperimentFile(path)
        with file.naming_lines(except_for=flags):
            file.job({})
            return make_plan(OUTLINE, layered(file.settings(OUTLINE), flags))

    return read


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("0.001", "1e-3").replace("0.01", "1E-2"),
        CLEAN.replace("_", "-"),
        re.sub(r"\w+:", lambda key: key[0].upper(), CLEAN).replace("local\n", "Local\n"),
        *(CLEAN.replace("mem: 16", f"mem: {size}") for size in ("16GB", "16 GiB", "16g", "16384MB")),
        CLEAN.replace("[16, 32]", "16, 32"),
        CLEAN.replace("[16, 32]", "\n    Range: {Min: 16, max: 32, step: 16}"),
        CLEAN.replace("\n  batch_size: [16, 32]", " {batch_size:[16,32]}"),
        *(f"%YAML {version}\n---\n{CLEAN}" for version in ("1.0", "1.1", "1.2")),
        CLEAN.replace("lr: 0.001", "<<: {lr: 1e-3, local_steps: 99}"),
    ],
)
def test_every_ordinary_spelling_gives_the_clean_result(plan, variant):
    first, second = (run.settings for run in plan(variant).runs)
    assert (first.name, first.local_steps, first.lr, first.mem, first.backend) == (
        "café",
        5,
        0.001,
        16,
        "local",
    )
    assert (first.params, first.batch_size, second.batch_size) == ({"weight_decay": 0.01}, 16, 32)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("tag: no", "no"),
        ("tag: 1.10", "1.10"),
        ("tag: 0,1", "0,1"),
        ("tag: 2024-01-02", "2024-01-02"),
        ("hidden: 010", 10),
        ("extra: 12:30", "12:30"),
        ("extra: 1e-3", 0.001),
        ("extra: '123'", "123"),
        ("extra: ~", None),
        ('tag:\t"a:\tb:\xa0c  "\t', "a:\tb:\xa0c  "),
        ("tag: |\t\n    a:\tb  \n    c\t\n  \t\n", "a:\tb  \nc\t\n"),
        (
            "extra: [no, 007, 0x1F, 1_000, .inf, 2024-01-02]",
            ["no", "007", "0x1F", "1_000", ".inf", "2024-01-02"],
        ),
        ("extra: [-.5e3, +1, 1., tRue, nUll]", [-500.0, 1, 1.0, True, None]),
        ("widths: [64, 1e-3, '7', true, {a: null}]", [64, 0.001, "7", True, {"a": None}]),
    ],
)
def test_a_parameters_own_type_decides_what_its_value_means(plan, line, value):
    [read] = plan(f"job: job.py\nparams:\n  {line}").settings.params.values()
    assert (read, type(read)) == (value, type(value))


def test_a_setting_that_takes_several_takes_a_list(plan):
    read = plan("job: job.py\ngpu_type: [RTX 4090, 3090]\ncountry: [NO, se]\nenv:").settings
    assert (read.gpu_type, read.country, read.env) == ("RTX 4090,3090", "NO,SE", [])


def test_ranges_include_their_max_without_drift(plan):
    runs = plan("job: job.py\nsweep:\n  lr:\n    range: {min: 1e-1, max: 0.3, step: 0.1}").runs
    assert [run.settings.lr for run in runs] == [0.1, 0.2, 0.3]


def test_paths_are_relative_to_the_file_and_a_run_id_is_not_a_number(plan, tmp_path):
    assert plan("job: job.py\ninit_from: 7.10").settings.init_from == "7.10"
    assert plan("job: job.py\ninit_from: w.safetensors").settings.init_from == str(tmp_path / "w.safetensors")
    plan("job: jobs\\net.py")
    assert ExperimentFile(tmp_path / "exp.yaml").job({}) == tmp_path / "jobs/net.py"
    plan("job: mnist")
    assert ExperimentFile(tmp_path / "exp.yaml").job({"mnist": tmp_path / "example.py"}).name == "example.py"


def test_flags_win_name_by_name_and_replace_a_sweep(plan):
    [run] = plan(CLEAN.replace("_size", "-size"), lr="0.5", batch_size="8", params={"hidden": "4"}).runs
    assert (run.settings.lr, run.settings.batch_size, run.settings.local_steps) == (0.5, 8, 5)
    assert run.settings.params == {"weight_decay": 0.01, "hidden": 4}


@pytest.mark.parametrize(
    "flags", [{"lr": "-1"}, {"params": {"weight_decay": "x"}}, {"params": {"nope": "1"}}]
)
def test_a_bad_flag_is_not_blamed_on_the_file(plan, flags):
    with pytest.raises(BadInput) as refusal:
        plan(CLEAN, **flags)
    assert "line" not in str(refusal.value)


@pytest.mark.parametrize(
    ("rest", "line", "cause"),
    [
        ("lr: 0.1\nrounds: 2\nlr: 0.2", 4, "lr is also on line 2"),
        ("local_steps: 1\nLocal-Steps: 2", 3, "is also on line 2"),
        ("params:\n  hidden: 1\n  hidden: 2", 4, "is also on line 3"),
        ("lr: 0,01", 2, "0,01 is ambiguous. Write 0.01"),
        ("params:\n  extra: 0,5", 3, "0,5 is ambiguous"),
        ("sweep:\n  lr: 0,01", 3, "0,01 is ambiguous"),
        ("sweep:\n  lr: [0,01, 0,02]", 3, "01 is ambiguous"),
        ("\nnodes: 0", 3, "nodes cannot be 0"),
        ("rounds:", 2, "rounds cannot be None"),
        ("lr: .nan", 2, "lr cannot be"),
        ("lr: [0.1, 0.2]", 2, "put it under `sweep:`"),
        ("runds: 3", 2, "Did you mean rounds?"),
        ("params:\n  hidden: 4\n  hiden: 4", 4, "Did you mean hidden?"),
        ("params:\n  tag: b\n  hidden: many", 4, "hidden cannot be 'many'"),
        ("params: [hidden]", 2, "params must hold lines such as"),
        ("lr: 0.1\nsweep:\n  hidden: [1]\n  lr: [0.1, -1]", 5, "lr cannot be -1"),
        ("sweep:\n  lr: [1]\n  hidden: [1, x]", 4, "hidden cannot be 'x'"),
        ("sweep:\n  lr: [1]\n  backend: [local]", 4, "backend cannot be swept"),
        ("sweep:\n  lr: []", 3, "has an empty value"),
        ("sweep:\n  lr:\n    range: {min: 0, max: 1}", 3, "needs a min"),
        ("sweep:\n  lr:\n    range: {min: 0, max: 1, step: 1e-300}", 2, "limit of 10,000 runs"),
        ("params:\n\thidden: 4", 3, "no tab here"),
        ("sweep:\n  lr: [1, 2\nrounds: 3", 3, "not valid YAML"),
        ("rounds:3\nlr: 1", 2, "not valid YAML"),
        ("name: !!python/object/apply:os.getcwd []", 2, "tags such as"),
        ("---\njob: other.py", 3, "a second document"),
        ('name: "\\ud800"', 2, "makes no character"),
        ("name: a\x07", 2, "control character"),
        ("params: &self\n  extra: *self", 3, "limit of 32 levels"),
        ("name: " + "[" * 100_000, 2, "limit of 32 levels"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_is_named_by_file_line_and_cause(plan, rest, line, cause):
    with pytest.raises(BadInput, match=rf"exp\.yaml, line {line}: .*{re.escape(cause)}"):
        plan(f"job: job.py\n{rest}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "names no job"),
        ("job:", "line 1: job takes the path"),
        ("- job.py", "line 1: the file must hold"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        (CLEAN + "#" * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_experiment_is_refused(plan, content, cause):
    with pytest.raises(BadInput, match=cause):
        plan(content)


@pytest.mark.parametrize("shape", ["[{0}, {0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}, {0}]}}"])
def test_aliases_that_explode_are_refused(plan, shape):
    levels = [f"a{level}: &a{level} {shape.format(f'*a{level - 1}')}" for level in range(1, 15)]
    with pytest.raises(BadInput, match="limit of 100,000 values"):
        plan("\n".join(["job: job.py", "a0: &a0 {x: 1}", *levels]))


def test_a_long_text_cannot_be_multiplied_by_aliases(plan):
    with pytest.raises(BadInput, match="aliases written out"):
        plan(f"job: job.py\nname: &a {'x' * 10_000}\nparams:\n  extra: [{'*a, ' * 1000}]")


PIECES = [
    *(
        "\n",
        "\n  ",
        "\n    ",
        ": ",
        "- ",
        "[",
        "]",
        "{",
        "}",
        ", ",
        "? ",
        "&a ",
        "*a",
        "<<",
        "'",
        '"',
        "|",
        "#",
        "~",
    ),
    *(
        "job",
        "params",
        "sweep",
        "range",
        "lr",
        "env",
        "mem",
        "init_from",
        "extra",
        "hidden",
        "1",
        "1e999",
        "\\0",
        "\\ud800",
        "\\UFFFFFFFF",
    ),
]


@settings(
    derandomize=True, database=None, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map(lambda pieces: "job: job.py\n" + "".join(pieces))
    | st.binary()
)
def test_anything_is_either_read_or_refused_in_words(plan, content):
    with suppress(BadInput):
        assert plan(content).runs


def test_a_sweep_may_be_written_with_values(plan):
    runs = plan("job: job.py\nsweep:\n  lr:\n    values: [1e-3, 5e-5]\n  tag:\n    value: a,b\n").runs
    assert [(run.settings.lr, run.params["tag"]) for run in runs] == [(0.001, "a,b"), (0.00005, "a,b")]
    assert len(make_plan(OUTLINE, {"sweep": {"hidden": {"values": [8, 16]}, "lr": {"value": 1}}}).runs) == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("program: job.py\nmethod: grid", "line 1: program is a key of a Weights & Biases"),
        ("job: job.py\nparameters:\n  hidden:\n    values: [8, 16]", "line 2: parameters is a key"),
        ("job: job.py\nparams:\n  hidden:\n    values: [8, 16]", "line 3: params takes one plain value"),
    ],
)
def test_the_rest_of_a_wandb_sweep_is_shown_our_form(plan, content, words):
    with pytest.raises(BadInput, match=rf"(?s){words}.*sweep:\n +lr: \["):
        plan(content)
