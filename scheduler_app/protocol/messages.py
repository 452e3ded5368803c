"""Every message between the coordinator and a worker.

A worker's life, with the coordinator's messages on the left:

    Setup                     ->
                              <-  FilesLeft     if the rank's last start left files, which are fetched first
                              <-  NeedRecords   if the node lacks the job's snapshot; then NeedRanges of it
    File + data               ->
                              <-  NeedLeftBehind
    File + data               ->
                              <-  NeedFiles     for what earlier starts of a script wrote
    File + data               ->
                              <-  NeedData      for each piece of `data` or starting weights that it lacks
    File + data               ->
                              <-  Ready
    SendWeights               ->                to one worker of a new run
                              <-  Weights + data
    Base + data               ->                a fragment of the shared weights, whenever the worker's is old
                              <-  Synced
    Train                     ->                one interval of training; with overlap, several are sent ahead
                              <-  Update + data
                              <-  Changed       if training has changed the model's description
    SendTensors               ->
                              <-  Weights + data
    Describe                  ->
    Evaluate + data           ->
                              <-  Evaluation
    SendFiles                 ->
                              <-  FilePart + data, for each MiB of each file; then FilesSent
    FilesKept                 ->

A script sends Started at once, and Ready when it joins, if it ever does. It is never asked to evaluate.

    Restore + data            ->                before its first Train
                              <-  Looking       it waits for a Train that ends at its step
                              <-  WantExact     to save the model, where the base is compressed
    Exact + data              ->
                              <-  Kept + data   after a Train that names it the keeper, or after Keep
                              <-  Finishing     its loop is over, and it answers a Train only when hurried
    Final + data              ->
                              <-  Exited

A program with a world of ranks also sends Collective, at any time, and waits for Collected. It sends WantFile
for what another machine has written, and gets it in SharedParts.

Where a node merges, the supervisor is given a Route. A Posted then follows each Update, Kept and first
Weights in place of the data, and a Fetch stands for each message that has weights (worker/node/courier.py).

Hurry and Reset cut training short. Ping and Alive are heartbeats, and every `Notice` may come at any time,
even between the data frames of another message. The worker ends when its stream does, unless
it is a remote one whose link was cut. Then a new stream begins with Attach, which is answered by Attached, or
with Dismiss or another Setup (worker/node/relay.py).

A worker believes the coordinator. The coordinator believes nothing: it validates each message against these
annotations (engine/sessions/link.py) before it looks at it. Any change here raises VERSION.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, TypedDict

from scheduler_app.protocol.contract import MAX_OUTPUT_DIR_FILES, MAX_PROCESSES
from scheduler_app.protocol.frames import HEADER, MESSAGE, Bytes, parse_message

VERSION = 3
MAX_NAME = 1000
MAX_PIECES_AHEAD = 32
LEAVING = 2**40 - 1  # as the number of a Collective: the worker makes no more in that world
SHARED_FOLDER = "shared"  # in a rank's folder
ANSWERS_PIPE = "collected"  # in a rank's folder
COLLECTIVE_CHARACTERS = 12 << 20  # in one Collected
MAX_CURVE_POINTS = 20_000  # in one message
DATA_CHANGED = (
    "The data {name} has changed since it was submitted. Put it back as it was and resume, "
    "or submit again, with init-from to keep what was learnt."
)


class Checked:
    """An annotation that pydantic enforces on the coordinator. A node has no pydantic, and ignores it."""

    def __init__(self, clean: Callable[[str], str] | None = None, **limits: float | str) -> None:
        self.clean, self.limits = clean, limits

    def __get_pydantic_core_schema__(self, source: type, schema_of: Callable[[type], Any]) -> Any:
        schema = {**schema_of(source), **self.limits}
        cleaning = {"type": "no-info", "function": self.clean}
        return {"type": "function-after", "function": cleaning, "schema": schema} if self.clean else schema


def storable(text: str) -> str:
    """Databases refuse NUL and lone surrogates."""
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()


Name = Annotated[str, Checked(storable, max_length=MAX_NAME)]
Names = Annotated[list[Name], Checked(max_length=MAX_OUTPUT_DIR_FILES)]
Paragraph = Annotated[str, Checked(lambda text: storable(text[-20_000:]))]
Count = Annotated[int, Checked(ge=0, lt=2**40)]
Size = Annotated[int, Checked(ge=0, lt=2**53)]
Amount = Annotated[float, Checked(ge=0, lt=2**53, allow_inf_nan=False)]
MetricName = Annotated[str, Checked(lambda name: storable(name[:200]))]
Metrics = dict[MetricName, float]
Restarts = Literal["in place", "from a restore point", "from its files", "from its top"]
BaseForm = Literal["whole", "step", "own", "lost"]
ParcelName = Annotated[str, Checked(pattern=r"^[a-z0-9-]{1,80}$")]
Range = tuple[int, int]  # positions in the endless stream of shuffled epochs, end excluded
Cursor = tuple[Count, Count]  # where a process stands in its own iterable: the epoch, and batches into it


_as_json = json.JSONEncoder(separators=(",", ":"), default=vars).encode


class Message:
    def as_fields(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **vars(self)}

    def frame(self) -> bytes:
        body = _as_json(self.as_fields()).encode()
        return HEADER.pack(MESSAGE, len(body)) + body


class ToWorker(Message):
    """Its fields are plain JSON, so that a worker needs no library to read it."""

    kinds: ClassVar[dict[str, type[ToWorker]]] = {}

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls


class FromWorker(Message):
    kinds: ClassVar[dict[str, type[FromWorker]]] = {}

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls


def read_trusted(body: bytes | bytearray) -> ToWorker:
    return message_of(parse_message(body))


def message_of(fields: dict[str, Any]) -> ToWorker:
    return ToWorker.kinds[fields.pop("type")](**fields)


def is_a(kind: type[Message], body: Bytes) -> bool:
    """Without parsing it."""
    start = b'{"type":"%s"' % kind.__name__.encode()
    return bytes(body[: len(start)]) == start


# From the coordinator.


class Training(TypedDict):
    """The settings that a worker acts on."""

    nodes: int
    seed: int
    lr: float
    batch_size: int
    accumulate: int
    params: dict[str, Any]
    precision: str
    compile: bool
    loader_workers: int
    compress: str
    gpus: int | None
    mem: float | None
    profile: bool
    find_max_batch: bool


class Data(TypedDict):
    """One entry of the setting `data`, or the starting weights."""

    name: str  # in the project, as protocol/outside.py writes it
    digest: str  # of its manifest
    path: str  # where the worker reads it in place, or "" if the node needs a copy


class Recipe(TypedDict):
    """What the environment is made from. spec/recipe.py describes the fields that have no comment."""

    dependencies: list[str]
    setup: str  # a shell command, or ""
    start: str  # the folder of the snapshot that it runs in
    project: str  # its name. What one project's build wrote is not for another.
    package: str  # the folder that is installed, or ""
    must_install_package: bool
    source: str
    file: str
    python: str
    indexes: list[str]
    constraints: list[str]
    pins: list[str]
    cuda: str
    variables: list[str]
    inputs: list[str]


class LeftBehind(TypedDict):
    """A file or folder that did not go along."""

    path: str  # from the top of the project
    holds: list[str] | None  # a folder's names, if they are known
    is_listed: bool  # whether code that lists the folder around it would want it
    why: str
    fix: str


@dataclass(frozen=True)
class Probe(ToWorker):
    """Instead of Setup: the worker answers with Facts, and ends."""


@dataclass(frozen=True)
class Attach(ToWorker):
    """Instead of Setup: the stream goes on from one that was cut."""

    run: str
    seat: str
    attempt: int
    received: int  # bytes, since the Setup


@dataclass(frozen=True)
class Dismiss(ToWorker):
    """Instead of Setup: ends the run's workers on these seats, and then the stream."""

    run: str
    seats: str  # a glob
    keeps_state: bool
    keeps_files: bool = True  # that have not come back


