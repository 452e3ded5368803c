"""Everything that a node may say. Nothing else gets past `parse`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from scheduler_app.engine.machines import Amount, Environment, Facts, Name, Untrusted, Usage, Whole, storable
from scheduler_app.wire.contract import MAX_OUTPUT_DIR_FILES, MAX_PROCESSES
from scheduler_app.wire.frames import ProtocolError, parse_message

Text = Annotated[str, AfterValidator(storable)]
Paragraph = Annotated[Text, AfterValidator(lambda text: text[-20_000:])]
Tally = Annotated[int, Field(ge=0, lt=2**40)]
Metrics = dict[Annotated[Text, AfterValidator(lambda name: name[:200])], float]


class Alive(Untrusted):
    type: Literal["alive", "progress"]


class Printed(Untrusted):
    type: Literal["output"]
    text: Text


class Status(Untrusted):
    type: Literal["status"]
    state: Literal["BUILDING", "STARTING"]
    text: Paragraph


class Caution(Untrusted):
    type: Literal["warning"]
    text: Paragraph


class Sample(Untrusted):
    type: Literal["usage"]
    usage: Usage


class Error(Untrusted):
    type: Literal["error"]
    text: Paragraph
    signature: Name  # empty where the node is at fault, not the job


class Exited(Untrusted):
    type: Literal["exited"]
    code: int = Field(ge=-255, le=255)


class FactsMessage(Untrusted):
    type: Literal["facts"]
    facts: Facts


class Need(Untrusted):
    type: Literal["need"]
    digest: Name


class Described(Untrusted):
    name: Name
    role: Literal["trainable", "buffer", "frozen"]
    dtype: Name
    shape: tuple[Tally, ...] = Field(max_length=32)
    aliases: tuple[Name, ...] = ()
    digest: Name = ""


class Ready(Untrusted):
    type: Literal["ready"]
    pids: list[Tally] = Field(min_length=1, max_length=MAX_PROCESSES)
    environment: Environment
    tensors: list[Described]
    dataset_size: Whole | None
    evaluates: bool
    writes_files: bool


class Weights(Untrusted):
    type: Literal["weights"]
    size: Whole


class Synced(Untrusted):
    type: Literal["synced"]
    digest: Name


class Update(Untrusted):
    type: Literal["update"]
    ticket: Name
    digest: Name
    steps: Tally
    batches: Tally
    samples: Tally
    seconds: Amount
    cursors: list[tuple[Tally, Tally]]  # one for each process
    peak_memory: Whole
    metrics: Metrics
    buffers: list[Tally]
    size: Whole


class Evaluation(Untrusted):
    type: Literal["evaluation"]
    metrics: Metrics


class Files(Untrusted):
    type: Literal["files"]
    files: dict[Name, Whole] = Field(max_length=MAX_OUTPUT_DIR_FILES)
    size: Whole


Reply = Need | Ready | Weights | Synced | Update | Evaluation | Files | FactsMessage
Message = Reply | Alive | Printed | Status | Caution | Sample | Error | Exited
_adapter: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def parse(body: bytes) -> Message:
    try:
        return _adapter.validate_python(parse_message(body))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise ProtocolError(f"a message with a bad {storable(where)[:100] or 'type'}") from None
