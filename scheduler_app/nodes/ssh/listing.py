"""Reads a list of machines: ssh lines, or a table saved by a spreadsheet."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from scheduler_app.errors import BadInput
from scheduler_app.nodes.ssh.line import SshLine, absolute, read_port

MAX_BYTES = 1 << 20
HEADINGS = {
    "ssh": ("ssh", "sshline", "sshcommand", "command"),
    "host": ("host", "hostname", "address", "ip", "ipaddress"),
    "user": ("user", "username", "login"),
    "port": ("port", "sshport"),
    "key": ("key", "keyfile", "sshkey", "identityfile"),
    "jump": ("jump", "jumphost", "proxyjump"),
    "name": ("name", "node", "nodename"),
    "python": ("python", "pythonpath"),
    "folder": ("folder",),
    "slots": ("slots",),
}
COLUMNS = {heading: column for column, headings in HEADINGS.items() for heading in headings}
BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "none", "nan"}
TABLE_ADVICE = "A table needs a heading row with a host or ssh column."


@dataclass(frozen=True)
class Entry:
    line: SshLine
    name: str = ""
    python: str = ""
    folder: str = ""
    slots: int | None = None


def read_listing(data: bytes) -> list[Entry]:
    """Every entry, or BadInput that names the first line at fault."""
    text = unicodedata.normalize("NFC", _decode(data)).replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("[\ufeff\u200b\x1a]", "", text).replace("\xa0", " ")
    entries = _table(text) or list(_lines(text))
    if not entries:
        raise BadInput("It lists no machine. Give an ssh line on each line, or a table with a host column.")
    return entries


def _decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise BadInput("It is over the limit of 1 MiB for a list of machines.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise BadInput("It is not a text file. In a spreadsheet, save it as CSV.")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


@contextmanager
def _at_line(number: int, advice: str = "") -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"Line {number}: {error} {advice}".strip()) from None


def _lines(text: str) -> Iterator[Entry]:
    command = ""
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        command += line.strip()
        if command.endswith("\\"):
            command = command[:-1] + " "
            continue
        if command and not command.startswith("#"):
            with _at_line(number, TABLE_ADVICE if re.search("[,;\t]", command) else ""):
                yield Entry(SshLine.parse(command))
        command = ""


def _table(text: str) -> list[Entry] | None:
    """None unless some row, perhaps below a title, is a heading."""
    candidates = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error:
            continue
        for index, (_, cells) in enumerate(rows):
            if {"host", "ssh"} & set(columns := _columns(cells)):
                candidates.append((columns, rows[index:]))
                break
    if not candidates:
        return None
    columns, ((heading_line, _), *rows) = max(candidates, key=lambda each: sum(map(bool, each[0])))
    if twice := next((column for column in columns if column and columns.count(column) > 1), None):
        raise BadInput(f"Line {heading_line}: two columns give the {twice}. Remove or rename one.")
    entries = []
    for number, cells in rows:
        if any(cells) and not cells[0].startswith("#") and _columns(cells) != columns:
            with _at_line(number):
                if any(cells[len(columns) :]):
                    raise BadInput("It has more cells than the heading. Quote any that holds the separator.")
                row = zip(columns, cells, strict=False)
                entries.append(_entry({key: cell for key, cell in row if key and cell.lower() not in BLANKS}))
    if not entries:
        raise BadInput("Its table has a heading and no rows.")
    return entries


def _columns(cells: list[str]) -> list[str | None]:
    return [COLUMNS.get(re.sub(r"[\s_#*:-]", "", cell.lower())) for cell in cells]


def _entry(row: dict[str, str]) -> Entry:
    if not (address := row.get("ssh") or row.get("host")):
        raise BadInput("It has no host. Fill that in, or remove the row.")
    line = SshLine.parse(address)
    line = replace(
        line,
        user=row.get("user", line.user),
        port=read_port(_whole(row["port"])) if "port" in row else line.port,
        keys=(absolute(row["key"]),) if "key" in row else line.keys,
        jump=row.get("jump", line.jump),
    )
    slots = _whole(row.get("slots", ""))
    if slots and not re.fullmatch(r"\d{1,6}", slots):
        raise BadInput(f"slots cannot be {slots}: it must be a whole number.")
    text = {key: row.get(key, "") for key in ("name", "python", "folder")}
    return Entry(SshLine.parse(str(line)), **text, slots=int(slots) if slots else None)


def _whole(text: str) -> str:
    """Undoes a spreadsheet's 2222.0, 2,222 and '2222."""
    text = re.sub(r"[.,]0{1,2}$", "", text.removeprefix("'"))
    return re.sub(r"\D", "", text) if re.fullmatch(r"\d{1,2}[.,'’\s]\d{3}", text) else text
