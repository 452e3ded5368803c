"""Errors whose text is meant for the user: each names the cause and, where there is one, the fix."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Advice:
    """A fix that names a command or a flag, and what to say in its place on a page that has a control."""

    in_terminal: str
    on_page: str

    def __str__(self) -> str:
        return self.in_terminal


# These also end up in stored messages, where reports/text/page_wording.py looks for them.
LIST_RUNS = Advice(" `status --all` lists them.", "")
ADD_NODES = Advice("(`nodes add`, or the admin)", "in the admin")
PYTHON_FIELD = "the node's Python field in the admin"
GIVE_PYTHON = Advice("give its path with --python", f"give its path in {PYTHON_FIELD}")

PARSERS_WORDS = {
    r"^(Input|String|List|Dictionary|Value) should": "it must",
    r", unable to (parse|interpret) .*| after validation": "",
    r"a valid integer, got a number with a fractional part": "a whole number",
    r"a valid boolean": "true or false",
    r"a valid string": "text",
    r"a valid dictionary": "a mapping of names to values",
    r"^No closing quotation$": "a quote is not closed",
    r"^No escaped character$": "it ends with a backslash",
}


class RoundhouseError(Exception):
    pass


class BadInput(RoundhouseError):
    """Refused before anything started.

    `field` names the setting at fault, or `params.NAME`. Where that is all of `params` or `sweep`, `entry`
    may name the one among them. `advice` is the part of the message that a page words in its own way.
    """

    def __init__(
        self, message: str, field: str | None = None, entry: str = "", *, advice: Advice | None = None
    ) -> None:
        super().__init__(message)
        self.field = field
        self.entry = entry
        self.advice = advice


class LineError(BadInput):
    def __init__(
        self, file: object, line: int, cause: str, field: str | None = None, *, advice: Advice | None = None
    ) -> None:
        super().__init__(f"{file}, line {line}: {cause}", field, advice=advice)


class NodeError(RoundhouseError):
    """A machine could not be reached or used."""

    public = ""  # what to tell every user instead, where the message holds addresses, accounts or key paths


class LoginRefused(NodeError):
    """A machine answered, but it does not trust our key, or we do not trust its own."""


class MachineUnfit(NodeError):
    """Waiting will not help: a machine was rented in vain, or needs a person before it can be used."""


class RunFailed(RoundhouseError):
    """Ends a run as FAILED, for one of the reasons that a run records."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @classmethod
    def full_disk(cls, folder: object, cause: object) -> "RunFailed":
        return cls(
            "system_error",
            f"Cannot write to {folder}: {cause}. Earlier checkpoints are unharmed. "
            "Make room on that disk, then resume the run.",
        )


def reworded(message: str) -> str:
    """One of pydantic's or shlex's, to follow "nodes cannot be 0:"."""
    message = message.removeprefix("Value error, ")
    for theirs, ours in PARSERS_WORDS.items():
        message = re.sub(theirs, ours, message)
    return message


def suggestion(name: str, known: Iterable[str], prefix: str = "", question: str = "Did you mean") -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" {question} {prefix}{nearest[0]}?" if nearest else ""
