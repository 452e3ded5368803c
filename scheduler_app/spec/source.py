"""A job's Python files, read within a limit and never run."""

import ast
import warnings
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

from scheduler_app.errors import BadInput, LineError
from scheduler_app.text import decode, is_utf8

MAX_BYTES = 1 << 20  # A syntax tree takes some hundred times the memory of its source.


def read_source(path: Path) -> bytes | None:
    """Converts UTF-16, which Python cannot import. Gives None for a missing or oversized file."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    raw = path.read_bytes()
    return raw if is_utf8(raw) else decode(raw, path.name).encode()


def text_of(path: str, source: bytes) -> str:
    try:
        return decode_source(source)
    except (SyntaxError, ValueError, LookupError):
        decode(source, path)  # If a stray byte is the cause, this raises an error that names its line.
        raise BadInput(f"{path} is not in the coding that it declares. Remove that comment.", "job") from None


def parse(path: str, source: bytes) -> ast.Module:
    if b"\0" in source:
        raise BadInput(f"{path} is not Python source. Save it as UTF-8 text.", "job")
    text = text_of(path, source)
    try:
        # The worker will print these warnings, as the job's output.
        with warnings.catch_warnings(action="ignore"):
            # Only compiling finds a `return` outside a function, and the like. It runs nothing.
            compile(text, path, "exec", dont_inherit=True)
            return ast.parse(text, path)
    except SyntaxError as error:
        number = error.lineno or 1
        line = "".join(text.split("\n")[number - 1 : number]).strip()
        shown = f"\n    {line:.200}" if line else ""
        raise LineError(path, number, f"{error.msg}. Mend this syntax error.{shown}", "job") from None
    except (ValueError, RecursionError, MemoryError):
        raise too_deep(path) from None


def written(node: ast.AST) -> str:
    """Python cannot write back all that it can read, such as a number of over 4,300 digits."""
    try:
        return ast.unparse(node)
    except ValueError:
        return "…"


def too_deep(path: str) -> BadInput:
    return BadInput(f"{path} is nested too deeply to be read. Break up its longest expression.", "job")


def module_paths(importer: str, module: str | None, level: int) -> list[str]:
    """The files that importing `module` from the file `importer` may run, outermost first."""
    folders = PurePosixPath(importer).parts[:-level] if level else ()
    parts = [*folders, *(module.split(".") if module else ())]
    stems = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    return [path for stem in stems for path in (f"{stem}/__init__.py", f"{stem}.py")]
