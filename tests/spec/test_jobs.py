"""Reading a job without running it, and packing it."""

import zipfile

import pytest

from scheduler_app.errors import BadInput
from scheduler_app.spec import archive, bundle
from scheduler_app.spec.plan import make_plan
from scheduler_app.spec.settings import Settings, plain_name

JOB = "def make_model(): ...\ndef make_data(): ...\n"
HEADED = "# /// script\n# [tool.roundhouse]\n# {}\n# ///\n" + JOB
RICH = '''
# /// script
# dependencies = ["peft >= 0.10"]
# [tool.roundhouse]
# local-steps = 7
# seed = 3
# ///
"""Says what it is.

At length.
"""
WIDTH = 64
def make_model(width=WIDTH, dropout: float = 0, name="x", bias=True,
               sizes=(1, 2), limit: int | None = None): ...
def make_data(width, rank, batch_size=8, seed=1, samples=10, root=Path("a")): ...
def compute_loss(model, batch, *, smoothing=0.1): ...
'''


@pytest.fixture
def pack(tmp_path):
    def pack(files, target="job/main.py"):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        packed = bundle.pack(tmp_path / target, tmp_path / "bundle")
        return packed, zipfile.ZipFile(tmp_path / "bundle").namelist()

    return pack


@pytest.fixture
def outline(pack):
    return pack({"job/main.py": RICH})[0].outline


@pytest.mark.parametrize(
    "saved",
    [
        RICH.encode(),
        RICH.lstrip().replace("\n", "\r\n").encode("utf-8-sig"),
        RICH.encode("utf-16"),
        ("# coding: cp1252\n# é" + RICH).encode("cp1252"),
        RICH.replace("# /// script", "#///Script ").replace("# [tool.round", "\n#[Tool.Round").encode(),
        RICH.replace('["peft >= 0.10"]', '"peft >= 0.10"').replace("WIDTH =", "WIDTH: int =").encode(),
    ],
    ids=range(6),
)
def test_parameters_types_and_defaults_come_from_the_syntax_tree(pack, tmp_path, saved):
    outline = pack({"job/main.py": saved})[0].outline

    compile(zipfile.ZipFile(tmp_path / "bundle").read("main.py"), "main.py", "exec")
    assert outline.settings == {"batch_size": 8, "seed": 3, "local_steps": 7}
    assert [(parameter.name, parameter.type, parameter.default) for parameter in outline.parameters] == [
        ("width", "int", 64),
        ("dropout", "float", 0),
        ("name", "str", "x"),
        ("bias", "bool", True),
        ("sizes", "literal", [1, 2]),
        ("limit", "int", None),
        ("samples", "int", 10),
        ("root", "literal", None),
        ("smoothing", "float", 0.1),
    ]
    assert (outline.summary, outline.dependencies) == ("Says what it is.", ["peft>=0.10"])


def test_given_settings_win_over_the_header_and_that_over_signatures(outline):
    plain, given = (make_plan(outline, options).settings for options in ({}, {"Local-Steps": "9", "seed": 0}))

    assert (plain.local_steps, plain.seed, plain.batch_size, plain.lr, plain.compress) == (
        7,
        3,
        8,
        0.01,
        "none",
    )
    assert (given.local_steps, given.seed) == (9, 0)
    assert make_plan(outline, {"backend": "inventory"}).settings.compress == "int8"


def test_values_are_read_by_their_parameters_type(outline):
    given = {
        "width": " 12",
        "dropout": "1e-3",
        "name": "1.10",
        "bias": "false",
        "sizes": "[3, 'a']",
        "limit": "5",
    }

    params = make_plan(outline, {"params": given | {"root": "data/x"}}).runs[0].settings.params

    assert list(params.values()) == [12, 0.001, "1.10", False, [3, "a"], 5, "data/x"]


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("Local Steps", "1e3", 1000),
        ("gpu-memory", "24 GB", 24),
        ("disk", "1TB", 1000),
        ("round-seconds", "30s", 30),
        ("stall-timeout", "5 min", 300),
        ("setup-timeout", "1.5h", 5400),
        ("min-reliability", "99%", 0.99),
        ("max-price", "$0.40 / hr", 0.4),
        ("gpu-type", ["RTX 4090", "A100"], "RTX 4090,A100"),
        ("best", "top 1: MAX", "top 1:max"),
        ("precision", "BFloat16", "bf16"),
    ],
)
def test_a_setting_is_read_as_people_type_it(name, typed, value):
    assert getattr(Settings.parse({name: typed}), plain_name(name)) == value


