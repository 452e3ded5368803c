from datetime import timedelta

from django.utils import timezone

from scheduler_app.history import alerts
from scheduler_app.history.runs import record_finished, unrecorded
from scheduler_app.models import Batch, Message, Result, State
from scheduler_app.notify.outbox import deliver_due
from tests.dashboard.people import queue
from tests.history.logs import finish, stored_run, third


def send():
    record_finished(unrecorded())
    alerts.announce()
    deliver_due()


def test_one_mail_in_text_and_html_lists_a_batchs_regressions_and_failures(load, mail_server, hook, settings):
    settings.ROUNDHOUSE_URL = "https://train.example.org"
    names = ("<b>bold</b>", "slow", "broken", "faster")
    load({str(n): third(100, model_name=name) for n, name in enumerate(names)})
    speeds = zip(names, (90, 50, 0, 150), strict=True)
    load({f"file{speed}": third(speed, model_name=name) for name, speed in speeds}, commit="abc123")
    send()
    send()

    (mail,) = mail_server.mails
    assert mail["Subject"] == "[Roundhouse] batch2 1.2: 2 regressions and 1 failed case"
    text, html = (mail.get_body([kind]).get_content() for kind in ("plain", "html"))
    for body in (text, html):
        for part in (
            "-50.0%",
            "-10.0%",
            "file0",
            "commit: abc123",
            "1.1 → 1.2",
            "https://train.example.org/history/",
        ):
            assert part in body
        assert "faster" not in body and body.index("-50.0%") < body.index("-10.0%")
    assert "<b>bold</b>" in text and "<b>bold" not in html
    (call,) = hook.calls
    assert [regression["model"] for regression in call["regressions"]] == ["slow", "<b>bold</b>"]


def test_failures_alone_send_a_mail_and_good_news_sends_none(load, mail_server):
    load(100)
    load(150)
    send()
    assert mail_server.mails == []
    load(0)
    send()
    assert [mail["Subject"] for mail in mail_server.mails] == ["[Roundhouse] batch3 1.3: 1 failed case"]


def test_a_mail_server_that_is_down_loses_nothing(load, mail_server):
    mail_server.stop()
    load(100)
    load(50)
    send()
    assert Result.objects.alerts().count() == 1 and Message.objects.get().problem
    mail_server.start()
    Message.objects.update(next_try_at=timezone.now())
    send()
    assert len(mail_server.mails) == 1


def test_news_waits_for_a_process_that_can_send_it_but_not_for_ever(load, hook, settings):
    settings.ROUNDHOUSE_NOTIFY_WEBHOOK = ""
    load(0)
    Batch.objects.update(updated_at=timezone.now() - timedelta(days=8))
    load(0)
    send()
    settings.ROUNDHOUSE_NOTIFY_WEBHOOK = hook.url
    send()
    assert [call["batch"] for call in hook.calls] == ["batch2 1.2"]


def test_a_sweep_is_one_message_once_all_of_it_has_ended(transactional_db, write_job, hook):
    stored_run(write_job(), 100)
    *runs, last = queue(write_job(), sweep={"lr": [0.1, 0.2, 0.3]}).runs.all()
    for run in runs:
        finish(run, 70)
    send()
    assert hook.calls == []
    last.let_go(State.FAILED, "It diverged.", "diverged")
    send()
    (call,) = hook.calls
    assert [regression["base"] for regression in call["regressions"]] == [100, 100]
    assert [case["name"] for case in call["failed"]] == [f"run {last}"]
