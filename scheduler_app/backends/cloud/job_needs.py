"""What a job needs of a rented machine, as far as its source and its earlier runs tell."""

import ast
import json
import math
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from scheduler_app.backends.cloud.traffic import ASSUMED_MODEL, Model
from scheduler_app.errors import BadInput
from scheduler_app.models import Job, JobRun, Rental, Worker
from scheduler_app.spec import source
from scheduler_app.spec.settings import Settings

MEMORY_MARGIN = 1.1
CUDA_CONTEXT_BYTES = 6 * 10**8  # torch's peak leaves this out.
MOST_SOURCE_BYTES = 2 << 20
MOST_PATHS = 5
COMPILES = re.compile(rb"torch[._]compile|\.compile\(\)|\btriton\b")
PATH = re.compile(r"(~|\.\.|[A-Za-z]:)?[/\\][^\0\n]{2,300}")
PERSONAL = re.compile(r"/(home|Users|mnt|media|Volumes)/|\.\./|[A-Za-z]:\\")
ON_EVERY_NODE = re.compile(r"/(dev|proc|sys|usr|bin|etc)(/|$)|/(var/)?tmp/?$|~/\.cache(/|$)")


def gpu_memory_for(peak_bytes: int) -> int:
    """In GB, as the setting `gpu-memory` takes it."""
    return math.ceil((peak_bytes * MEMORY_MARGIN + CUDA_CONTEXT_BYTES) / 2**30)


def with_known_memory(job: Job, runs: Sequence[Settings]) -> list[Settings]:
    """Where a run leaves the GPU open, asks for the memory that the same training has needed before."""
    earlier = Worker.objects.filter(
        run__experiment__job__digest=job.digest, environment__device="cuda", peak_memory__gt=0
    )
    needed: dict[str, float] = {}
    for worker in earlier.select_related("run").order_by("-pk")[:200]:
        # The card that it ran on was enough, however full it was.
        cards = [
            gpu["memory_total"] // 2**20 / 1000 for gpu in worker.usage.get("gpus", []) if gpu["memory_total"]
        ]
        gigabytes = min([gpu_memory_for(worker.peak_memory or 0), *map(math.floor, cards)])
        needed.setdefault(_workload(worker.run.spec), gigabytes)
    return [
        run
        if run.gpu_type or run.gpu_memory
        else run.model_copy(update={"gpu_memory": needed.get(_workload(run))})
        for run in runs
    ]


def known_model(job: Job | None, wanted: Settings) -> Model:
    """As the same training was last seen on rented machines, if it merges on one of them."""
    if not (job and wanted.may_merge_on_node):
        return ASSUMED_MODEL
    rented = Rental.objects.filter(experiment__job__digest=job.digest).values("experiment")
    for run in JobRun.objects.filter(experiment__in=rented, rounds_done__gt=0).order_by("-pk")[:200]:
        if _workload(run.spec) == _workload(wanted) and (model := Model.of(run)):
            return model
    return ASSUMED_MODEL


def _workload(run: Settings) -> str:
    return json.dumps([run.params, run.args, run.batch_size, run.precision], sort_keys=True)


def may_compile(job: Job) -> bool:
    return any(COMPILES.search(text) for _, text in _sources(job))


def path_warnings(job: Job, wanted: Settings, *, may_look: bool) -> list[str]:
    """A rehearsal runs on this machine, where such paths work. Only with `may_look` is its disk consulted."""
    given = [*map(str, wanted.params.values()), *(wanted.args or []), *wanted.variables.values()]
    places = {text.rpartition("=")[2]: "The settings name" for text in given} | dict(_texts(job, wanted))
    paths = [text for text in places if PATH.fullmatch(text) and not ON_EVERY_NODE.match(text)]
    if wanted.is_script:  # Its project and data may lie above it, and the node says what it misses there.
        paths = [path for path in paths if not path.startswith("../")]
    local = [path for path in paths if PERSONAL.match(path) or (may_look and _exists(path))]
    return [
        f"{places[path]} {path}, which no rented machine has. If it is read, put it in the job's folder "
        "or download it there. A rehearsal on this machine cannot show this."
        for path in local[:MOST_PATHS]
    ]


def _exists(path: str) -> bool:
    with suppress(OSError, RuntimeError, ValueError):
        return Path(path).expanduser().exists()
    return False


def _texts(job: Job, wanted: Settings) -> Iterator[tuple[str, str]]:
    """Each string in the job's source, with where it stands. Of a project, only its script's folder."""
    scripts = [word for word in (job.entry, *(wanted.args or [])) if word.endswith(".py")]
    folders = {posixpath.dirname(job.outline.layout.from_top(script)) for script in scripts}
    for name, text in _sources(job):
        if job.outline.contents.project and posixpath.dirname(name) not in folders:
            continue
        with suppress(BadInput):
            for node in ast.walk(source.parse(name, text)):
                if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.strip("/. "):
                    yield node.value, f"{name}, line {node.lineno} names"


def _sources(job: Job) -> Iterator[tuple[str, bytes]]:
    """The main file comes first, as only so much is read."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(job.bundle) as bundle:
        left = MOST_SOURCE_BYTES
        main = job.outline.layout.from_top(job.entry)
        for member in sorted(bundle.infolist(), key=lambda member: member.filename != main):
            if member.filename.endswith(".py") and member.file_size <= min(left, source.MAX_BYTES):
                left -= member.file_size
                yield member.filename, bundle.read(member)
