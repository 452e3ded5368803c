"""Reads a YAML file within limits, keeping each value's text and line.

YAML's own guesses are not used: they make `7.10` the number 7.1, `1e-3` text, `no` false and `010` eight.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from scheduler_app.errors import BadInput, LineError
from scheduler_app.text import decode, unpasted

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out
TOO_DEEP = f"it is over the limit of {MAX_DEPTH} levels. Nest less, and let no alias hold itself."
TOO_MANY = f"with its aliases written out it is over the limit of {MAX_VALUES:,} values and 1 MiB. Use fewer."


@dataclass(frozen=True)
class Item:
    value: "str | list[Item] | dict[str, Item] | None"
    line: int  # of its key, if it has one
    quoted: bool = False


def read_tree(path: Path) -> Item:
    text = _respaced(unpasted(decode(_read(path), path)))
    try:
        documents = [node for node in yaml.compose_all(text, _Composer) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise LineError(
            path, line, f"it holds the control character {error.character:#x}. Remove it."
        ) from None
    if len(documents) > 1:
        raise LineError(
            path,
            documents[1].start_mark.line + 1,
            "a second document starts here. Give it a file of its own.",
        )
    return (
        _Expander(path).item(documents[0], documents[0].start_mark.line + 1, 1)
        if documents
        else Item(None, 1)
    )


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(
            f"{path} is over the limit of 1 MiB for a settings file. Move data to the job's files."
        )
    return raw


def _respaced(text: str) -> str:
    # Text copied from a web page is indented with no-break spaces, and tabs are left at the ends of lines.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)[\xa0\t]", lambda spaces: " " * len(spaces[0]), text)
    return "\n".join(line.rstrip() for line in text.split("\n"))


class _Refusal(yaml.MarkedYAMLError):
    pass


class _Composer(yaml.BaseLoader):
    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self.depth, self.values = self.depth + 1, self.values + 1
        if tag := getattr(event, "tag", None):
            raise _Refusal(
                problem=f"tags such as {tag} are not read. Write the plain value.",
                problem_mark=event.start_mark,
            )
        if self.depth > MAX_DEPTH + 1 or self.values > MAX_VALUES:
            raise _Refusal(
                problem=TOO_MANY if self.values > MAX_VALUES else TOO_DEEP, problem_mark=event.start_mark
            )
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def scan_flow_scalar(self, style: str) -> Any:
        start = self.get_mark()
        with suppress(ValueError, OverflowError):
            token = super().scan_flow_scalar(style)
            if b"\0" not in token.value.encode():
                return token
        raise _Refusal(problem="a backslash here makes no character. Use single quotes.", problem_mark=start)


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> LineError:
    at_end = error.problem_mark and error.problem_mark.index >= len(text.rstrip())
    unclosed = at_end or "simple key" in (error.context or "") or "flow" in (error.context or "")
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    if isinstance(error, _Refusal):
        cause = str(error.problem)
    elif "'\\t'" in str(error.problem):
        cause = "YAML allows no tab here. Use spaces."
    else:
        cause = (
            f"this is not valid YAML ({error.problem}). Check its indentation, colons, quotes and brackets."
        )
    return LineError(path, mark.line + 1 if mark else 1, cause)


class _Expander:
    """Writes aliases and `<<` out, and counts as it goes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = self.characters = 0

    def item(self, node: yaml.Node, line: int, depth: int) -> Item:
        self.values += 1
        if isinstance(node, yaml.ScalarNode):
            self.characters += len(node.value)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise LineError(self.path, line, TOO_MANY)
        if isinstance(node, yaml.ScalarNode):
            empty = not node.style and node.value.lower() in ("", "~", "null")
            return Item(None if empty else node.value, line, quoted=bool(node.style))
        if depth > MAX_DEPTH:
            raise LineError(self.path, line, TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            return Item([self.item(each, each.start_mark.line + 1, depth + 1) for each in node.value], line)
        return Item(self._mapping(node, depth), line)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Item]:
        own: dict[str, Item] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            name = self.item(key, line, depth + 1).value
            if not isinstance(name, str):
                raise LineError(self.path, line, "a key must be a name, as in `rounds: 20`.")
            if name in own:
                raise LineError(self.path, line, f"{name} is also on line {own[name].line}. Remove one.")
            own[name] = self.item(value, line, depth + 1)
        if merge := own.pop("<<", None):
            for source in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise LineError(self.path, merge.line, "`<<` takes the alias of a mapping.")
                own = source.value | own
        return own
