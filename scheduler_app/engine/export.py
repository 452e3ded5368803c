"""Turns a checkpoint into a file that `make_model()` loads with strict=True."""

import os
from pathlib import Path

from scheduler_app.engine import checkpoint_files as files
from scheduler_app.engine.checkpoints import Pointer, restore
from scheduler_app.errors import BadInput, RoundhouseError, RunFailed
from scheduler_app.protocol.tensors import DTYPES


def export(folder: Path, pointers: list[Pointer], target: Path, *, best: bool) -> list[str]:
    if best:
        pointers = [pointer | {"file": pointer["best"]} for pointer in pointers if pointer["best"]]
    try:
        restored = restore(folder, pointers)
        frozen_file = restored.pointers[0]["frozen"]
        frozen = files.load(folder / frozen_file)[0] if frozen_file else {}
    except RunFailed as error:
        raise BadInput(str(error)) from None
    except files.Damaged as error:
        raise BadInput(
            f"The run's frozen weights are damaged ({error}). Restore {folder} from a backup."
        ) from None

    layout, snapshot, notes = restored.layout, restored.snapshot, restored.warnings
    if notes:
        notes.append(f"This is the model after {snapshot.progress.rounds} rounds.")
    if layout.frozen and not frozen:
        notes.append("The frozen weights exceed 1 GiB and are left out. Load this file with strict=False.")
    values = [
        *zip(layout.trainable, layout.split(snapshot.weights), strict=True),
        *zip(layout.buffers, snapshot.buffers, strict=True),
        *((spec, frozen[spec.name]) for spec in layout.frozen if frozen),
    ]
    # Copies, because safetensors refuses tensors that share memory, as tied ones do.
    state = {
        name: tensor.to(DTYPES[spec.dtype], copy=True)
        for spec, tensor in values
        for name in (spec.name, *spec.aliases)
    }
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")  # so that a failure spoils no file
    try:
        files.write(partial, state, {"format": "pt"})
        files.flush(partial)
        partial.replace(target)
    except OSError as error:
        raise RoundhouseError(f"Cannot write {target}: {error.strerror or error}.") from None
    finally:
        partial.unlink(missing_ok=True)
    return notes
