"""The one model behind the flags, the form, the API and YAML.

Each group is a model with its own checks and derived values. `Settings` inherits them all, so every name
stays flat for users, and it checks only what spans two groups. stored.py has the form in the database.
"""

import os
import re
import shlex
from collections.abc import Callable, Container, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from scheduler_app.errors import Advice, BadInput, reworded, suggestion
from scheduler_app.protocol.contract import MAX_PROCESSES
from scheduler_app.spec.data import as_data_entries, checked_data
from scheduler_app.spec.parameters import as_json, shown, whole_number
from scheduler_app.spec.recipe import credentials_refusal, has_credentials
from scheduler_app.spec.variables import as_entries, checked

MAX_WORKERS = 256
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(whole_number)]
Positive = Annotated[float, Field(gt=0)]
Label = Annotated[str, Field(min_length=1, max_length=100)]
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]
DEFAULT_IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
# Pasted text often has blanks between a backslash and its line's end.
ESCAPE = re.compile(r"\\[ \t]*\r?\n|\\.")
SHELL_PIECE = re.compile(rf"""(?P<literal>'[^']*')|"(?:[^"\\]|\\[\s\S])*"|{ESCAPE.pattern}""")


def _bare_amount(given: Any) -> Any:
    text = " ".join(str(given).split())
    if shell := re.fullmatch(r"\S*sh(\.\d+)", text):
        raise ValueError(f"your shell replaced the $0. Write 0{shell[1]} without the $")
    written = re.fullmatch(r"(?:US)?\$? ?([\d.]+) ?(?:\$|USD)?(?: ?/ ?h(?:r|our)?)?", text, re.I)
    return written[1] if written else given


def _in_units(**units: float) -> BeforeValidator:
    """Reads a number with one of `units`, by their sizes, after it."""

    def read(given: Any) -> Any:
        written = re.fullmatch(r"(\d+(?:\.\d*)?)\s*([a-z%]+)", str(given).strip().lower())
        return float(written[1]) * units[written[2]] if written and written[2] in units else given

    return BeforeValidator(read)


def _any_case(given: Any) -> Any:
    word = given.strip().lower() if isinstance(given, str) else None
    return {"bfloat16": "bf16", "float32": "fp32"}.get(word, word) if word else given


def _on_or_off(given: Any) -> Any:
    """YAML may read `on` as true."""
    return ("on" if given else "off") if isinstance(given, bool) else given


def _sizes(base: int) -> BeforeValidator:
    ends = ("", "b", "ib")
    return _in_units(**{unit + end: base**power for power, unit in enumerate("mgt", -1) for end in ends})


Dollars = Annotated[float, Field(gt=0), BeforeValidator(_bare_amount)]
Memory = Annotated[Positive, _sizes(1024)]
Gigabytes = Annotated[float, _sizes(1000)]
Seconds = Annotated[Positive, _in_units(s=1, sec=1, m=60, min=60, h=3600)]
Minutes = Annotated[float, _in_units(s=1 / 60, sec=1 / 60, m=1, min=1, h=60)]
AnyCase = BeforeValidator(_any_case)
Share = Annotated[float, _in_units(**{"%": 0.01})]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def across_settings(check: Callable[[Any], None]) -> Any:
    """Marks a check of several settings. It skips partial ones, which a later layer may still complete."""

    def validate(settings: Any, info: ValidationInfo) -> Any:
        if info.context != "partial":
            check(settings)
        return settings

    return model_validator(mode="after")(validate)


def _storable(text: str | None) -> Any:
    return as_json(text)


def _joined_lines(text: str) -> str:
    """Takes out each backslash that ends a line, as a shell does outside single quotes."""
    return SHELL_PIECE.sub(lambda piece: piece[0] if piece["literal"] else _continued(piece[0]), text)


def _continued(piece: str) -> str:
    return ESCAPE.sub(lambda escape: "" if "\n" in escape[0] else escape[0], piece)


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    heading: ClassVar[str]


class TrainingSettings(Group):
    heading = "Training"

    nodes: int = setting(2, "Workers that train side by side", ge=1, le=MAX_WORKERS)
    rounds: Count = setting(10, "Times that the workers' weights are merged")
    steps: Count | None = setting(None, "Optimizer steps by each worker in the whole run, instead of rounds")
    local_steps: Count | None = setting(
        50, "Optimizer steps by each worker in a round; with steps, as few as the link can hide"
    )
    lr: float = setting(0.01, "Learning rate", ge=0)
    batch_size: Count = setting(32, "Samples in one process's batch")
    seed: int = setting(0, "Seeds the weights, the shuffle and dropout", ge=0, lt=2**63)
    accumulate: Count = setting(1, "Batches per optimizer step")
    init_from: str | None = setting(None, "Starting weights: a run's id or a safetensors file")

    _init_from_storable = field_validator("init_from")(_storable)


