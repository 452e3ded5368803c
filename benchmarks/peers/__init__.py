"""The same training under other systems. These run in the peers' own Python, which has no Roundhouse."""

import json
import time
from pathlib import Path


def record_round(records: str, loss: float) -> None:
    with Path(records).open("a") as file:
        file.write(json.dumps({"end": time.time(), "loss": loss}) + "\n")