def test_a_value_replaces_the_headers_sweep_however_that_is_spelt(outline):
    sweeping = outline.model_copy(update={"settings": {"sweep": {"Local-Steps": [1, 2]}}})
    assert [run.settings.local_steps for run in make_plan(sweeping, {"local_steps": 7}).runs] == [7]


def test_a_helper_with_a_similar_name_and_a_shared_parameter_are_no_mistakes(pack):
    source = """
def make_model(warmup=0.1): ...
def make_data(): return DataLoader([], collate_fn=collate_fn)
def collate_fn(batch): ...
def _evaluate(model): ...
def lr_scale(warmup): ...
"""
    assert pack({"job/main.py": source})[0].outline.functions == ["make_model", "make_data", "lr_scale"]


@pytest.mark.parametrize("rates", [{"range": {"min": 0.1, "max": 0.3, "step": 0.1}}, "0.1..0.3 by 1e-1"])
def test_a_sweep_is_the_full_grid_free_of_float_drift(outline, rates):
    sweep = {"lr": rates, "sizes": "(1,2),[3]"}

    runs = make_plan(outline, {"sweep": sweep}).runs

    assert [(run.settings.lr, run.params["lr"], run.params["sizes"]) for run in runs] == [
        (lr, lr, sizes) for lr in (0.1, 0.2, 0.3) for sizes in ([1, 2], [3])
    ]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"params": {"widht": 1}}, "no parameter called widht. Did you mean width"),
        ({"params": {"lr": 1}}, "It is a setting: use --lr"),
        ({"params": {"width": "1.5"}}, "width cannot be '1.5': it takes a whole number"),
        ({"params": {"dropout": "nan"}}, "takes a number"),
        ({"nodes": 0}, "nodes cannot be 0: it must be greater than or equal to 1"),
        ({"nodes": 257}, "256"),
        ({"lr": "0,01"}, "lr cannot be 0,01"),
        ({"rounds": "10.000"}, "ambiguous"),
        ({"rounds": "1.25e1"}, "rounds cannot be"),
        ({"max_price": "-bash.40"}, "Write 0.40 without the"),
        ({"sweep": {"lr": "0,01 0,1"}}, "ambiguous"),
        ({"params": {"root": "1,000"}}, "a number with a point and no comma"),
        ({"params": {"name": "a\udcff"}}, "it takes text"),
        ({"name": "a\0"}, "no NUL"),
        ({"ruonds": 1}, "Did you mean rounds"),
        ({"min_nodes": 3}, "above nodes"),
        ({"patience": 2}, "Set best"),
        ({"best": "accuracy"}, "METRIC:max"),
        ({"best": "accuracy:max"}, "Add evaluate"),
        ({"env": ["TOKEN=abc"]}, "^env cannot be that: give only the variable's name"),
        ({"sweep": {"backend": "local"}}, "cannot be swept"),
        ({"sweep": {"lr": "1,,2"}}, "empty value"),
        ({"sweep": {"sizes": "1..5"}}, "needs a step, such as 1..5 by 1"),
        ({"sweep": {"lr": {"range": {"min": 0, "max": 1, "step": 1e-300}}}}, "limit of 10,000 runs"),
        ({"sweep": {"lr": {"range": {"min": 0, "max": 1, "step": 0}}}}, "a step above 0"),
        ({"sweep": {"seed": list(range(101)), "width": list(range(100))}}, "limit of 10,000 runs"),
    ],
)
def test_bad_settings_name_the_cause(outline, given, words):
    with pytest.raises(BadInput, match=words):
        make_plan(outline, given)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def make_model(:\n", "main.py, line 1: invalid syntax"),
        ("def make_data(): ...", "has no make_model. Add"),
        (b"\x89PNG\0", "Save it as UTF-8"),
        ((JOB + "# café").encode("cp1252"), "line 3: this is not UTF-8"),
        ("def make_data(): ...\ndef build_model(): ...", "Should it replace build_model"),
        ("def make_data(): ...\nif __name__ == '__main__':\n def make_model(): ...", "has no make_model"),
        (JOB + "def make_optimiser(model): ...", "line 3: .* Rename it to make_optimizer"),
        (JOB + "def collate_fn(batch): ...", "Rename it to collate,"),
        (JOB + "def compute_loss(net, batch): ...", "line 3: .* take model in place of net"),
        ("\n# /// script\n# dependencies = []\n" + JOB, "line 2: this header has no end"),
        ("\n# /// script\n#\n# rounds = 4\n# ///\n" + JOB, "line 4: .* rounds means nothing here"),
        (HEADED.format("lr = 0,01"), "line 3: .* numbers like 0.01"),
        (HEADED.format("lr = 1\n# lr = 2"), "line 4: .* each key once"),
        (HEADED.format("lr = 1\n# Local-Step = 2"), "line 4: .* Did you mean local-steps"),
        (HEADED.format("dependencies = []"), "line 3: .* Move dependencies"),
        (JOB + "return 1", r"^main.py, line 3: 'return' outside function.*\n    return 1"),
        (JOB + "def prepare(a, a): ...", "^main.py, line 3: duplicate argument"),
        (JOB + "def evaluate(rh_step): ...", "reserved"),
        ("# /// script\n# dependencies = [\n# ///\n" + JOB, "header"),
        ('# /// script\n# dependencies = ["--index-url x"]\n# ///\n' + JOB, "header"),
        ('# /// script\n# tool.roundhouse.include = ["../*"]\n# ///\n' + JOB, "inside the job's folder"),
        ('# /// script\n# tool.roundhouse.include = ["*.csv"]\n# ///\n' + JOB, "no such file"),
    ],
)
def test_bad_jobs_name_the_cause(pack, source, words):
    with pytest.raises(BadInput, match=words):
        pack({"job/main.py": source})


