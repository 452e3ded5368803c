"""The functions that a job may define, and the arguments that they may ask for by name."""

import re

FUNCTIONS: dict[str, tuple[str, ...]] = {
    "make_model": (),
    "make_data": (),
    "compute_loss": ("model", "batch"),
    "make_optimizer": ("model",),
    "lr_scale": ("progress",),
    "collate": ("samples",),
    "before_step": ("model",),
    "after_step": ("model",),
    "evaluate": ("model",),
    "prepare": (),
}
COMMON_ARGUMENTS = (
    "rank",
    "world_size",
    "device",
    "seed",
    "lr",
    "batch_size",
    "epoch",
    "start_step",
    "cache_dir",
    "output_dir",
    "rh_run",
)
MAX_PROCESSES = 64  # in one worker
MAX_METRIC_NAMES = 10_000  # that get a curve, in training and again in evaluations
GPU_FAULT = "gpu_fault"  # as an Error's signature and a worker's reason: the machine failed, not the job
MAX_OUTPUT_DIR_BYTES = 1 << 30
MAX_SCRIPT_BYTES = 100 << 30  # of the files that a script writes, which hold its checkpoints
MAX_OUTPUT_DIR_FILES = 20_000
LOGGED_SAMPLE = re.compile(r"samples/(?P<name>[^/]+)/(?P<step>[0-9]{1,12})\.(png|txt)")  # by `run.log`
HOW_TO_JOIN = """Each node would train a model of its own. Leave nodes at 1, wrap the model in DDP as \
for torchrun, or add these lines:
    import roundhouse
    run = roundhouse.join(model, optimizer)  # once the model is on its device
    loader = run.shard(loader)
    for epoch in run.epochs(epochs):  # in place of range(epochs)"""
ONE_MACHINE = "Set nodes to 1, with all the GPUs in that machine, or train with plain DDP."
CANNOT_GO_ON = "cannot_go_on"  # as an Error's signature: another try would fail the same way
LARGEST_LENT_MOMENTS = 64 << 20  # bytes; larger ones are not worth making others wait for
LARGEST_COLLECTIVE = 64 << 20  # bytes, that one rank gives to a collective between machines


def files_limit(most_bytes: int) -> str:
    return f"{most_bytes / 2**30:g} GiB or {MAX_OUTPUT_DIR_FILES:,} files"


def own_arguments(function: str, required: dict[str, bool]) -> dict[str, str]:
    """What a function calls the arguments that are its alone. `required` has all that it declares, in order.

    A collate function is often a library's, and those call their samples `batch` or `features`.
    """
    first = next(iter(required), "")
    if function == "collate" and "samples" not in required and required.get(first):
        return {} if first in COMMON_ARGUMENTS else {"samples": first}
    return {name: name for name in FUNCTIONS[function] if name in required}
