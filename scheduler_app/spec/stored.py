"""Settings as the database holds them: flat JSON, so that queries reach each name, and a version.

A run stored before a setting existed must go on as it began, whatever the default for new runs is. So a
new setting raises the version by one entry in `ADDED`, which holds the value that older runs had in effect.
"""

from collections.abc import Mapping
from typing import Any

from scheduler_app.errors import BadInput

# For each version, the settings that it added. Version 1 wrote no number, and version 2 began to.
ADDED: dict[int, dict[str, Any]] = {
    2: {"steps": None, "overlap": "off", "args": None, "data": [], "keep_every": None},
    3: {
        "resumes": False,
        "include": [],
        "setup": None,
        "merge_on": "coordinator",
        "keep_machines": 0.0,
        "outer_rise": 0,
    },
    4: {"fragments": 8, "outer_fall": 0.0},
}


def to_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, "version": max(ADDED)}


def from_stored(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Today's settings from those of any version so far, without the version."""
    settings = dict(stored)
    version = settings.pop("version", 1)
    if version > max(ADDED):
        raise BadInput(
            f"A newer Roundhouse stored settings of version {version} in this database, and this one reads "
            f"up to version {max(ADDED)}. Upgrade Roundhouse."
        )
    for later in range(version + 1, max(ADDED) + 1):
        settings |= {name: value for name, value in ADDED[later].items() if name not in settings}
    return settings
