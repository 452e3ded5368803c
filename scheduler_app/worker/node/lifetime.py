"""A process that ends as soon as any of its threads does."""

from __future__ import annotations

import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


class Lifetime(ABC):
    def _in_background(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._leave_after, args=[work], daemon=True).start()

    def _leave_after(self, work: Callable[[], None]) -> NoReturn:
        try:
            with suppress(EOFError, ConnectionError):
                work()
        except Exception:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            self._leave()

    @abstractmethod
    def _leave(self) -> NoReturn: ...
