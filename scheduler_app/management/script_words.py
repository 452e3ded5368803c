"""The words after --, which are a script's."""

import re
from itertools import dropwhile

OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(=.*)?|\+*([A-Za-z_][\w./@-]*)=.*", re.DOTALL)
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def split_at_dashes(argv: list[str]) -> tuple[list[str], list[str]]:
    """argparse would not leave all that follows -- alone."""
    end = argv.index("--") if "--" in argv else len(argv)
    return argv[:end], argv[end + 1 :]


def laid_over(old: list[str], new: list[str]) -> list[str]:
    """Options replace their namesakes and leave the others, so that a longer run keeps its rate.

    Words that begin with anything else, as a whole command does, replace all.
    """
    if not _name_of(new[0]):
        return new
    added = _groups(new)
    names = {_name_of(group[0]) for group in added}
    words: list[str] = []
    for group in _groups(old):
        name = _name_of(group[0])
        if name not in names:
            words += group
            continue
        namesakes = [other for other in added if _name_of(other[0]) == name]
        added = [other for other in added if other not in namesakes]
        words += [word for other in namesakes for word in other]
        if namesakes:
            words += _positionals(group, namesakes[0])
    return words + [word for group in added for word in group]


def _name_of(word: str) -> str | None:
    """Of `--lr`, `--lr=1`, or Hydra's `lr=1`."""
    found = OPTION.fullmatch(word)
    return (found[1] or found[3]) if found else None


def _groups(words: list[str]) -> list[list[str]]:
    """Each option with the words that follow it."""
    groups: list[list[str]] = []
    for word in words:
        if _name_of(word) or not groups or "=" in groups[-1][0]:
            groups.append([word])
        else:
            groups[-1].append(word)
    return groups


def _positionals(old: list[str], new: list[str]) -> list[str]:
    """In `--epochs 2 data/`, the last word is no value of the option's, as a further number would be."""
    option, *values = new
    if len(values) > 1:
        return []
    if values or "=" in option:
        return list(dropwhile(NUMBER.fullmatch, old[2:]))
    return old[1:]