@dataclass(frozen=True)
class Setup(ToWorker):
    run: str
    attempt: int
    lasts: float | None  # seconds that it outlives its link, if it does
    takes_over: bool  # whether to go on with a worker, or an optimizer's state, that the run has left there
    attaches: bool  # whether to go on with a script that runs there, or has ended
    start: float  # when, by the coordinator's clock. It tells the files of one start from another's
    rank: int
    processes: int
    seat: str  # a newer worker with the same seat on a machine ends the older one
    gpus: list[str]  # UUIDs
    threads: int | None  # for each process; None takes every core
    bundle: str  # the job's zip, by its SHA-256
    entry: str  # from the start folder; "" for a command
    args: list[str] | None  # of a script, or all of a command's words; None for a job
    most_file_bytes: int
    data: list[Data]
    recipe: Recipe
    defaults: dict[str, Any]  # of the job's parameters
    cache_name: str
    starting_weights: Data | None
    training: Training
    variables: dict[str, str]
    secrets: dict[str, str]
    cursors: list[Cursor]  # so that winding an iterable forward holds up no round
    most_fragments: int  # the model is cut into fewer if it is tiny
    measures: bool  # one worker of a run makes the measurements that `training` asks for
    traced_round: int
    link_timeout: float
    logs: bool  # whether to send Log
    resumes: bool  # the program goes on from its own checkpoint
    merges_each_step: bool
    place: list[int] | None  # of the restore point that a script starts at, as Kept gave it
    trial_steps: int = 0  # that a script's dry run takes
    # These are folders of the snapshot.
    start_folder: str = "."
    python_path: list[str] = field(default_factory=list)
    version: int = VERSION

    @property
    def is_command(self) -> bool:
        """It is run once for all of the worker's processes, and not in our own."""
        return self.args is not None and not self.entry.lower().endswith(".py")


