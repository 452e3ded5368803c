"""What a job may define and ask for, and the settings around evaluation."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from scheduler_app import actions
from scheduler_app.engine.files.masking import Masker
from scheduler_app.engine.storage import checkpoint_files
from scheduler_app.engine.storage.checkpoints import Checkpoints
from scheduler_app.errors import BadInput
from scheduler_app.worker.resources import cpus
from tests.support import files_holding
from tests.training import (
    exported,
    exported_bytes,
    in_background,
    journal,
    printed,
    resume,
    source,
    tools,
    warnings,
)


def test_functions_get_what_they_declare_by_name(train, tmp_path):
    code = """
        def make_optimizer(model, lr=0.5, betas=(1, 2), shape=(3,), label="a", depth=2**2):
            note(lr=lr, betas=repr(betas), shape=repr(shape), label=label, depth=depth)
            return torch.optim.SGD(model.parameters(), lr=lr)

        def evaluate(model, rank, world_size, device, seed, batch_size, hidden, depth, cache_dir, output_dir):
            assert cache_dir.is_dir() and output_dir.is_dir() and Path("tiny.py").exists()
            assert not model.training and not torch.is_grad_enabled() and device.type
            return dict(rank=rank, world=world_size, seed=seed, batch=batch_size, hidden=hidden, depth=depth)
    """
    run = train(source(tools(tmp_path), code), seed=7, params={"betas": "3, 4", "label": "007"})

    assert (
        journal(tmp_path) == [{"lr": 0.5, "betas": "(3, 4)", "shape": "(3,)", "label": "007", "depth": 4}] * 2
    )
    assert run.result == {"rank": 0, "world": 2, "seed": 7, "batch": 32, "hidden": 8, "depth": 4}


def test_modules_and_included_files_travel_with_the_job(train, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "__init__.py").write_text("from .score import evaluate")
    (tmp_path / "parts" / "score.py").write_text(
        "def evaluate(times=2): return {'n': times * int(open('n.txt').read())}"
    )
    (tmp_path / "n.txt").write_text("21")
    code = '# /// script\n# [tool.roundhouse]\n# include = ["*.txt"]\n# ///\nfrom parts import evaluate'

    assert train(code, params={"times": 3}).result == {"n": 63}


def test_prepare_runs_once_per_node_and_its_cache_outlives_an_edit(train, tmp_path):
    code = """
        def prepare(cache_dir):
            note(found=(cache_dir / "data").exists())
            (cache_dir / "data").touch()
    """
    first = train(source(tools(tmp_path), code), nodes=3, project=tmp_path.name)
    train(source(tools(tmp_path), code), project=tmp_path.name)
    train(source(tools(tmp_path), code, "# edited"), project=tmp_path.name)

    assert journal(tmp_path) == [{"found": False}, {"found": True}]
    assert first.events.filter(kind="state", data__state="BUILDING").exists()


def test_output_dir_comes_back_from_every_worker(train):
    code = """
        def after_step(output_dir, rank):
            (output_dir / "logs").mkdir(exist_ok=True)
            with open(output_dir / "logs" / f"{rank}.txt", "a") as log:
                log.write("x")

        def evaluate(output_dir):
            (output_dir / "caf\\udce9.txt").touch()
            (output_dir / "large.bin").write_bytes(bytes(range(256)) * 10_000)
            return {}
    """
    run = train(code)

    assert [path.read_text() for path in sorted(run.files_folder.glob("logs/*"))] == ["x" * 6] * 2
    assert (run.workers.count(), "plain name" in warnings(run)[0]) == (2, True)
    assert (run.files_folder / "large.bin").read_bytes() == bytes(range(256)) * 10_000


def test_a_secret_reaches_the_job_and_is_stored_nowhere(train, monkeypatch):
    secret = "hf_" + os.urandom(12).hex()
    monkeypatch.setenv("MY_TOKEN", secret)
    monkeypatch.setenv("NOT_PASSED", "private")
    code = """
        import os, time

        def evaluate(output_dir):
            token = os.environ["MY_TOKEN"]
            assert not {"NOT_PASSED", "ROUNDHOUSE_HOME", "VAST_API_KEY"} & os.environ.keys()
            print("token", token[:9], end="")
            time.sleep(0.2)  # so that the rest travels in another frame
            print(token[9:], "!")
            (output_dir / f"{token}.txt").write_text(f"key={token}")
            return {token: len(token)}

        def lr_scale(progress):
            return 1 if progress < 0.5 else {}[os.environ["MY_TOKEN"]]
    """
    run = train(code, rounds=2, env=["MY_TOKEN"])

    stars = "*" * len(secret)
    assert run.result == {stars: len(secret)}
    assert printed(run) == f"token {stars} !\n"
    assert run.message.endswith(f"KeyError: '{stars}'")
    assert (run.files_folder / f"{stars}.txt").read_text() == f"key={stars}"
    assert files_holding(secret) == []


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_a_secret_is_masked_wherever_the_chunks_are_cut(size):
    masker, text = Masker(["abcdeabc", "stuvwxyz"]), b"ab abcdeabc stu stuvwxyz abcdea"
    chunks = [masker.next_chunk(text[start : start + size]) for start in range(0, len(text), size)]

    assert b"".join([*chunks, masker.flush()]) == b"ab ******** stu ******** abcdea"


def test_no_binary_file_is_altered_and_no_short_value_is_masked(train, monkeypatch):
    monkeypatch.setenv("MY_FLAG", "1")
    monkeypatch.setenv("MY_TOKEN", "hf_0123456789")
    code = """
        import os

        def evaluate(output_dir):
            print("round 1")
            (output_dir / "weights.bin").write_bytes(bytes(range(256)))
            (output_dir / "scores.csv").write_text("1,0.91")
            torch.save({"token": os.environ["MY_TOKEN"]}, output_dir / "arguments.pt")
            return {}
    """
    run = train(code, rounds=1, env=["MY_FLAG", "MY_TOKEN"])

    files = {path.name: path.read_bytes() for path in run.files_folder.iterdir()}
    assert files == {"weights.bin": bytes(range(256)), "scores.csv": b"1,0.91"}
    assert printed(run) == "round 1\n"
    short, left_behind = warnings(run)
    assert "MY_FLAG has under 8 characters" in short and "MY_FLAG=VALUE" in short
    assert left_behind == "arguments.pt is not brought back: it holds a secret, and is not text."


SCRIPTED_SCORES = """
    scores = iter([1.0, 3.0, float("nan"), 2.0, 3.0, 9.0])

    def evaluate():
        return {"score": next(scores), "nothing": None}
