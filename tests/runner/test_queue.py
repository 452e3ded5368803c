"""Sets, the queue, and who gets which slot and GPU."""

import pytest
from django.db import OperationalError

from scheduler_app import actions
from scheduler_app.database import LeaseLost
from scheduler_app.errors import BadInput
from scheduler_app.models import Coordinator, JobRun, Node, Seat, coordinators
from scheduler_app.runner import claims
from scheduler_app.runner.batch import Batch
from tests.support import until
from tests.training import in_background, resume, source, tools

pytestmark = pytest.mark.usefixtures("transactional_db")


def add_node(name, *, slots, gpus=0, cpus=8, gib=16):
    cards = [{"index": index, "uuid": f"{name}-{index}", "name": "card"} for index in range(gpus)]
    facts = {"python": "3", "python_path": "p", "cpus": cpus, "memory": gib << 30, "gpus": cards}
    return Node.objects.create(name=name, slots=slots, facts=facts, checked_at="2026-01-01T00:00Z")


@pytest.fixture
def submit(write_job):
    def submit(coordinator=None, **settings):
        given = {"backend": "inventory"} | settings
        return actions.submit(actions.snapshot(write_job()), given, coordinator=coordinator).runs.first()

    return submit


def seats(run):
    return [(seat.node.name, seat.gpus) for seat in run.seats.order_by("rank")]


def test_no_slot_or_gpu_is_given_out_twice_between_a_scheduler_and_a_train(submit):
    add_node("a", slots=3, gpus=2)
    add_node("b", slots=1, gpus=1)
    scheduler, headless = (Coordinator.for_this_process(takes_queue=flag) for flag in (True, False))
    queued, own, small = submit(gpus=1), submit(headless, gpus=1), submit(nodes=1, gpus=0)

    assert claims.claim_next(scheduler).run_id == queued.pk
    assert claims.claim_next(headless) is None
    assert claims.claim_next(scheduler).run_id == small.pk
    assert claims.claim_next(scheduler) is None

    assert seats(queued) == [("a", ["a-0"]), ("b", ["b-0"])]
    assert seats(small) == [("a", [])]
    own.refresh_from_db()
    assert own.message == "Waiting for room for 2 workers with 1 GPU each; there is room for 1."
    JobRun.find(queued.label).let_go("FINISHED")
    assert claims.claim_next(headless).run_id == own.pk


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"nodes": 3}, "room for 2 workers. To go on, lower nodes to 2 or add or enable machines"),
        ({"cpus": 5}, "room for 1 worker with 5 CPUs each"),
        ({"mem": 17}, "room for 0 workers with 17 GiB each"),
        ({"gpus": 1}, "with 1 GPU each"),
        ({"sweep": {"nodes": "1,3"}}, "nodes is 3"),
        ({"backend": "local", "cpus": 10_000}, "this machine has room for 0"),
    ],
)
def test_a_request_that_could_never_be_met_is_refused(submit, asked, words):
    add_node("a", slots=2)
    Node.objects.create(name="disabled", slots=9, enabled=False)

    with pytest.raises(BadInput, match=words):
        submit(**asked)
    assert not JobRun.objects.exists()


def test_small_runs_overtake_a_large_one_only_three_times(submit):
    add_node("a", slots=2)
    scheduler = Coordinator.for_this_process(takes_queue=True)
    live, large = submit(nodes=1), submit(nodes=2)
    assert claims.claim_next(scheduler).run_id == live.pk
    for _ in range(3):
        small = submit(nodes=1)
        assert claims.claim_next(scheduler).run_id == small.pk
        JobRun.find(live.label).let_go("FINISHED")
        live = small

    late = submit(nodes=1)
    assert claims.claim_next(scheduler) is None
    assert JobRun.find(late.label).message.startswith(f"Waiting behind run {large},")
    JobRun.find(live.label).let_go("FINISHED")
    assert claims.claim_next(scheduler).run_id == large.pk


def test_only_the_latest_claim_may_write(submit):
    add_node("a", slots=2)
    scheduler = Coordinator.for_this_process(takes_queue=True)
    run = submit()
    first = claims.claim_next(scheduler)
    JobRun.find(run.label).let_go("PENDING")
    second = claims.claim_next(scheduler)

    with pytest.raises(LeaseLost), first.writing():
        pass
    with second.writing() as held:
        assert (held.attempt, held.seats.count()) == (2, 2)


def test_a_scheduler_on_another_host_is_gone_once_its_lease_runs_out(submit):
    add_node("a", slots=2)
    remote = Coordinator.objects.create(host="elsewhere", pid=1, process_start="1", takes_queue=True)
    run = submit()
    claims.claim_next(remote)

    actions.release_abandoned()
    assert JobRun.find(run.label).state == "STARTING"
    Coordinator.objects.update(lease_until="2020-01-01T00:00Z")
    actions.release_abandoned()
    assert (JobRun.find(run.label).state, Seat.objects.count()) == ("PENDING", 0)


