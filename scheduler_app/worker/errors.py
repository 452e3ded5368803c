"""Describes what went wrong in a job or script, for the coordinator."""

from __future__ import annotations

import os
import re
import traceback
from pathlib import Path

from scheduler_app.protocol.contract import GPU_FAULT
from scheduler_app.protocol.messages import Error

OUR_CODE = (str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "roundhouse"), "<frozen")
MAX_TRACEBACK = 18_000
LEFT_BEHIND = "If that file stayed behind, list it under `include`, or name it with `data` if it is large."
NOT_INSTALLED = (
    "If that is a package, list it under `dependencies` in the header, or in a script's requirements.txt."
)
# These arrive as ordinary exceptions. Running out of memory, a device-side assert and an illegal access are
# not among them: they would happen on the next machine too.
BROKEN_GPU = re.compile(
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|GPU is lost|fallen off the bus"
    r"|CUDA (error: )?unknown error|launch timed out and was terminated|busy or unavailable"
)


class JobError(Exception):
    """The job broke the contract. The text says how to mend it."""


def describe(error: BaseException, folder: str) -> Error:
    """The traceback without our frames, and a signature that is equal for the same fault on other workers."""
    if isinstance(error, JobError):
        return Error(str(error), str(error)[:40])
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(OUR_CODE)]
    report.stack = traceback.StackSummary.from_list(theirs or report.stack)
    places = [(frame.filename, frame.lineno) for frame in theirs]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    lines = [f"{file}, line {line}" for file, line in places if file.startswith(folder)]
    text = "".join(report.format()).rstrip()[-MAX_TRACEBACK:]
    if complaint := _complaint_of_argparse(error):
        text = f"The arguments were refused: {complaint[:2000]}"
    elif lines:  # a library's frames may bury the user's own
        cause = next(line for line in report.format_exception_only() if not line.startswith(" "))
        text = f"{lines[-1]}: {cause.splitlines()[0][:500]}\n\n{text}"
    text = text.replace(folder + os.sep, "")
    if isinstance(error, FileNotFoundError):
        missing = Path(folder, str(error.filename or "/"))
        if missing.is_relative_to(folder):
            text += f"\n{LEFT_BEHIND}"
    if isinstance(error, ModuleNotFoundError):
        text += f"\n{NOT_INSTALLED}"
    if isinstance(error, RuntimeError) and BROKEN_GPU.search(str(error)):
        return Error(text, GPU_FAULT)
    signature = " ".join([type(error).__name__, *lines[-1:]]).replace(folder, "")
    return Error(text, "arguments" if complaint else signature[:1000])


def _complaint_of_argparse(error: BaseException) -> str:
    """argparse prints it and exits, so the exception holds only a status."""
    if isinstance(error, SystemExit):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == "argparse" and frame.f_code.co_name == "error":
                return str(frame.f_locals["message"])
    return ""