@dataclass(frozen=True)
class File(ToWorker):
    size: int


@dataclass(frozen=True)
class Ping(ToWorker):
    received: int


@dataclass(frozen=True)
class SendWeights(ToWorker):
    frozen: bool


@dataclass(frozen=True)
class SendBase(ToWorker):
    """Answered by Weights, with the base and its buffers as they are at this place in the stream."""


@dataclass(frozen=True)
class SendTensors(ToWorker):
    """Answered by Weights, with these in their own types, or with none if the worker's differ."""

    tensors: list[dict[str, Any]]  # TensorInfo


@dataclass(frozen=True)
class Describe(ToWorker):
    """The run's model, where that is not as the worker built it. It voids the base and every Train so far."""

    tensors: list[dict[str, Any]]  # TensorInfo


@dataclass(frozen=True)
class Base(ToWorker):
    """Brings one fragment of the worker's base up to date.

    The data is the fragment in fp32 if `whole`, its encoded change since the version before if `step`, and
    nothing if `own`: the worker then takes what make_model gave it. The listed buffers follow.
    One that was `lost` with its depot has no data at all, and is answered as one that does not match.
    """

    fragment: int
    form: BaseForm
    buffers: list[int]
    digest: str  # of the result, where it could differ
    interval: int  # the last one that merged this fragment, or -1
    merged_yours: bool  # whether the worker's last update of this fragment is in it

    def as_lost(self) -> Base:
        return replace(self, form="lost", buffers=[])


@dataclass(frozen=True)
class Interval:
    """The training between two merges. It is a whole round, unless the model is cut into fragments."""

    number: int
    round: int
    fragments: list[int]  # those that are merged at its end
    step: int  # of the run, at its start
    steps: int
    seconds: float | None  # if given, it lasts that long, whatever `steps` says
    progress: tuple[float, float, float]  # its start, its length and the run's length, in rounds or steps
    ends_round: bool
    evaluates: bool  # an evaluation follows it
    is_last: bool
    # The rest is for scripts.
    voids_from: int | None = field(default=None, kw_only=True)  # it replaces the intervals from this one on
    keeper: int | None = field(default=None, kw_only=True)  # all keep their state after it; this one sends it

    @property
    def end(self) -> int:
        return self.step + self.steps

    @property
    def share_left(self) -> float:
        """Of a job's run, after it."""
        start, length, total = self.progress
        return 0.0 if self.is_last else max(0.0, 1 - (start + length) / total)


