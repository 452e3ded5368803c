from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.utils import timezone

from scheduler_app import actions
from scheduler_app.models import Coordinator, Ending, Experiment, JobRun, Message, Reason, State
from scheduler_app.notify import post, send_messages
from tests.dashboard.people import queue
from tests.support import run_command, until

pytestmark = pytest.mark.django_db
TRACEBACK = 'Traceback (most recent call last):\n  File "tiny.py", line 3\n\x1b[31mValueError: no data'


def fail(run):
    run.let_go(State.FAILED, TRACEBACK, Reason.JOB_ERROR)


def test_train_sends_its_news_before_it_exits(transactional_db, write_job, mail_server, hook):
    env = {
        "ROUNDHOUSE_EMAIL_URL": f"smtp://127.0.0.1:{mail_server.port}",
        "ROUNDHOUSE_NOTIFY_EMAIL": "ops@example.org",
        "ROUNDHOUSE_NOTIFY_WEBHOOK": hook.url,
        "ROUNDHOUSE_URL": "https://train.example.org",
    }
    assert run_command("train", write_job(), "--rounds", 2, "--nodes", 1, env=env).returncode == 0
    run, (mail,), (call,) = JobRun.objects.get(), mail_server.mails, hook.calls
    assert mail["Subject"] == f"[Roundhouse] tiny {run.experiment} FINISHED"
    assert "Rounds: 2 of 2" in mail.get_content() and "Result: accuracy=" in mail.get_content()
    assert "(round 1)" in mail.get_content()
    assert call["url"] == f"https://train.example.org/experiments/{run.experiment}/"
    assert (call["event"], call["runs"][0]["result"]) == ("experiment.ended", run.result)
    assert (call["runs"][0]["result_round"], call["runs"][0]["model_round"]) == (1, 1)


def test_a_run_trains_while_the_hook_hangs(train, hook):
    def answer_once_finished():
        until(lambda: hook.calls and JobRun.objects.filter(state=State.FINISHED).exists())
        still_unanswered = Message.objects.filter(subject="earlier", tries=0).exists()
        hook.may_answer.set()
        connection.close()
        return still_unanswered

    hook.may_answer.clear()
    post("earlier", "", {"event": "earlier"})
    with ThreadPoolExecutor() as threads:
        watcher = threads.submit(answer_once_finished)
        train(nodes=1)
        assert watcher.result()
    assert [call["event"] for call in hook.calls] == ["earlier", "experiment.ended"]


def test_a_failure_reaches_the_owner_too_as_plain_text(write_job, mail_server):
    owner = User.objects.create_user("owner", "owner@example.org")
    experiment = queue(write_job(), owner, name="two\nBcc: lines é")
    fail(experiment.runs.get())
    send_messages()
    send_messages()
    assert [mail["To"] for mail in mail_server.mails] == ["ops@example.org", "owner@example.org"]
    mail = mail_server.mails[0]
    assert mail["Subject"].strip() == f"[Roundhouse] two Bcc: lines é {experiment} FAILED (job_error)"
    assert "\nValueError: no data" in mail.get_content()


def test_a_run_whose_owner_died_is_reported_by_whoever_has_the_settings(write_job, hook, settings):
    settings.ROUNDHOUSE_NOTIFY_WEBHOOK = ""
    coordinator = Coordinator.for_this_process(takes_queue=False)
    actions.submit(actions.snapshot(write_job()), {}, coordinator=coordinator)
    Coordinator.objects.update(process_start="another process")
    actions.release_abandoned()
    send_messages()

    settings.ROUNDHOUSE_NOTIFY_WEBHOOK = hook.url
    send_messages()
    assert [call["runs"][0]["reason"] for call in hook.calls] == ["interrupted"]


def test_a_large_set_sends_its_first_failure_and_one_summary(write_job, hook):
    experiment = queue(write_job(), sweep={"seed": list(range(60))})
    for run in experiment.runs.all():
        fail(run) if run.number % 2 == 0 else run.let_go(State.FINISHED)
        send_messages()
    first, summary = hook.calls
    assert (first["event"], first["runs"][0]["id"]) == ("run.failed", f"{experiment}.2")
    assert summary["counts"] == {"FINISHED": 30, "FAILED": 30}
    assert f"{experiment}.4  FAILED (job_error)  hidden=8, seed=3  ValueError: no data" in summary["text"]
    assert "and 40 more" in summary["text"]
    assert not Ending.objects.exists()


def test_a_failure_is_reported_even_if_the_run_was_resumed_first(write_job, hook):
    runs = queue(write_job()).runs.all()
    fail(runs.get())
    actions.resume(runs, {})
    send_messages()
    runs.get().let_go(State.FINISHED)
    send_messages()
    assert [call["runs"][0]["state"] for call in hook.calls] == ["FAILED", "FINISHED"]


def test_a_backlog_becomes_one_digest_without_stale_news(write_job, hook):
    experiments = [queue(write_job()) for _ in range(8)]
    actions.stop(JobRun.objects.all())
    Experiment.objects.filter(pk=experiments[0].pk).update(ended_at=timezone.now() - timedelta(days=8))
    send_messages()
    assert [(call["event"], call["count"]) for call in hook.calls] == [("digest", 7)]


def test_the_operator_may_want_only_failures(write_job, hook, settings):
    settings.ROUNDHOUSE_NOTIFY_ON = ["FAILED"]
    finished, failed = (queue(write_job()).runs.get() for _ in range(2))
    finished.let_go(State.FINISHED)
    fail(failed)
    send_messages()
    assert [call["runs"][0]["id"] for call in hook.calls] == [failed.label]


def test_nothing_is_queued_where_nothing_is_set_up(write_job):
    fail(queue(write_job()).runs.get())
    send_messages()
    assert not Message.objects.exists()