class JobSettings(Group):
    heading = "Job"

    params: dict[str, Any] = setting({}, "Values for the job's own parameters")
    sweep: dict[str, Any] = setting({}, "Values to try; every combination becomes a run")
    concurrency: Count = setting(1, "Runs of a sweep that may train at once")
    project: Label = setting("default", "A name that groups experiments")
    name: Label | None = setting(None, "A name for this experiment; the job's by default")
    data: list[str] = setting(
        [], "A file or folder of any size, which appears read-only in the working folder"
    )
    env: list[Verbatim] = setting([], "A variable for the job: NAME=VALUE, or a secret's NAME alone")
    args: list[Verbatim] | None = setting(None, "A script's arguments; {NAME} is filled from param or sweep")
    include: list[str] = setting([], "A hidden or ignored file, folder or pattern that goes along too")
    setup: str | None = setting(None, "A shell command that prepares each machine's environment, once")

    _labels_storable = field_validator("project", "name", "setup")(_storable)
    _data_as_entries = field_validator("data", mode="before")(as_data_entries)
    _data_checked = field_validator("data")(checked_data)
    _env_as_entries = field_validator("env", mode="before")(as_entries)
    _env_checked = field_validator("env")(checked)

    @field_validator("setup")
    @classmethod
    def _without_credentials(cls, command: str | None) -> str | None:
        if command and has_credentials(command):
            raise ValueError(credentials_refusal().rstrip("."))
        return command

    @field_validator("include", mode="before")
    @classmethod
    def _as_patterns(cls, given: Any) -> Any:
        patterns = [given] if isinstance(given, str | os.PathLike) else given
        if not isinstance(patterns, list | tuple):
            return given
        paths = [os.fspath(pattern) if isinstance(pattern, os.PathLike) else pattern for pattern in patterns]
        return [path.replace("\\", "/") if isinstance(path, str) else path for path in as_json(paths)]

    @field_validator("args", mode="before")
    @classmethod
    def _as_words(cls, given: Any) -> Any:
        """One text is split as a shell would, but nothing in it is expanded."""
        if isinstance(given, list):
            return as_json([str(word) if type(word) in (int, float) else word for word in given])
        return shlex.split(_joined_lines(as_json(given))) if isinstance(given, str) else given

    @property
    def is_script(self) -> bool:
        return self.args is not None

    @property
    def variables(self) -> dict[str, str]:
        """The entries of `env` that are not secrets, so they are stored, shown and never masked."""
        return dict(entry.split("=", 1) for entry in self.env if "=" in entry)

    @property
    def secret_names(self) -> list[str]:
        return [entry for entry in self.env if "=" not in entry]


class MachineSettings(Group):
    heading = "Machines"

    backend: Annotated[Literal["local", "inventory", "vast", "ray"], AnyCase] = setting(
        "local", "Where the workers run"
    )
    cpus: Positive | None = setting(None, "Cores for each worker")
    mem: Memory | None = setting(None, "Memory for each worker, in GiB")
    gpus: int | None = setting(None, "GPUs for each worker; a free one by default", ge=0, le=16)
    procs: int | None = setting(
        None, "Processes in each worker; one for each GPU by default", ge=1, le=MAX_PROCESSES
    )

    @across_settings
    def _one_process_for_each_gpu(self) -> None:
        if self.gpus and self.processes not in (1, self.gpus):
            fix = "Each process takes a GPU, so leave procs out"
            raise BadInput(f"procs is {self.procs} and gpus is {self.gpus}. {fix}.", "procs")

    @property
    def processes(self) -> int:
        """How many processes each worker has."""
        return self.procs or self.gpus or 1


class EvaluationSettings(Group):
    heading = "Evaluation"

    eval_every: Count | None = setting(None, "Rounds between evaluations; about 20 a run")
    best: str | None = setting(None, "Rank runs by METRIC:max or METRIC:min; a job also keeps its best model")
    patience: Count | None = setting(None, "Finish after so many evaluations without gain")
    keep_every: Count | None = setting(None, "Also keep the checkpoint of every Nth round")
    find_max_batch: bool = setting(False, "Also measure the largest batch that fits")
    profile: bool = setting(False, "Record a torch profiler trace of a few steps")

    @field_validator("best")
    @classmethod
    def _metric_and_direction(cls, best: str | None) -> str | None:
        if best is None:
            return None
        metric, _, direction = map(str.strip, as_json(best).rpartition(":"))
        if not metric or direction.lower() not in ("max", "min"):
            raise ValueError("write it as METRIC:max or METRIC:min, such as accuracy:max")
        return f"{metric}:{direction.lower()}"

    @across_settings
    def _patience_has_a_metric(self) -> None:
        if self.patience and not self.best:
            raise BadInput("patience needs a metric to watch. Set best, such as accuracy:max.", "patience")