@dataclass(frozen=True)
class Train(Interval, ToWorker):
    id: int  # unique within an attempt
    ranges: list[Range]  # more data, to be used after all that the worker was dealt before
    cursors: list[Cursor] | None  # given where the worker starts afresh, from the base and from these
    lr: float  # this and the next may have been changed since the Setup
    nodes: int
    careful: bool  # check each step for values that are not finite, although that waits for the device


@dataclass(frozen=True)
class Hurry(ToWorker):
    """The others are done with this interval, so end it after the current step."""

    interval: int


@dataclass(frozen=True)
class Reset(ToWorker):
    """Drop every Train so far, with its data, and the optimizer's state: it diverged or ran out of data."""


@dataclass(frozen=True)
class Evaluate(ToWorker):
    size: int  # of the exact weights and buffers that follow; 0 means the base that the worker holds


@dataclass(frozen=True)
class Restore(ToWorker):
    """Where a script starts. The data is its state, unless its node has that, or there is none."""

    step: int
    behind: list[int]  # how many steps each fragment of the base lacks of that
    cursor: Cursor
    name: str  # of the state, or ""
    sizes: list[int]  # of its parts that follow
    prefix: str  # for the names of the states that it keeps from now on


@dataclass(frozen=True)
class Keep(ToWorker):
    """Keep the script's state as soon as its loop allows, and send it."""


@dataclass(frozen=True)
class Exact(ToWorker):
    size: int  # of the exact weights and buffers that follow


@dataclass(frozen=True)
class Final(ToWorker):
    size: int  # of the exact weights and buffers that follow
    step: int


@dataclass(frozen=True)
class Collected(ToWorker):
    """Answers a Collective. Like Ping, it may come between the data frames of another message."""

    world: int
    number: int
    parts: list[str | None]  # of each worker, but for its own. None for one that is gone


@dataclass(frozen=True)
class SharedPart(ToWorker):
    """Answers WantFile. It too may come between the data frames of another message."""

    name: str
    ticket: str
    modified: int
    offset: int
    data: str | None  # base64. None if the file cannot be had
    is_last: bool


@dataclass(frozen=True)
class SendFiles(ToWorker):
    skip: list[str]  # those of a lower rank
    # "finished" leaves out what is still being written. "last" pauses the job for good, and marks those.
    which: Literal["finished", "last", "all"]


@dataclass(frozen=True)
class FilesKept(ToWorker):
    refused: list[str]  # of the names that were sent, removed or spare


# For the supervisor's courier. All but Fetch may come between the data frames of another message.


class Address(TypedDict):
    host: str
    port: int
    user: str
    host_key: str


class Door(TypedDict):
    number: int  # of its depot
    seat: str
    address: Address | None  # None on the depot's own machine
    key: str  # the private one that opens it


@dataclass(frozen=True)
class Route(ToWorker):
    door: Door | None  # None until there is another depot
    keeps: int  # bytes of its last updates
    patience: float  # seconds of failures after which it says CutOff


@dataclass(frozen=True)
class Fetch(ToWorker):
    """Answered by Fetched."""

    message: dict[str, Any]
    depot: int
    parcel: str  # the data of that message
    size: int


@dataclass(frozen=True)
class Repost(ToWorker):
    """The depot that had this update is gone. Answered by Discarded, if the worker lacks it too."""

    parcel: str


@dataclass(frozen=True)
class TryDoor(ToWorker):
    """Put so many bytes there, and get them back. Answered by TriedDoor or CutOff."""

    door: Door
    size: int


