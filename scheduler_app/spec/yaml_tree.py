"""Reads a YAML 1.2 file within limits, keeping each value's text and line.

The text is kept because a declared type outranks YAML's: `init_from: 7.10` is a run's id and not the
number 7.1. YAML's types decide only inside a list or a mapping, where nothing is declared.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tokens import ScalarToken

from scheduler_app.errors import BadInput, LineError
from scheduler_app.text import decode, unpasted

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out
TOO_DEEP = f"it is over the limit of {MAX_DEPTH} levels. Nest less, and let no alias hold itself."
TOO_MANY = f"with its aliases written out it is over the limit of {MAX_VALUES:,} values and 1 MiB. Use fewer."
YAML_1_2 = VersionedResolver(version=(1, 2))
COLON_BEFORE_BRACKET = re.compile(r":[,[\]{}]")
KEY_BEFORE_BRACKET = re.compile(rf"[^\n#:,[\]{{}}]+(?={COLON_BEFORE_BRACKET.pattern})")
# These are numbers to YAML, but more often labels: 007, 0x1F, 1_000, .inf, and very long rows of digits.
LABEL = re.compile(r"[-+]?(0\d+|0[box].*|\d{101,}|\.inf|\.nan)|.*_.*", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    value: "str | list[Item] | dict[str, Item] | None"
    line: int  # Where it has a key, this is the key's line.
    quoted: bool = False

    def data(self, *, as_text: bool = False) -> Any:
        """Plain lists and dicts, whose values have YAML's types or stay as they were written."""
        if isinstance(self.value, list):
            return [element.data(as_text=as_text) for element in self.value]
        if isinstance(self.value, dict):
            return {key: entry.data(as_text=as_text) for key, entry in self.value.items()}
        if as_text or self.value is None or self.quoted or LABEL.fullmatch(self.value):
            return self.value
        readers: dict[str, Any] = {"int": int, "float": float, "bool": lambda word: word.lower() == "true"}
        return readers.get(_type_of(self.value), str)(self.value)


def read_tree(path: Path) -> Item:
    documents = [node for node in _documents(path, unpasted(decode(_read(path), path))) if node.value != ""]
    if len(documents) > 1:
        cause = "a second document starts here. Give it a file of its own."
        raise LineError(path, _line(documents[1]), cause)
    return _Expander(path).item(documents[0], _line(documents[0]), 1) if documents else Item(None, 1)


def _type_of(text: str) -> str:
    spelled = re.sub(r"^[-+]?\.(?=\d)", "0.", text.lower())  # ruamel.yaml knows 0.5e3 but not .5e3.
    return str(YAML_1_2.resolve(ScalarNode, spelled, (True, False))).rpartition(":")[2]


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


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


def _documents(path: Path, text: str) -> list[Node]:
    """Forgives the no-break spaces and tabs that pasting leaves, except in quoted text and blocks.

    Only a parse can tell where those lie. So the first parse has plain spaces everywhere, and if that
    changed any such text, a second has it back as it was written.
    """
    text = re.sub(r"(?m)^[ \xa0]+", lambda indent: " " * len(indent[0]), text)
    lines = [line if line.strip() else "" for line in text.split("\n")]
    written = "\n".join(lines)
    spaced = re.sub(r"(?<=:)[\xa0\t]", " ", "\n".join(line.rstrip().ljust(len(line)) for line in lines))
    documents, verbatim = _parse(path, spaced)
    restored = list(spaced)
    for span in verbatim:
        restored[span] = written[span]
    return documents if "".join(restored) == spaced else _parse(path, "".join(restored))[0]


def _parse(path: Path, text: str) -> tuple[list[Node], list[slice]]:
    """The documents, and where their quoted text and blocks lie."""
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    yaml.Composer = _Composer
    composer = yaml.composer
    try:
        return list(yaml.compose_all(text)), composer.verbatim
    except MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except ReaderError as error:
        cause = f"it holds the control character {error.character:#x}. Remove it."
        raise LineError(path, text.count("\n", 0, error.position) + 1, cause) from None


class _Refusal(MarkedYAMLError):
    pass


class _Scanner(Scanner):
    def scan_yaml_directive_value(self, start_mark: Any) -> Any:
        """Reads every file as 1.2, whichever version it declares."""
        super().scan_yaml_directive_value(start_mark)
        self.yaml_version = (1, 2)
        return self.yaml_version

    def scan_plain(self) -> Any:
        """Ends the key of `{lr:[1, 2]}` at its colon, which ruamel.yaml would take into the key."""
        if not (key := self._ahead(KEY_BEFORE_BRACKET)):
            return super().scan_plain()
        start = self.reader.get_mark()
        self.reader.forward(len(key[0]))
        return ScalarToken(key[0].rstrip(" "), True, start, self.reader.get_mark())

    def check_value(self) -> Any:
        return super().check_value() or self._ahead(COLON_BEFORE_BRACKET)

    def _ahead(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.reader.buffer, self.reader.pointer) if self.flow_level else None

    def scan_flow_scalar(self, style: str) -> Any:
        start = self.reader.get_mark()
        with suppress(ValueError, OverflowError):
            token = super().scan_flow_scalar(style)
            if b"\0" not in token.value.encode():
                return token
        raise _Refusal(problem="a backslash here makes no character. Use single quotes.", problem_mark=start)


class _Composer(Composer):
    """Stops at the limits while it parses, before a large file has cost time or memory."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self.values = 0
        self.verbatim: list[slice] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        start = event.start_mark
        self.values += 1
        if tag := getattr(event, "tag", None):
            cause = f"tags such as {tag} are not read. Write the plain value."
            raise _Refusal(problem=cause, problem_mark=start)
        if self.depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise _Refusal(problem=TOO_MANY if self.values > MAX_VALUES else TOO_DEEP, problem_mark=start)
        if style := getattr(event, "style", None):
            begins = start.buffer.find("\n" if style in "|>" else style, start.index, event.end_mark.index)
            self.verbatim += [slice(begins, event.end_mark.index)] if begins >= 0 else []
        return super().compose_node(parent, index)


def _syntax_error(path: Path, text: str, error: MarkedYAMLError) -> LineError:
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

    def item(self, node: Node, line: int, depth: int) -> Item:
        self.values += 1
        if isinstance(node, ScalarNode):
            self.characters += len(node.value)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise LineError(self.path, line, TOO_MANY)
        if isinstance(node, ScalarNode):
            empty = not node.style and _type_of(node.value) == "null"
            return Item(None if empty else node.value, line, quoted=bool(node.style))
        if depth > MAX_DEPTH:
            raise LineError(self.path, line, TOO_DEEP)
        if isinstance(node, SequenceNode):
            return Item([self.item(child, _line(child), depth + 1) for child in node.value], line)
        return Item(self._mapping(node, depth), line)

    def _mapping(self, node: Node, depth: int) -> dict[str, Item]:
        own: dict[str, Item] = {}
        for key, value in node.value:
            line = _line(key)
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