def test_a_scheduler_foresees_the_runs_of_one_that_has_fallen_silent(submit, settings):
    add_node("a", slots=2)
    remote = Coordinator.objects.create(host="elsewhere", pid=1, process_start="1", takes_queue=True)
    heir, train = (Coordinator.for_this_process(takes_queue=flag) for flag in (True, False))
    submit()
    claims.claim_next(remote)
    settings.ROUNDHOUSE_LEASE_SECONDS = 3000
    remote.renew()
    assert not claims.backends_to_inherit(heir)

    settings.ROUNDHOUSE_LEASE_SECONDS *= 2  # so half of its term seems to have passed
    assert list(map(claims.backends_to_inherit, (heir, train, remote))) == [{"inventory"}, set(), set()]


@pytest.mark.skipif(not coordinators.BOOT_ID.exists(), reason="only Linux has a boot id")
def test_a_clone_of_this_machine_is_another_host(monkeypatch, tmp_path):
    (tmp_path / "boot_id").write_text("another\n")
    with monkeypatch.context() as on_the_clone:
        on_the_clone.setattr(coordinators, "BOOT_ID", tmp_path / "boot_id")
        host = coordinators.this_host.__wrapped__()
    assert not Coordinator(host=host, pid=1, process_start="of no process here", takes_queue=True).is_gone()


def test_a_set_keeps_to_its_concurrency_and_outlives_a_failed_or_stopped_run(write_job, tmp_path):
    code = """
        def lr_scale(progress, hidden):
            wait_for("go")
            return 1 / (hidden - 2)
    """
    job = write_job(source(tools(tmp_path), code))
    with in_background(job, nodes=1, rounds=2, concurrency=2, sweep={"hidden": "2,3,4,5"}) as first:
        runs = first.experiment.runs
        until(lambda: runs.filter(state="RUNNING").count() == 2)
        assert [run.message for run in runs.filter(state="PENDING")] == [
            "Waiting for its turn: concurrency is 2."
        ] * 2
        with pytest.raises(BadInput, match="still running"):
            actions.delete(first.experiment)
        assert actions.stop(runs.filter(number=3)) == 1
        (tmp_path / "go").touch()

    assert [run.state for run in runs.all()] == ["FAILED", "FINISHED", "KILLED", "FINISHED"]
    assert first.experiment.state == "FINISHED"
    folders = [run.folder for run in runs.exclude(number=3)]
    assert all(folder.exists() for folder in folders)
    folders.append(first.experiment.job.bundle)
    actions.delete(first.experiment)
    assert not JobRun.objects.exists()
    assert not any(folder.exists() for folder in folders)


def test_a_database_that_fails_for_a_while_loses_and_repeats_nothing(train, monkeypatch):
    failures = [OperationalError("database is locked")] * 2

    def write(batch, run, honest=Batch.write):
        honest(batch, run)
        if batch.rounds and failures:
            raise failures.pop()

    monkeypatch.setattr(Batch, "write", write)
    run = train("def after_step(): print('step')", rounds=5)

    assert not failures
    assert (run.state, run.rounds.count(), run.workers.count()) == ("FINISHED", 5, 2)
    assert run.events.count() == run.last_seq
    assert "".join(row.text for row in run.output.all()).count("step") == 20


def test_resume_says_what_it_cannot_do_and_announces_a_jump_in_the_rate(train):
    run = train("def lr_scale(progress): return 1 - progress")
    runs = JobRun.named(run.label)

    for changes, words in (
        ({}, "such as --rounds 6"),
        ({"rounds": 2}, "has done 3"),
        ({"seed": 1}, "change seed"),
    ):
        with pytest.raises(BadInput, match=words):
            actions.resume(runs, changes)
    actions.resume(runs, {"rounds": 12, "nodes": 3})

    assert "goes from 1.00 to 0.25" in run.events.get(kind="note").data["text"]
    assert (runs.get().state, runs.get().spec.nodes, runs.get().queued) == ("PENDING", 3, True)


def test_a_run_that_lost_patience_resumes_with_any_other_total_that_leaves_it_rounds(train):
    source = "def evaluate(model): return {'accuracy': 0.5}"
    run = train(source, rounds=20, best="accuracy:max", patience=2, eval_every=1, nodes=1)
    runs, done = JobRun.named(run.label), run.rounds_done

    for changes, words in (({}, f"after {done} of 20 rounds"), ({"rounds": done}, "a higher total")):
        with pytest.raises(BadInput, match=words):
            actions.resume(runs, changes)
    resumed = resume(run, rounds=10)

    assert (resumed.state, resumed.rounds_done) == ("FINISHED", done + 2)


def test_the_server_passes_only_the_variables_that_its_operator_allows(
    submit, settings, monkeypatch, django_user_model
):
    monkeypatch.setenv("HF_TOKEN", "secret")
    job, user = submit(backend="local").experiment.job, django_user_model.objects.create()

    with pytest.raises(BadInput, match="ROUNDHOUSE_ALLOWED_ENV"):
        actions.submit(job, {"env": ["HF_TOKEN"]}, user=user)
    with pytest.raises(BadInput, match="id of a run"):
        actions.submit(job, {"init_from": __file__}, user=user)
    settings.ROUNDHOUSE_ALLOWED_ENV = ["HF_TOKEN"]
    assert actions.submit(job, {"env": ["HF_TOKEN"]}, user=user).settings["env"] == ["HF_TOKEN"]