@dataclass(frozen=True)
class CloseDoors(ToWorker):
    """The coordinator merges."""


@dataclass(frozen=True)
class Echo(ToWorker):
    text: str


ForCourier = Route | Repost | TryDoor | CloseDoors | Echo


# From a supervisor to its trainers, before it passes the coordinator's messages on.


@dataclass(frozen=True)
class Launch(ToWorker):
    python: str
    variables: dict[str, str]
    may_stay: bool  # the forked process will do, if it has torch loaded


@dataclass(frozen=True)
class Rejoin(ToWorker):
    """Another coordinator has taken over. Like KeepState, it may cut short the data of the message before."""


@dataclass(frozen=True)
class KeepState(ToWorker):
    pass


@dataclass(frozen=True)
class Workspace(ToWorker):
    index: int  # of the process within its worker
    folder: str
    cache_dir: str
    output_dir: str
    starting_weights: str | None
    rendezvous: str
    leash: str  # a named pipe, for a script's witness (worker/processes.py)
    kept_state: str  # where the optimizers' state is, or is to be
    began: int = 0  # in nanoseconds; a file that is newer was written by this start
    watching: str = ""  # the path of the Brief for commands/watching.py
    is_taken: bool = False  # another process of the command has joined the run


# From a worker.


@dataclass(frozen=True)
class Alive(FromWorker):
    """From the supervisor, whatever the job is doing."""

    received: Size


@dataclass(frozen=True)
class Progressing(FromWorker):
    """From a trainer that has taken a step, or is waiting for the coordinator."""


@dataclass(frozen=True)
class Printed(FromWorker):
    text: Annotated[str, Checked(storable)]


@dataclass(frozen=True)
class Log(FromWorker):
    text: Paragraph


@dataclass(frozen=True)
class Status(FromWorker):
    state: Literal["BUILDING", "STARTING"]
    text: Paragraph


@dataclass(frozen=True)
class Warn(FromWorker):
    text: Paragraph


@dataclass(frozen=True)
class Note(FromWorker):
    text: Paragraph


@dataclass(frozen=True)
class Sample(FromWorker):
    usage: dict[str, Any]  # engine.machines.Usage


@dataclass(frozen=True)
class Synced(FromWorker):
    fragment: Count
    matches: bool  # False if the result does not have the digest
    was_lost: bool = False  # so the base is as it was


@dataclass(frozen=True)
class Fetched(FromWorker):
    parcel: ParcelName
    has_come: bool  # False if its depot was lost first


@dataclass(frozen=True)
class Deposited(FromWorker):
    """A parcel other than an update is whole in the depot."""

    parcel: ParcelName


@dataclass(frozen=True)
class Discarded(FromWorker):
    parcel: ParcelName


@dataclass(frozen=True)
class CutOff(FromWorker):
    depot: Count
    problem: Paragraph


@dataclass(frozen=True)
class TriedDoor(FromWorker):
    depot: Count


@dataclass(frozen=True)
class ErrandDone(FromWorker):
    ticket: Count
    problem: Paragraph  # "" if it went well


@dataclass(frozen=True)
class Echoed(FromWorker):
    text: str


@dataclass(frozen=True)
class Error(FromWorker):
    text: Paragraph
    signature: Name  # equal for the same fault on other workers; empty where the node is at fault


@dataclass(frozen=True)
class Exited(FromWorker):
    code: Annotated[int, Checked(ge=-255, le=255)]


@dataclass(frozen=True)
class FilePart(FromWorker):
    """Its one data frame follows at once, unless the file is empty. So files never hold up an update."""

    name: Name
    size: Size
    offset: Size
    modified: Annotated[int, Checked(ge=0, lt=2**63)] = 0  # with the size and the next two, a files.Entry
    mode: Annotated[int, Checked(ge=0, le=0o777)] = 0o644
    link: Name = ""
    is_unfinished: bool = False


