"""Advice for a terminal, reworded for a page that has a control for the same thing.

A refusal carries both wordings, as its `advice`. A stored message is only text: that of a run, a worker, a
node or a schedule, perhaps written on a node or by an earlier release. So its advice has to be looked for.
"""

import re

from scheduler_app.errors import ADD_NODES, GIVE_PYTHON, LIST_RUNS, PYTHON_FIELD, BadInput

STORED_ADVICE = {
    **{re.escape(advice.in_terminal): advice.on_page for advice in (ADD_NODES, GIVE_PYTHON, LIST_RUNS)},
    r"Name a newer one with --python": f"Name a newer one in {PYTHON_FIELD}",
    r"run `nodes check [^`]+ --forget-host-key`": "forget its host keys under Admin → Nodes",
    r"`nodes check [^`]+` says more": "The Nodes page tells staff more",
    # Only earlier releases wrote these.
    r"Continue it with `resume [\d.]+`": "Press Resume to continue it",
    r"Continue with a higher total: `resume [\d.]+ --budget USD`": "Resume it with a higher total budget",
}


def for_page(message: object) -> str:
    text = str(message)
    if not isinstance(message, BadInput):
        return _stored_for_page(text)
    advice = message.advice
    return text.replace(advice.in_terminal, advice.on_page) if advice else text


def _stored_for_page(text: str) -> str:
    if "`" in text or "--" in text:  # every cell of a table comes here
        for pattern, on_page in STORED_ADVICE.items():
            text = re.sub(pattern, on_page, text)
    return text
