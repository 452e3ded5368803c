"""A full disk is called by its name, and what was refused does not stay on the disk."""

import errno
import os
import shutil
import zipfile
from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError, call_command
from django.utils import timezone

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.models import Job
from scheduler_app.models.jobs import stored_file
from tests.conftest import TINY_JOB
from tests.dashboard.people import queue

pytestmark = pytest.mark.django_db(transaction=True)


def stored():
    return set(stored_file("").glob("*")), set(Job.objects.all())


def upload(comment):
    return SimpleUploadedFile("tiny.py", f"{TINY_JOB}# {comment}".encode())


def test_train_and_resume_name_a_full_disk(on_full_disk, write_job, tmp_path):
    with zipfile.ZipFile(tmp_path / "job.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("job.py", TINY_JOB)
        archive.writestr("data.bin", bytes(4 << 20))
    actions.stop((stopped := queue(write_job())).runs.all())
    for done in (on_full_disk("train", archive.filename, free_kib=1024), on_full_disk("resume", stopped)):
        assert done.returncode == 1
        assert (
            done.stderr
            == f"Error: The disk of {tmp_path / 'disk'} is full. Make room on it, then try again.\n"
        )


def test_so_do_the_pages_and_the_api(admin_client, write_job, monkeypatch):
    form = f"/submit/?job={actions.snapshot(write_job()).pk}"

    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    api = admin_client.post("/api/experiments", {"job": upload("full")})
    assert api.status_code == 507 and "is full" in api.json()["detail"]
    for url in ("/submit/", form):
        page = admin_client.post(url, {"job": upload("full"), "name": "typed"})
        assert page.status_code == 507 and "is full. Make room" in page.text
    assert 'value="typed"' in page.text


def test_a_refused_job_is_not_kept_unless_it_was_there_before(admin_client, write_job):
    admin_client.post("/submit/", {"job": upload("a form is open on this")})
    before = stored()
    for comment in ("new", "a form is open on this"):
        reply = admin_client.post("/api/experiments", {"job": upload(comment), "settings": '{"nodes": 0}'})
        assert reply.status_code == 400
    with pytest.raises(CommandError, match="nodes cannot be 0"):
        call_command("train", str(write_job("# refused")), "--nodes", "0")
    assert stored() == before


def test_what_no_experiment_uses_goes_after_a_day(write_job):
    used, unused = queue(write_job("# used")).job, actions.snapshot(write_job("# unused"))
    Job.objects.update(created_at=timezone.now() - timedelta(hours=25))
    (draft := stored_file("draft-killed")).mkdir()
    os.utime(draft, (0, 0))
    fresh = actions.snapshot(write_job("# fresh"))
    assert {*Job.objects.all()} == {used, fresh}
    assert used.bundle.exists() and not unused.bundle.exists() and not draft.exists()


def test_wrong_starting_weights_are_refused_before_they_are_copied(write_job, tmp_path, monkeypatch):
    with (tmp_path / "model.pt").open("wb") as file:
        file.truncate(3 << 30)
    monkeypatch.setattr(shutil, "copyfile", lambda *_: pytest.fail("It was copied."))
    with pytest.raises(BadInput, match="not a safetensors file"):
        queue(write_job(), init_from=file.name)
    with pytest.raises(BadInput, match="is not a file"):
        queue(write_job(), init_from="/dev/zero")