@dataclass(frozen=True)
class FilesSent(FromWorker):
    start: Amount  # from the Setup of the worker that wrote them
    removed: Names
    spare: Names  # sent before, and now past the limit, since others are worth more
    left: Count  # those that should have come, and did not
    folder: Name  # where they are
    held_for: Amount = 0.0  # the age of the oldest closed file that still waits for the rest of its save


@dataclass(frozen=True)
class FilesLeft(FromWorker):
    """The worker waits until they have been fetched."""


@dataclass(frozen=True)
class NeedFiles(FromWorker):
    names: list[Name] | None  # each is answered by a File. None asks for their list, as JSON


@dataclass(frozen=True)
class PastTraining(FromWorker):
    """To a coordinator that attaches, before Ready: the script has had its final weights."""


@dataclass(frozen=True)
class Started(FromWorker):
    pids: Annotated[list[Count], Checked(min_length=1, max_length=MAX_PROCESSES)]
    environment: dict[str, Any]  # engine.machines.Environment, as far as it is known without torch


@dataclass(frozen=True)
class Planned(FromWorker):
    steps: Count
    by_epochs: bool = False  # more workers would each take fewer


@dataclass(frozen=True)
class LoneSteps(FromWorker):
    """The steps of a dry run have been taken, by a script that has not joined."""

    step_seconds: Amount
    parameters: Size
    peak_memory: Size


@dataclass(frozen=True)
class Order(FromWorker):
    """How a pass over a shard begins, which must be the same on every worker."""

    name: Name  # of the loader and the pass
    digest: Name


@dataclass(frozen=True)
class FirstStep(FromWorker):
    fingerprints: Annotated[list[Name], Checked(max_length=2)]  # of its batch and of its gradient


@dataclass(frozen=True)
class CannotGoOn(FromWorker):
    """The script's loop would begin at its top again after a restart."""

    advice: Paragraph


@dataclass(frozen=True)
class Result(FromWorker):
    """From `run.log(eval=True)`."""

    metrics: Metrics


@dataclass(frozen=True)
class Curves(FromWorker):
    """Steps with their values, in order. Steps that were sent before have been taken again."""

    points: dict[MetricName, Annotated[list[tuple[Count, float]], Checked(max_length=MAX_CURVE_POINTS)]]


@dataclass(frozen=True)
class NeedData(FromWorker):
    digest: Name
    piece: Count | None  # None asks for the manifest
    left: Size  # the bytes that the node lacks, from this piece on


@dataclass(frozen=True)
class DataLeft(FromWorker):
    """From a node that has all of it, or is getting it from another."""

    digest: Name
    left: Size
    problem: Paragraph = ""  # why it has given that one up


@dataclass(frozen=True)
class Collective(FromWorker):
    """A machine's part in a collective of the program's, or some of that."""

    world: Count
    number: Count
    data: Annotated[str, Checked(max_length=COLLECTIVE_CHARACTERS)]  # base64


@dataclass(frozen=True)
class WantFile(FromWorker):
    name: Name
    worker: Count  # that has written it
    modified: Annotated[int, Checked(ge=0, lt=2**63)]  # then, or later
    ticket: Name


def collective_part_bytes(nodes: int) -> int:
    """So many from each machine fit into one Collected."""
    return COLLECTIVE_CHARACTERS // nodes * 3 // 4 - 8


ScriptNotice = (
    Collective | WantFile | Started | PastTraining | Planned | FirstStep | CannotGoOn | Order | Result
)
CourierNotice = Fetched | Deposited | Discarded | CutOff | TriedDoor | Echoed | ErrandDone
Notice = (
    Alive
    | Progressing
    | Printed
    | Log
    | Status
    | Warn
    | Note
    | Sample
    | Curves
    | Synced
    | Error
    | Exited
    | FilesSent
    | FilesLeft
    | NeedFiles
    | NeedData
    | DataLeft
    | LoneSteps
    | ScriptNotice
    | CourierNotice
)


@dataclass(frozen=True)
class Facts(FromWorker):
    facts: dict[str, Any]  # engine.machines.Facts