"""


def test_pruning_spares_a_model_that_is_being_written(train, monkeypatch):
    stagers = []

    async def stage_model(self, progress, *, exact, honest=Checkpoints.stage_model):
        stagers.append(self)
        return await honest(self, progress, exact=exact)

    def save_while_pruning(tensors, path, metadata):
        """As safetensors does it."""
        save_file(tensors, temporary := path.with_name(".tmpA1b2C3"), metadata)
        if "best" in path.name:
            stagers[-1]._prune()
        temporary.rename(path)

    monkeypatch.setattr(Checkpoints, "stage_model", stage_model)
    monkeypatch.setattr(checkpoint_files, "save_file", save_while_pruning)
    run = train(best="accuracy:max", eval_every=1)

    assert (run.state, len(stagers)) == ("FINISHED", 3), run.message
    assert exported_bytes(run, best=True)


def test_best_keeps_that_model_and_patience_ends_the_run(train):
    run = train(SCRIPTED_SCORES, rounds=20, eval_every=2, best="score:max", patience=3)

    assert (run.state, run.rounds_done, run.result) == ("FINISHED", 10, {"score": 3.0})
    assert "patience" in run.message
    assert exported_bytes(run, best=True) == exported_bytes(train(rounds=4)) != exported_bytes(run)
    scores = run.metrics.filter(name="eval/score").order_by("round").values_list("round", "value")
    assert list(scores) == [(1, 1.0), (3, 3.0), (5, None), (7, 2.0), (9, 3.0)]
    assert run.summaries.filter(name="eval/score").values_list("last", "lowest", "highest").get() == (3, 1, 3)
    assert resume(run, rounds=21).rounds_done > 10


def test_evaluation_follows_eval_every_and_the_last_round(train):
    run = train("def evaluate(): return {'a': float('nan'), 'b': float('-inf')}", rounds=7, eval_every=3)

    assert [event.round for event in run.events.filter(kind="evaluate")] == [2, 5, 6]
    assert run.result == {"a": "NaN", "b": "-Infinity"}


def test_init_from_takes_a_run_or_a_file_and_also_sets_frozen_weights(train, tmp_path):
    first = train()
    save_file(exported(first), tmp_path / "start.safetensors")
    freezing = (
        "plain = make_model\ndef make_model(): model = plain(); model[0].requires_grad_(False); return model"
    )

    for start, code in ((first.label, ""), (str(tmp_path / "start.safetensors"), freezing)):
        run = train(code, init_from=start, lr=0, seed=3)
        torch.testing.assert_close(exported(run), exported(first), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("code", "settings", "words"),
    [
        ("def make_model(): return 3", {}, "make_model returned int"),
        ("def make_model(): return nn.Tanh()", {}, "nothing to train"),
        ("def make_data(): return None", {}, "make_data returned NoneType"),
        ("def make_optimizer(model): return (1, 2)", {}, "make_optimizer returned int"),
        ("def compute_loss(model, batch): return model(batch[0])", {}, "must return a scalar"),
        ("def make_data(rank): return [torch.zeros(2, 4)]", {}, "Add compute_loss"),
        ("def make_data(): return [(torch.zeros(4), 1)]", {}, "make_data gives single samples"),
        ("open('data/left.csv')", {}, "list it under `include`"),
        ("def evaluate(): return 0.9", {}, "evaluate returned float"),
        ("def evaluate(): return {'a': [1, 2]}", {}, "a in evaluate's dict is not one number"),
        ("import sys; sys.exit(4)", {}, "SystemExit: 4"),
        ("import no_such_module", {}, "No module named 'no_such_module'"),
        ("", {"best": "acc:max"}, "best watches acc, but evaluate returns accuracy"),
        ("def make_model(rank): return nn.Linear(4, 3 + rank)", {}, "must be the same model everywhere"),
    ],
)
def test_a_job_that_breaks_the_contract_is_told_how(train, code, settings, words):
    run = train(code, **settings)

    assert (run.state, run.reason) == ("FAILED", "job_error")
    assert words in run.message


def test_init_from_names_what_does_not_fit(train, tmp_path):
    run = train(init_from=train().label, params={"hidden": 9})
    assert run.reason == "job_error"
    assert "0.weight as (8, 4), the model as (9, 4)" in run.message

    (tmp_path / "model.pt").write_bytes(b"PK" * 20)
    with pytest.raises(BadInput, match="not a safetensors file"):
        train(init_from=str(tmp_path / "model.pt"))


def test_local_workers_share_the_cores_out(train):
    assert {worker.environment["threads"] for worker in train(nodes=2).workers.all()} == {max(1, cpus() // 2)}


def test_the_largest_batch_is_found_without_touching_the_training(train):
    code = """
        def compute_loss(model, batch):
            torch.empty(len(batch[0]), 1 << 20, dtype=torch.uint8)  # 1 MiB for each sample
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
    """
    run = train(code, find_max_batch=True, mem=0.5)

    assert 400 < run.environment["max_batch"] <= 540
    assert exported_bytes(run) == exported_bytes(train(code))


def test_profile_brings_back_a_trace_of_a_few_steps(train):
    run = train(profile=True, local_steps=20)

    trace = json.loads((run.files_folder / "profiler-trace.json").read_text())
    assert sum(event["name"] == "Optimizer.step#SGD.step" for event in trace["traceEvents"]) == 5


def test_mnist_reaches_its_accuracy_with_its_own_defaults(transactional_db):
    with in_background(actions.examples()["mnist"]) as run:
        pass

    assert run.result["accuracy"] >= 0.92


def test_char_gpt_learns_a_text_of_the_users_and_exports_tied_weights(transactional_db, tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be, " * 300)
    params = {"text": str(tmp_path / "text.txt"), "width": 32, "layers": 1, "context": 16}
    with in_background(
        actions.examples()["char_gpt"], rounds=5, local_steps=20, lr=0.01, params=params
    ) as run:
        pass

    assert run.result["loss"] < 0.5  # knowing only how common each letter is gives 1.8
    assert torch.equal(exported(run)["head.weight"], exported(run)["tokens.weight"])


def test_a_plain_variable_reaches_the_job_and_is_not_masked(train):
    run = train(
        "import os\ndef evaluate(): print(os.environ['MY_MODE']); return {}",
        rounds=1,
        env=["MY_MODE=a long value"],
    )

    assert printed(run) == "a long value\n"


@pytest.mark.cold
def test_settings_may_be_larger_than_an_environment_variable(train):
    code = "def evaluate(text=''): return {'length': len(text)}"
    run = train(code, nodes=1, rounds=1, params={"text": "x" * 200_000}, env=["STARTS=afresh"])

    assert run.result == {"length": 200_000}


def test_a_job_that_rewrites_its_own_code_does_not_change_the_next_run(train):
    code = """
        def evaluate():
            open(__file__, "w").write("raise SystemExit")
            return {"intact": 1}
    """
    assert [train(code, rounds=1).result for _ in range(2)] == [{"intact": 1}] * 2


def test_what_prepare_writes_beside_the_job_reaches_every_worker_and_run(train, tmp_path):
    code = """
        def prepare():
            note(prepared=True)
            Path("data").mkdir()
            Path("data/words.txt").write_text("abc")

        def before_step():
            assert Path("data/words.txt").read_text() == "abc"
    """
    runs = [train(source(tools(tmp_path), code), rounds=1, max_restarts=0) for _ in range(2)]

    assert [run.rounds.get().survivors for run in runs] == [2, 2]
    assert journal(tmp_path) == [{"prepared": True}]


def test_a_round_can_be_followed_in_the_log_and_no_secret_is_in_it(train, caplog, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_0123456789")
    caplog.set_level("DEBUG", "scheduler_app")
    train(nodes=1, rounds=1, env=["MY_TOKEN"])

    steps = (
        "StartWorker",
        "WorkerReady",
        "ModelLoaded",
        "Train(",
        "begins interval 0",
        "UpdateArrived",
        "Merge(",
        "Finish",
    )
    places = [caplog.text.index(step) for step in steps]
    assert places == sorted(places)
    assert "hf_0123456789" not in caplog.text


def test_a_fault_of_ours_while_listening_to_a_worker_ends_the_run_by_name(train, monkeypatch):
    monkeypatch.setattr("scheduler_app.runner.worker_records.StoredWorker.printed", lambda *_: 1 / 0)
    run = train("print('hello')")

    assert (run.reason, "ZeroDivisionError" in run.message) == ("system_error", True)
