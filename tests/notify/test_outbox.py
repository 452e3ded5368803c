import hmac
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from scheduler_app.models import Message
from scheduler_app.notify import post, send_messages
from tests.support import run_command, until

pytestmark = pytest.mark.django_db


def send_what_waits():
    Message.objects.update(next_try_at=timezone.now())
    send_messages()


def test_a_mail_server_that_is_down_loses_nothing(mail_server):
    mail_server.stop()
    post("first", "body", {})
    post("second", "body", {})
    send_messages()
    mail_server.start()
    first, second = Message.objects.order_by("id")
    assert (first.tries, second.tries) == (1, 0)
    assert "Check ROUNDHOUSE_EMAIL_URL" in first.problem

    send_what_waits()
    send_what_waits()
    assert sorted(mail["Subject"] for mail in mail_server.mails) == [
        "[Roundhouse] first",
        "[Roundhouse] second",
    ]
    assert not Message.objects.exists()


def test_a_refused_address_holds_up_no_other(mail_server):
    mail_server.refused.add("ops@example.org")
    post("subject", "body", {}, also_to=["bad\naddress", "owner@example.org", "", "ops@example.org"])
    send_messages()
    assert [mail["To"] for mail in mail_server.mails] == ["owner@example.org"]
    assert Message.objects.count() == 2
    assert "No such mailbox" in Message.objects.get(recipient="ops@example.org").problem


def test_a_failing_hook_is_tried_ever_later_with_the_same_id(hook, mail_server):
    hook.status = 503
    post("subject", "body", {"event": "test"})
    for wait in (15, 30, 60):
        before = timezone.now()
        send_what_waits()
        assert before <= Message.objects.get().next_try_at - timedelta(seconds=wait) <= timezone.now()
    send_messages()
    assert (len(hook.calls), len(mail_server.mails)) == (3, 1)

    hook.status = 200
    send_what_waits()
    assert len({call["id"] for call in hook.calls}) == 1
    assert not Message.objects.exists()


@pytest.mark.parametrize("url", ["secret-path", "http://[secret-path", "http://127.0.0.1:x/secret-path"])
def test_a_mistyped_hook_keeps_its_message_and_its_secret(settings, caplog, url):
    settings.ROUNDHOUSE_NOTIFY_WEBHOOK = url
    post("subject", "body", {})
    send_messages()
    assert "Check ROUNDHOUSE_NOTIFY_WEBHOOK" in caplog.text
    assert "secret-path" not in caplog.text + str(Message.objects.values().get())


def test_a_hook_is_signed_and_its_text_mentions_nobody(hook, settings):
    settings.ROUNDHOUSE_WEBHOOK_SECRET = "shared"
    post("<!channel>", "a & b", {})
    send_messages()
    (call,) = hook.calls
    assert call["text"] == "&lt;!channel&gt;\na &amp; b"
    assert (
        call["headers"]["Roundhouse-Signature"]
        == "sha256=" + hmac.new(b"shared", call["raw"], "sha256").hexdigest()
    )


def test_a_slow_hook_locks_nothing_and_is_not_called_twice(transactional_db, hook):
    def send():
        send_messages()
        connection.close()

    hook.may_answer.clear()
    post("subject", "body", {})
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        until(lambda: hook.calls)
        send_messages()
        assert Message.objects.update(problem="") == 1
        hook.may_answer.set()
        sending.result()
    assert len(hook.calls) == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [("ROUNDHOUSE_EMAIL_URL", "smtp://me:pass/word@host"), ("ROUNDHOUSE_NOTIFY_ON", "failed,crashed")],
)
def test_a_mistyped_setting_is_named(variable, value):
    done = run_command("token", env={variable: value})
    assert done.returncode and variable in done.stderr
    assert "Traceback" not in done.stderr and "pass/" not in done.stderr


def test_discord_gets_content_that_fits_and_a_rejected_message_is_not_sent_for_ever(hook):
    hook.status = 400
    post("@everyone", "🙂" * 2000, {})
    for _ in range(3):
        send_what_waits()
    call = hook.calls[0]
    assert (call["content"], call["allowed_mentions"]) == ("@everyone\n" + "🙂" * 995, {"parse": []})
    assert Message.objects.get().next_try_at > timezone.now() + timedelta(days=365)
