"""The ssh command line, as people paste it."""

import base64
import getopt
import hashlib
import ipaddress
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from scheduler_app.errors import BadInput

OPENSSH_FLAGS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
EXAMPLE = 'Write it as you would for ssh, such as "ssh -p 2222 root@host".'
IPV6 = r"[\da-fA-F]*:[\da-fA-F]*:[\w:.%]*"
DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s:]+)@)?"
    rf"(?:(?P<host>\w[\w.-]*|\[(?:\w[\w.-]*|{IPV6})\])(?::(?P<port>\w+))?|(?P<ipv6>{IPV6}))/?"
)
MAX_LENGTH = 4096
WINDOWS_PATH = re.compile(r"(?:\b[A-Za-z]:|~|%\w+%|\$env:\w+|\$HOME|\.)\\[\w.]\S*")
TYPOGRAPHY = str.maketrans(
    {"–": "-", "—": "-", "−": "-", "“": '"', "”": '"', "‘": "'", "’": "'", "\xa0": " "}
)


@dataclass(frozen=True)
class SshLine:
    """What the line leaves out, the user's SSH configuration may fill in."""

    host: str
    user: str | None = None
    port: int | None = None
    keys: tuple[str, ...] = ()
    jump: str | None = None
    config: str | None = None
    options: tuple[str, ...] = ()  # each is Name=value

    def __str__(self) -> str:
        flags = [("-F", self.config), ("-J", self.jump), ("-p", self.port)]
        flags += [("-i", key) for key in self.keys] + [("-o", option) for option in self.options]
        words = [word for flag, value in flags if value for word in (flag, str(value))]
        return shlex.join(["ssh", *words, f"{self.user}@{self.host}" if self.user else self.host])

    @classmethod
    def parse(cls, text: str) -> Self:
        """Keeps what says where and how to log in. Forwarded ports and the like are dropped."""
        if len(text) > MAX_LENGTH:
            raise BadInput(f"The ssh line is over the limit of {MAX_LENGTH:,} characters. {EXAMPLE}", "ssh")
        if path := WINDOWS_PATH.search(text):
            raise BadInput(f"{path[0]} is a Windows path. Give the file's path on this machine.", "ssh")
        try:
            words = shlex.split(re.sub(r"\\\r?\n", " ", text).translate(TYPOGRAPHY), comments=True)
            words = words[1:] if words[:1] == ["$"] else words
            words = words[1:] if words and re.fullmatch(r"(.*/)?ssh(\.exe)?", words[0], re.I) else words
            flags, others = getopt.gnu_getopt(words, OPENSSH_FLAGS)
        except (ValueError, getopt.GetoptError) as error:
            raise BadInput(f"Cannot read the ssh line: {error}. {EXAMPLE}", "ssh") from None
        if not all(word.isprintable() for word in words):
            raise BadInput(f"The ssh line holds a control character. {EXAMPLE}", "ssh")
        if not others:
            raise BadInput(f"The ssh line names no host. {EXAMPLE}", "ssh")
        if len(others) > 1:
            raise BadInput(
                f"The ssh line has {others[1]} after the host {others[0]}. Leave out any command. {EXAMPLE}",
                "ssh",
            )
        line = cls.of_destination(others[0])
        first = dict(reversed(flags))  # as in ssh, the first of two values wins
        if first.get("-P", "").isdigit():
            raise BadInput(f"-P names a port only for scp and PuTTY. Write -p {first['-P']}.", "ssh")
        for hop in first["-J"].split(",") if "-J" in first else ():
            cls.of_destination(hop)
        return replace(
            line,
            user=first.get("-l", line.user),
            port=read_port(first["-p"]) if "-p" in first else line.port,
            keys=tuple(absolute(value) for flag, value in flags if flag == "-i"),
            jump=first.get("-J"),
            config=config if (config := first.get("-F")) in (None, "none") else absolute(str(config)),
            options=tuple(_option(value) for flag, value in flags if flag == "-o"),
        )

    @classmethod
    def of_destination(cls, text: str) -> Self:
        match = DESTINATION.fullmatch(text)
        if not match:
            raise BadInput(f"{text!r} is not a host name or an address. {EXAMPLE}", "ssh")
        _check_address(match["host"] or "")
        port = read_port(match["port"]) if match["port"] else None
        return cls((match["host"] or match["ipv6"]).strip("[]"), match["user"], port)

    @property
    def name(self) -> str:
        return place(self.host, self.port or 22)

    def same_login(self, other: "SshLine") -> bool:
        def login(line: SshLine) -> SshLine:
            return replace(line, host="", port=line.port or 22, keys=())

        return self.host.lower() == other.host.lower() and login(self) == login(other)


def place(host: str, port: int) -> str:
    return host if port == 22 else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def fingerprint(public_key: str) -> str:
    """As `ssh-keygen -l` shows it."""
    digest = hashlib.sha256(base64.b64decode(public_key.split()[1])).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def absolute(path: str) -> str:
    """A scheduler that uses the line later has another working directory."""
    path = re.sub(r"^\$(HOME|\{HOME\})(?=/)", "~", path)
    return path if path.startswith(("~", "%")) else str(Path(path).absolute())


def read_port(text: str) -> int:
    if not re.fullmatch(r"\d{1,5}", text, re.ASCII) or not 0 < int(text) < 65536:
        raise BadInput(f"The port cannot be {text}: it must be a number from 1 to 65535.", "ssh")
    return int(text)


def _check_address(host: str) -> None:
    """The system would take 10.0.0.010 for 10.0.0.8, and a spreadsheet may drop the points."""
    if re.fullmatch(r"\d+(\.\d+){3}|\d{7,}", host):
        try:
            ipaddress.IPv4Address(host)
        except ValueError:
            advice = "Write four numbers up to 255, with points and without leading zeros."
            raise BadInput(f"{host} is not an address. {advice}", "ssh") from None


def _option(text: str) -> str:
    match = re.fullmatch(r"\s*([A-Za-z]\w*)(?:\s*=\s*|\s+)(\S.*)", text)
    if not match:
        raise BadInput(f"-o {text} has no value. Write it as -o Name=value.", "ssh")
    return f"{match[1]}={match[2]}"
