"""Advice for a terminal, reworded for a page that has a control for the same thing.

A message is written once, often on a node, and stored. Only where it is shown is it known who reads it.
"""

import re

PYTHON_FIELD = "the node's Python field in the admin"
REWORDINGS = {
    re.compile(terminal): page
    for terminal, page in {
        r"Continue it with `resume [\d.]+`": "Press Resume to continue it",
        r"Continue with a higher total: `resume [\d.]+ --budget USD`": "Resume it with a higher total budget",
        r"Start the job again with `train`": "Press Run again",
        r"such as --rounds (\d+)": r"such as \1 rounds",
        r"such as --budget (\d+)": r"such as \1",
        r"Set it: --param \w+=VALUE": "Give it a value",
        r"needs --param \w+=VALUE": "needs a value, here or in the sweep",
        r"run it again with --init-from ([\d.]+)": r"press Run again and set init-from to \1",
        r"start it with `run`, or send args over the API": "choose “A script” and upload it again",
        r" `status --all` lists them\.": "",
        r"(Name a newer one|give its path) with --python": rf"\1 in {PYTHON_FIELD}",
        r"unless --python names": f"unless {PYTHON_FIELD} names",
        r"run `nodes check [^`]+ --forget-host-key`": "forget its host keys under Admin → Nodes",
        r"`nodes check [^`]+` says more": "The Nodes page tells staff more",
        r"\(`nodes add`, or the admin\)": "in the admin",
    }.items()
}


def for_page(message: object) -> str:
    text = str(message)
    if "`" in text or "--" in text:
        for terminal, page in REWORDINGS.items():
            text = terminal.sub(page, text)
    return text