class MethodSettings(Group):
    heading = "Method"

    strategy: Annotated[Literal["auto", "average", "diloco"], AnyCase] = setting(
        "auto", "How updates are merged; auto goes by the workers' optimizer"
    )
    overlap: Annotated[Literal["auto", "on", "off"], AnyCase, BeforeValidator(_on_or_off)] = setting(
        "auto", "Merge in fragments while training goes on; auto does so wherever weights are compressed"
    )
    fragments: int = setting(16, "Most parts in which the weights travel with overlap", ge=2, le=32)
    outer_lr: Positive = setting(0.8, "DiLoCo's outer learning rate")
    outer_momentum: float | None = setting(
        None, "DiLoCo's outer momentum; 0.6 for two workers, and up to 0.85 for more", ge=0, lt=1
    )
    outer_warmup: int | None = setting(
        None, "Rounds of plain averaging before DiLoCo starts; by default its momentum rises slowly", ge=0
    )
    outer_rise: int = setting(700, "Fewest steps over which DiLoCo's momentum rises", ge=0, le=10**9)
    outer_fall: float | None = setting(
        None, "Last share of a job in which that momentum falls; 0.04 where rounds fit the link", ge=0, le=1
    )
    compress: Annotated[Literal["auto", "none", "int8", "int4"], AnyCase] = setting(
        "auto", "How weights travel; auto is none on this machine, and int4 where the link sets the rounds"
    )
    merge_on: Annotated[Literal["auto", "coordinator", "node"], AnyCase] = setting(
        "auto", "Where updates are merged; auto takes a rented machine if that is faster"
    )
    round_seconds: Seconds | None = setting(None, "Train by the clock instead of local steps")
    precision: Annotated[Literal["fp32", "bf16"], AnyCase] = setting("fp32", "bf16 trains under autocast")
    loader_workers: int = setting(0, "Processes that load each worker's data", ge=0, le=256)
    compile: bool = setting(False, "Run the model through torch.compile")


class FailureSettings(Group):
    heading = "Failures"

    min_nodes: Count = setting(1, "Fewest updates that make a round")
    resumes: bool = setting(False, "The program goes on from its own checkpoint when it is started again")
    max_restarts: int = setting(3, "Failures in a row after which a worker is given up", ge=0)
    stall_timeout: Seconds = setting(600.0, "Seconds that one step may take")
    round_timeout: Seconds | None = setting(None, "Seconds that one round may take")
    setup_timeout: Seconds = setting(3600.0, "Seconds for building, loading or evaluating")


class RentingSettings(Group):
    heading = "Renting"

    budget: Dollars | None = setting(None, "Most that the experiment may cost, in USD")
    max_price: Dollars | None = setting(None, "Most USD an hour for one machine and its disk")
    gpu_type: Label | None = setting(None, "Such as RTX_4090; several with commas")
    gpu_count: int = setting(1, "GPUs in each machine, which its workers share out", ge=1, le=16)
    gpu_memory: Memory | None = setting(None, "Least memory of each GPU, in GB")
    interruptible: bool = setting(False, "Bid for cheaper machines, which can be outbid")
    min_reliability: Share = setting(0.98, "Least reliability of a host, 0 to 1", ge=0, le=1)
    min_bandwidth: float = setting(100.0, "Least megabits a second, up and down", ge=0)
    min_cuda: float = setting(12.8, "Least CUDA version that the driver supports", ge=0)
    country: Label | None = setting(None, "Two-letter codes, such as US,CA")
    image: str = setting(DEFAULT_IMAGE, "Docker image", pattern=r"^\S{1,255}$")
    disk: Gigabytes = setting(32.0, "GB of disk on each machine", ge=8)
    traffic: Gigabytes = setting(10.0, "Least GB an hour each way that a quote counts", ge=0)
    keep_machines: Minutes = setting(0.0, "Minutes that the machines wait for your next run", ge=0, le=1440)
    orphan_timeout: Seconds = setting(
        900.0,
        "Seconds without a coordinator after which a remote worker ends, and a rental destroys itself",
        le=10**6,
    )

    _names_storable = field_validator("gpu_type", "image")(_storable)

    @field_validator("gpu_type", "country", mode="before")
    @classmethod
    def _several(cls, given: Any) -> Any:
        given = [given] if type(given) is int else given  # YAML reads 4090 as a number.
        return ",".join(map(str, given)) if isinstance(given, list) else given

    @field_validator("country")
    @classmethod
    def _country_codes(cls, codes: str | None) -> str | None:
        if codes is not None and not re.fullmatch(r"[A-Za-z]{2}([\s,]+[A-Za-z]{2})*", codes):
            raise ValueError("give two-letter codes, such as US,CA")
        return codes and ",".join(re.findall(r"\w+", codes.upper().replace("UK", "GB")))