def test_a_file_takes_along_only_what_it_imports_and_a_folder_all_that_is_not_hidden(pack):
    files = {
        "job/job.py": "import a, torch\nfrom lib.net import build as make_model\n"
        "def make_data(): from lib import b",
        "job/a.py": "",
        "job/lib/net.py": "from . import c\ndef build(depth=2): ...",
        "job/lib/b.py": "",
        "job/lib/c.py": "",
        "job/other.py": "",
        "job/.env": "SECRET=1",
        "job/venv/pyvenv.cfg": "",
    }
    packed, names = pack(files, "job/job.py")

    assert names == ["a.py", "job.py", "lib/b.py", "lib/c.py", "lib/net.py"]
    assert [parameter.name for parameter in packed.outline.parameters] == ["depth"]
    assert pack(files, "job")[1] == [*names, "other.py"]


@pytest.mark.parametrize("mistake", ["def f(:", "break"])
def test_a_mistake_in_a_zips_helper_is_found_before_the_start(pack, tmp_path, mistake):
    files = {"job.py": JOB + "def prepare(): import lib.a", "lib/a.py": "from . import b"}
    with pytest.raises(BadInput, match=r"^lib/b\.py, line 2: "):
        pack(*zipped(tmp_path, files | {"lib/b.py": f"\n{mistake}\n"}))


def test_a_folders_scripts_for_another_python_are_no_obstacle(pack):
    files = {"job/job.py": JOB + "if PY2:\n import old", "job/old.py": "print 1", "job/tool.py": "print 2"}
    assert pack(files, "job")[1] == ["job.py", "old.py", "tool.py"]


def test_a_number_too_long_to_write_is_left_to_the_job_or_refused(pack):
    huge = "0x" + "f" * 5000
    source = f"{JOB}if x == {huge}: pass\ndef prepare(key={huge}, size: Literal[{huge}] = 1): ..."
    outline = pack({"job/main.py": source})[0].outline
    assert make_plan(outline, {}).runs[0].params == {"size": 1}
    for given in ({"params": {"key": huge}}, {"sweep": {"key": f"1,[{huge}]"}}):
        with pytest.raises(BadInput, match="key cannot be so large a number"):
            make_plan(outline, given)


def zipped(tmp_path, members):
    with zipfile.ZipFile(tmp_path / "job.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return {}, "job.zip"


def test_a_zip_from_finder_or_explorer_gives_the_same_bundle_as_its_folder(pack, tmp_path):
    pack({"job/job.py": JOB, "job/data/a.txt": "a"}, "job")
    of_folder = (tmp_path / "bundle").read_bytes()
    clutter = ["top\\", "__MACOSX/._top", "top/.DS_Store", "desktop.ini", "top/top/data/Thumbs.db"]

    pack(
        *zipped(
            tmp_path, {"top\\top\\job.py": JOB, "top\\top\\data\\a.txt": "a"} | dict.fromkeys(clutter, "")
        )
    )

    assert (tmp_path / "bundle").read_bytes() == of_folder


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"job.py": JOB, "../escape": ""}, "outside its folder"),
        ({"main.py": JOB}, "no job.py at its top. Give main.py that name"),
        ({"job.py": JOB, "zeros": "0" * 2000}, "limit of 2 GiB"),
        ({"job.py": JOB, "a": "", "b": "", "c": ""}, "limit of 3 files"),
    ],
)
def test_bad_zips_are_refused(pack, tmp_path, monkeypatch, members, words):
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)
    monkeypatch.setattr(archive, "MAX_FILES", 3)

    with pytest.raises(BadInput, match=words):
        pack(*zipped(tmp_path, members))
