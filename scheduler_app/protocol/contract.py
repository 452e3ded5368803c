"""The functions that a job may define, and the arguments that they may ask for by name."""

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
)
MAX_PROCESSES = 64  # in one worker
MAX_METRIC_NAMES = 1000
MAX_OUTPUT_DIR_BYTES = 1 << 30
MAX_OUTPUT_DIR_FILES = 20_000


def own_arguments(function: str, required: dict[str, bool]) -> dict[str, str]:
    """What a function calls the arguments that are its alone. `required` has all that it declares, in order.

    A collate function is often a library's, and those call their samples `batch` or `features`.
    """
    first = next(iter(required), "")
    if function == "collate" and "samples" not in required and required.get(first):
        return {} if first in COMMON_ARGUMENTS else {"samples": first}
    return {name: name for name in FUNCTIONS[function] if name in required}
