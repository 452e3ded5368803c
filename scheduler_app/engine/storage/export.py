"""Turns a checkpoint into a file that `make_model()` loads with strict=True.

A web process does this for a download, so it goes piece by piece and never holds a whole tensor.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from scheduler_app.engine.storage.checkpoint_files import Damaged, Reader, flush
from scheduler_app.engine.storage.checkpoints import Pointer
from scheduler_app.errors import BadInput, RoundhouseError, RunFailed
from scheduler_app.protocol.layout import OUTSIDE, TensorSpec
from scheduler_app.protocol.tensors import DTYPE_CODES, DTYPES, bytes_of


class Source(NamedTuple):
    """Where one of the model's tensors is stored."""

    spec: TensorSpec
    reader: Reader
    name: str
    first: int = 0


def export(folder: Path, pointers: list[Pointer], target: Path, *, best: bool, extras: bool) -> list[str]:
    """With `extras`, it writes the tensors that are not the model's own, and only those."""
    if best:
        pointers = [pointer | {"file": pointer["best"]} for pointer in pointers if pointer["best"]]
    notes: list[str] = []
    with ExitStack() as stack:  # an open file stays readable if a live run prunes it

        def verified(name: str) -> Reader:
            reader = stack.enter_context(closing(Reader(folder / name)))
            try:
                reader.verify()
            except RunFailed as error:
                raise BadInput(str(error)) from None
            return reader

        for pointer in pointers:
            try:
                checkpoint = verified(pointer["file"])
                break
            except Damaged as error:
                notes.append(f"The checkpoint after {pointer['rounds']} rounds is damaged ({error}).")
        else:
            raise BadInput(f"{' '.join(notes)} Restore {folder} from a backup, or start a new run.")
        try:
            frozen = verified(pointer["frozen"]) if pointer["frozen"] else None
        except Damaged as error:
            raise BadInput(
                f"The run's frozen weights are damaged ({error}). Restore {folder} from a backup."
            ) from None

        if notes:
            rounds = json.loads(checkpoint.facts)["progress"]["rounds"]
            notes.append(f"This is the model after {rounds} rounds.")
        if checkpoint.layout().frozen and not frozen:
            notes.append(
                "The frozen weights exceed 1 GiB or are a script's, and are left out. Load with strict=False."
            )
        sources = list(_sources(checkpoint, frozen))
        outside = [
            source.spec.name.removeprefix(OUTSIDE)
            for source in sources
            if source.spec.name.startswith(OUTSIDE)
        ]
        if extras and not outside:
            raise BadInput("The run has no tensors beside its model's. Leave out --extras.")
        if outside and not extras:
            notes.append(f"Not in this file, but in `export --extras`: {', '.join(outside):.200}.")
        # It is written under another name, so that a failure spoils no file.
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            _write(partial, [source for source in sources if source.spec.name.startswith(OUTSIDE) == extras])
            flush(partial)
            partial.replace(target)
        except Damaged as error:
            raise RoundhouseError(f"Cannot read the checkpoint in {folder}: {error}.") from None
        except OSError as error:
            raise RoundhouseError(f"Cannot write {target}: {error.strerror or error}.") from None
        finally:
            partial.unlink(missing_ok=True)
    return notes


def _sources(checkpoint: Reader, frozen: Reader | None) -> Iterator[Source]:
    layout = checkpoint.layout()
    first = 0
    for spec in layout.trainable:
        yield Source(spec, checkpoint, "weights", first)
        first += spec.count
    yield from (Source(spec, checkpoint, f"buffer.{index}") for index, spec in enumerate(layout.buffers))
    if frozen:
        yield from (Source(spec, frozen, spec.name) for spec in layout.frozen)


def _write(path: Path, sources: list[Source]) -> None:
    """As safetensors, whose own writer needs every tensor in memory. Wide types go first, to stay aligned."""
    sources = sorted(sources, key=lambda source: -DTYPES[source.spec.dtype].itemsize)
    named = {
        name.removeprefix(OUTSIDE): source
        for source in sources
        for name in (source.spec.name, *source.spec.aliases)
    }
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, source in named.items():
        spec = source.spec
        start = end
        end += spec.nbytes
        header[name] = {"dtype": DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for spec, reader, name, first in named.values():
            for piece in reader.pieces(name, first, spec.count):
                file.write(bytes_of(piece if spec.is_in_pairs else piece.to(DTYPES[spec.dtype])))
