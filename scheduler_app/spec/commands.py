"""A command's words, which meet no shell, and the processes that a launcher among them asks for.

A command is a script whose bundle has no entry. Users give it as `command`, and it is stored as `args`.
"""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from scheduler_app.errors import Advice, BadInput
from scheduler_app.protocol.contract import MAX_PROCESSES
from scheduler_app.spec.settings import SHELL_PIECE, Settings, plain_name
from scheduler_app.spec.variables import NAME

EXAMPLE = "such as python -m pkg.train"
OPERATOR = re.compile(r"\|[|&]?|&&?|;|<|[12&]?>>?(&\d|[A-Za-z./~][^\s<>]*)?")
UNQUOTED_OPERATOR = re.compile(r"[|&;]+|(?<!\S)\d?>+")
BUILTINS = ("cd", "source", ".", "export", "set", "exec", "for", "if", "while")
INTERPRETERS = {".py": "python", ".sh": "bash"}
LAUNCHERS = (["torchrun"], ["accelerate", "launch"], ["python", "-m", "torch.distributed.run"])
# These flags of a launcher take no value, so a bare word after one is the program.
SWITCH = re.compile(r"m|module|standalone|no_python|run_path|cpu|multi_gpu|debug|q|quiet|use_\w+")


def words_of(command: Any) -> list[str]:
    """Reads a list of words, or one text. A refusal never repeats a variable's value, which may be secret."""
    try:
        words = Settings.parse({"args": command}).args or []
    except BadInput as error:
        raise BadInput(str(error).replace("args", "command", 1), "command") from None
    if not words or not words[0].strip() or words[0].startswith("-"):
        raise BadInput(f"A command begins with its program, {EXAMPLE}.", "command")
    if isinstance(command, str):
        _check_unquoted(SHELL_PIECE.sub("_", command.strip()))
    _check_program(words[0])
    if operator := next(filter(OPERATOR.fullmatch, words), None):
        raise _needs_shell(operator)
    return words


def _check_unquoted(text: str) -> None:
    if operator := UNQUOTED_OPERATOR.search(text):
        raise _needs_shell(operator[0])
    if "\xa0" in text:
        raise BadInput("The command has a no-break space, as pasted text may. Type a plain one.", "command")
    if re.search(r"\n\s*[^\s-]", text):
        advice = "If it is one, end each line with a backslash. Put several in a .sh file."
        raise BadInput(f"The command's lines look like several commands. {advice}", "command")


def _check_program(program: str) -> None:
    name, equals, _ = program.partition("=")
    if equals and NAME.fullmatch(name):
        advice = Advice(f"Set it with --env {name}=VALUE", f"Put {name}=VALUE in env")
        text = f"No shell reads the command, so it cannot begin with a variable. {advice}."
        raise BadInput(text, "command", advice=advice)
    if program in BUILTINS:
        raise _needs_shell(program)
    first, *others = program.split()
    if others and "/" not in first:
        raise BadInput("The command's first word has spaces in it. Give each word on its own.", "command")
    if "/" not in program and (interpreter := INTERPRETERS.get(PurePosixPath(program).suffix)):
        raise BadInput(f"{program} is a file, and no program. Write {interpreter} {program}.", "command")


def _needs_shell(word: str) -> BadInput:
    advice = "Name one, as in sh -c 'python prepare.py && python train.py', or put the line in a .sh file."
    return BadInput(f"No shell reads the command, so `{word:.40}` would not work. {advice}", "command")


def launched_processes(words: list[str]) -> int | None:
    """How many processes the command's launcher asks for on each machine, if it names a whole number."""
    flags = _launcher_flags(words)
    processes = flags.get("nproc_per_node") or flags.get("num_processes", "")
    machines = flags.get("num_machines", "1")  # Accelerate counts the processes of all machines.
    if not all(re.fullmatch(r"[1-9][0-9]{0,5}", count) for count in (processes, machines)):
        return None
    return max(1, int(processes) // int(machines))


def _launcher_flags(words: list[str]) -> dict[str, str]:
    """The flags before the launcher's program. Those after it are the program's own."""
    program = PurePosixPath(words[0]).name.rstrip("0123456789.")  # as in /usr/bin/python3.12
    launcher = next((known for known in LAUNCHERS if [program, *words[1 : len(known)]] == known), None)
    rest = words[len(launcher) :] if launcher else []
    flags = {}
    while rest and rest[0].startswith("-"):
        flag, equals, value = rest.pop(0).partition("=")
        name = plain_name(flag.lstrip("-"))
        if rest and not (equals or SWITCH.fullmatch(name) or rest[0].startswith("-")):
            value = rest.pop(0)
        flags[name] = value
    return flags


def with_processes(asked: Mapping[str, Any], launched: int) -> dict[str, Any]:
    """Follows the launcher unless the settings count the processes. Whoever rents wants a GPU for each."""
    settings = Settings.parse(asked, partial=True)
    if launched == 1 or settings.procs or settings.gpus:
        return dict(asked)
    if launched > MAX_PROCESSES:
        text = f"The command asks for {launched} processes, and a worker has at most {MAX_PROCESSES}."
        raise BadInput(f"{text} Ask for fewer, and raise nodes.", "command")
    wants_gpus = settings.backend == "vast" and settings.gpus is None
    return {**asked, "gpus" if wants_gpus else "procs": launched}


def launcher_warnings(asked: Mapping[str, Any], settings: Settings, launched: int | None) -> list[str]:
    if launched and launched != settings.processes:
        setting = "procs" if settings.procs else "gpus"
        return [
            f"The command's count of processes ({launched}) gives way to {setting} ({settings.processes})."
        ]
    if launched and settings.gpus == 0 and asked.get("gpus") is None:
        return [f"The command's {launched} processes train on CPUs. For a GPU each, set gpus to {launched}."]
    return []
