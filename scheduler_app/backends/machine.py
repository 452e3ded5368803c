from typing import Protocol

from scheduler_app.engine.ports import Stream

DEFAULT_HOME = "~/.cache/roundhouse"


class Machine(Protocol):
    """Somewhere that Python can be run. All that a backend has to provide."""

    name: str
    home: str  # the folder for cached code, environments and data; `~` is expanded on the machine

    async def run_python(self, code: str, *arguments: str) -> Stream:
        """Starts `python -c code arguments…`, connecting first if need be. Raises NodeError.

        The stream may begin with whatever a login shell prints.
        """

    async def close(self) -> None: ...