def _name_groups(schema: dict[str, Any]) -> None:
    for name, described in schema["properties"].items():
        described["group"] = Settings.group_of(name)


# Pydantic collects fields from the last base to the first, so users meet these in reverse order.
class Settings(
    RentingSettings,
    FailureSettings,
    MethodSettings,
    EvaluationSettings,
    MachineSettings,
    JobSettings,
    TrainingSettings,
):
    model_config = ConfigDict(json_schema_extra=_name_groups)

    @across_settings
    def _groups_agree(self) -> None:
        if self.min_nodes > self.nodes:
            raise BadInput(
                f"min-nodes is {self.min_nodes}, above nodes ({self.nodes}). Lower it.", "min_nodes"
            )
        if self.backend == "vast" and self.budget is None:
            advice = Advice("such as --budget 5", "such as 5")
            raise BadInput(f"Renting needs a budget. Set one in USD, {advice}.", "budget", advice=advice)
        if self.backend == "vast" and self.processes > 1 and self.gpus is None:
            raise BadInput(f"procs alone trains on CPUs. To rent GPUs, set gpus to {self.procs}.", "procs")
        if self.backend == "vast" and self.gpus_per_machine % (self.gpus or 1):
            fix = f"Make it a multiple of gpus ({self.gpus}), or leave it out"
            raise BadInput(f"gpu-count is {self.gpu_count}, which would leave GPUs idle. {fix}.", "gpu_count")
        if self.steps and self.round_seconds:
            raise BadInput(
                "steps counts the run in steps, and round-seconds by the clock. Leave one out.", "steps"
            )
        if self.round_timeout and self.round_seconds and self.round_timeout <= self.round_seconds:
            raise BadInput("round-timeout must be longer than round-seconds. Raise it.", "round_timeout")

    @property
    def may_merge_on_node(self) -> bool:
        """That lets one machine log in to another, so the user's own are not taken unasked."""
        if self.merge_on == "auto":
            return self.backend == "vast" and self.nodes > 1
        return self.merge_on == "node" and self.backend in ("inventory", "vast")

    @property
    def gpus_per_machine(self) -> int:
        return max(self.gpu_count, self.gpus or 1)

    @property
    def workers_per_machine(self) -> int:
        return self.gpus_per_machine // (self.gpus or 1)

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, partial: bool = False) -> Self:
        """Validates settings as a user wrote them, and refuses the first fault in plain words.

        `partial` ones need not fit together, since others may still be laid over them.
        """
        try:
            return cls.model_validate(with_plain_names(given), context="partial" if partial else None)
        except ValidationError as error:
            fault = error.errors()[0]
            field = str(fault["loc"][0]) if fault["loc"] else "a setting's name"
            flag = field.replace("_", "-")
            if fault["type"] == "extra_forbidden":
                hint = suggestion(flag, (name.replace("_", "-") for name in cls.model_fields))
                raise BadInput(f"There is no setting called {flag}.{hint}", field) from None
            # A wrong `env` may well be the secret itself.
            is_private = field == "env" or has_credentials(str(fault["input"]))
            value = "that" if is_private else shown(fault["input"]).strip("'")
            raise BadInput(f"{flag} cannot be {value}: {reworded(fault['msg'])}.", field) from None

    @classmethod
    def group_of(cls, field: str) -> str:
        groups = (base for base in Settings.__bases__ if issubclass(base, Group))
        return next(group.heading for group in groups if field in group.model_fields)


def watched_by(best: str | None, evaluated: Container[str]) -> tuple[str, bool]:
    """The figure that `best` names, perhaps as its curve is titled, and whether higher is better."""
    name, _, direction = (best or "").rpartition(":")
    return name if name in evaluated else name.removeprefix("eval/"), direction == "max"


def plain_name(name: object) -> str:
    return "_".join(str(name).lower().split()).replace("-", "_")


def with_plain_names(given: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in given.items():
        if plain_name(name) in plain:
            raise BadInput(f"{name} is given twice, in two spellings. Remove one.", plain_name(name))
        plain[plain_name(name)] = value
    return plain
