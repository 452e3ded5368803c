# /// script
# [tool.roundhouse]
# include = ["data/mnist/*"]
# lr = 0.05
# ///
"""jobs/mnist.py, with a sleep in each step. It runs from a copy of that file's folder."""

import os
import time
from pathlib import Path

from mnist import evaluate, make_data, make_model, make_optimizer  # noqa: F401


def after_step(pause: float = 0.0, tally: str = "") -> None:
    """Each process counts its steps in a file in the folder `tally`, where no kill can lose them."""
    time.sleep(pause)
    if tally:
        with Path(tally, str(os.getpid())).open("ab") as file:
            file.write(b".")