@dataclass(frozen=True)
class Attached(FromWorker):
    received: Size | None  # None if that worker is no longer there


@dataclass(frozen=True)
class NeedRecords(FromWorker):
    """Of the snapshot. The File is JSON. It is compressed with zlib, as are those of the next two."""


@dataclass(frozen=True)
class NeedRanges(FromWorker):
    """Their bytes come end to end, in as many Files as it takes."""

    ranges: list[tuple[Size, Size]]  # offsets and sizes


@dataclass(frozen=True)
class NeedLeftBehind(FromWorker):
    """It is no part of Setup, since it may change while a worker lasts."""


@dataclass(frozen=True)
class TensorInfo:
    name: Name
    role: Literal["trainable", "buffer", "frozen"]
    dtype: Name
    shape: Annotated[tuple[Count, ...], Checked(max_length=32)]
    aliases: tuple[Name, ...] = ()  # other names of a tied tensor
    digest: Name = ""  # of a frozen one


@dataclass(frozen=True)
class Ready(FromWorker):
    pids: Annotated[list[Count], Checked(min_length=1, max_length=MAX_PROCESSES)]
    environment: dict[str, Any]  # engine.machines.Environment
    tensors: list[TensorInfo]
    dataset_size: Size | None  # None where the job splits its own data
    evaluates: bool
    writes_files: bool
    kept: Annotated[list[Name], Checked(max_length=1000)] = field(default_factory=list)  # states on its node
    waits_for_all: bool = False  # its script could take in no latecomer
    step: Count | None = None  # of a script that an earlier coordinator has left in its training
    restarts: Restarts = "in place"
    brings_weights: bool = False  # its model is the start, even if the run has a checkpoint
    was_outrun: bool = False  # that script's loop is over, and its model may hold merges of later steps
    optimizers: Annotated[list[Name], Checked(max_length=1000)] = field(default_factory=list)  # their classes
    python: Name = field(default_factory=lambda: sys.executable)  # with which its node could merge


@dataclass(frozen=True)
class Changed(FromWorker):
    """Tensors have changed role or shape. It comes before the update that ends a round."""

    tensors: list[TensorInfo]


@dataclass(frozen=True)
class Weights(FromWorker):
    """The data is the trainable weights in fp32, the buffers, and the frozen weights if asked for."""

    size: Size
    is_start: bool = False  # a Merger is to start from them


@dataclass(frozen=True)
class Posted(FromWorker):
    """In place of the data of the message before."""

    parcel: Annotated[ParcelName, Checked(pattern=r"^in-[a-f0-9]{24}$")]
    depot: Count | None  # to which it is on its way


@dataclass(frozen=True)
class Update(FromWorker):
    """Answers a Train, and with it all earlier ones.

    The data is the encoded difference between the base and the worker's weights in that Train's fragments,
    then the listed buffers. Their checksum follows, which `size` does not count. The figures cover all
    training since the last Update.
    """

    train_id: Count
    steps: Count
    batches: Count
    samples: Count
    skipped: Count  # steps whose batch was set aside
    complete: bool  # it took all its steps
    seconds: Amount  # of training, by the worker's clock
    cursors: list[Cursor]  # one for each process
    peak_memory: Size
    metrics: Metrics
    buffers: list[Count]
    size: Size
    step: Count = 0  # that a script has reached


@dataclass(frozen=True)
class Evaluation(FromWorker):
    metrics: Metrics
    seconds: Amount


@dataclass(frozen=True)
class Looking(FromWorker):
    step: Count


@dataclass(frozen=True)
class WantExact(FromWorker):
    pass


@dataclass(frozen=True)
class Kept(FromWorker):
    """The data is the script's state at a merge: all but its optimizers' moments, and then those."""

    step: Count
    sizes: tuple[Size, Size]
    seconds: Amount  # that the training stood still for it
    place: Annotated[list[Count], Checked(max_length=8)] = field(default_factory=list)  # for Setup


@dataclass(frozen=True)
class Finishing(FromWorker):
    step: Count
