"""Reads a list of machines: ssh lines, or a table saved by a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from scheduler_app.backends.ssh.line import SshLine, absolute, read_port
from scheduler_app.errors import BadInput, LineError
from scheduler_app.text import WINDOWS_1252, decode, unpasted

MAX_BYTES = 1 << 20
MAX_LINES = 10_000
HEADINGS = {
    "ssh": "ssh sshline sshcommand command",
    "host": "host hostname sshhost address ip ipaddress publicip",
    "user": "user username sshuser login",
    "port": "port sshport portnumber portno",
    "key": "key keyfile keypath sshkey privatekey identityfile",
    "jump": "jump jumphost proxyjump",
    "name": "name node nodename",
    "python": "python pythonpath",
    "folder": "folder",
    "slots": "slots",
}
COLUMNS = {heading: column for column, headings in HEADINGS.items() for heading in headings.split()}
BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "none", "nan"}
TABLE_ADVICE = "A table needs a heading row with a host or ssh column."


@dataclass(frozen=True)
class Entry:
    line: SshLine
    name: str = ""
    python: str = ""
    folder: str = ""
    slots: int | None = None


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    unread: list[str] = field(default_factory=list)  # headings of the columns that mean nothing to us


def read_listing(data: bytes, file: str) -> Listing:
    """Every entry, or BadInput that names the first line at fault."""
    if len(data) > MAX_BYTES:
        raise BadInput(f"{file} is over the limit of 1 MiB for a list of machines.")
    saved = decode(data, file, errors=WINDOWS_1252)
    text = unicodedata.normalize("NFKC", unpasted(saved))
    if "\0" in text:
        raise BadInput(f"{file} is not a text file. In a spreadsheet, save it as CSV.")
    if text.rstrip().count("\n") >= MAX_LINES:
        raise BadInput(f"{file} is over the limit of {MAX_LINES:,} lines. Import it in parts.")
    listing = _table(text.rstrip(), file) or Listing(list(_lines(text.rstrip(), file)))
    if not listing.entries:
        advice = "Give an ssh line on each line, or rows under a heading with a host column."
        raise BadInput(f"{file} lists no machine. {advice}")
    return listing


@contextmanager
def _at_line(file: str, number: int, advice: str = "") -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise LineError(file, number, f"{error} {advice}".strip()) from None


def _lines(text: str, file: str) -> Iterator[Entry]:
    command = ""
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        command += line.strip()
        if command.endswith("\\"):
            command = command[:-1] + " "
            continue
        if command and not command.startswith("#"):
            with _at_line(file, number, TABLE_ADVICE if re.search("[,;\t]", command) else ""):
                yield Entry(SshLine.parse(command))
        command = ""


def _table(text: str, file: str) -> Listing | None:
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
    columns, ((heading_line, headings), *rows) = max(
        candidates, key=lambda reading: sum(map(bool, reading[0]))
    )
    if twice := next((column for column in columns if column and columns.count(column) > 1), None):
        raise LineError(file, heading_line, f"Two columns give the {twice}. Remove or rename one.")
    entries = []
    for number, cells in rows:
        if (
            not all(re.fullmatch("(:?-+:?)?", cell) for cell in cells)  # blank, or Markdown's rule
            and not cells[0].startswith("#")
            and _columns(cells) != columns
        ):
            with _at_line(file, number):
                if any(cells[len(columns) :]):
                    raise BadInput("It has more cells than the heading. Quote any that holds the separator.")
                row = zip(columns, cells, strict=False)
                entries.append(_entry({key: cell for key, cell in row if key and cell.lower() not in BLANKS}))
    return Listing(
        entries, [text for text, column in zip(headings, columns, strict=True) if text and not column]
    )


def _columns(cells: list[str]) -> list[str | None]:
    return [COLUMNS.get(re.sub(r"[\s_#*:.-]|\([^()]*\)", "", cell.lower())) for cell in cells]


def _entry(row: dict[str, str]) -> Entry:
    if not (address := row.get("ssh") or row.get("host")):
        raise BadInput("It has no host. Fill that in, or remove the row.")
    for column, cell in row.items():
        if column != "ssh" and re.search(r"[\x00-\x1f\x7f]", cell):
            raise BadInput(f"Its {column} holds a line break or a control character. Remove that.")
    line = SshLine.parse(address)
    user = row.get("user")
    port = read_port(_whole(row["port"])) if "port" in row else None
    for column, own, in_address in (("user", user, line.user), ("port", port, line.port)):
        if own and in_address and own != in_address:
            raise BadInput(f"It gives the {column} as both {in_address} and {own}. Remove one.")
    line = replace(
        line,
        user=user or line.user,
        port=port or line.port,
        keys=(absolute(row["key"]),) if "key" in row else line.keys,
        jump=row.get("jump", line.jump),
    )
    slots = _whole(row.get("slots", ""))
    if slots and not re.fullmatch(r"\d{1,6}", slots):
        raise BadInput(f"slots cannot be {slots}: it must be a whole number.")
    text = {key: row.get(key, "") for key in ("name", "python", "folder")}
    return Entry(SshLine.parse(str(line)), **text, slots=int(slots) if slots else None)


def _whole(text: str) -> str:
    """Undoes a spreadsheet's 2222.0, 2,222, 2.222E+03 and '2222."""
    if re.fullmatch(r"\d(\.\d+)?E\+0\d", text, re.I) and float(text).is_integer():
        return str(int(float(text)))
    text = re.sub(r"[.,]0{1,2}$", "", text.removeprefix("'"))
    return re.sub(r"\D", "", text) if re.fullmatch(r"\d{1,2}[.,'’\s]\d{3}", text) else text
