import os
import subprocess
from pathlib import Path

from django.conf import settings

from scheduler_app.actions import store
from scheduler_app.errors import BadInput
from scheduler_app.models import Job
from scheduler_app.spec.bundle import pack
from scheduler_app.spec.examples import own_or_example


def examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted(settings.ROUNDHOUSE_EXAMPLES.glob("*.py"))}


def snapshot(source: Path) -> Job:
    """Checks and stores a job: a file, a folder, a zip, or the name of an example."""
    source = own_or_example(source, str(source), examples())
    if not os.path.exists(source):  # noqa: PTH110  (Path raises on a name that is too long)
        raise BadInput(
            f"There is no file {source}. Give the path of a job (a .py file, folder or zip) "
            f"or the name of an example: {', '.join(examples())}.",
            "job",
        )
    with store.draft() as draft:
        try:
            bundle = pack(source, draft)
        except OSError as error:
            raise BadInput(f"Cannot read {error.filename or source}: {error.strerror}.", "job") from None
        digest = store.keep(draft)
    folder = source if source.is_dir() else source.parent
    identity = {
        "name": bundle.name,
        "digest": digest,
        "entry": bundle.entry,
        "commit": _git(folder, "rev-parse", "--verify", "HEAD"),
        "branch": _git(folder, "branch", "--show-current"),
    }
    job = Job.objects.filter(**identity).first() or Job(**identity)
    # A job that an earlier version stored gains what this one can tell of it.
    if job.declared != (declared := bundle.outline.model_dump()):
        job.declared = declared
        job.save()
    return job


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
