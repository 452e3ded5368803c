"""The simulation's clock."""

import heapq
from itertools import count


class Agenda:
    def __init__(self):
        self.now = 0.0
        self.entries = []
        self._order = count()

    def at(self, time, owner, action, *arguments):
        """It does not happen if its owner `is_over` by then."""
        heapq.heappush(self.entries, (time, next(self._order), owner, action, arguments))

    def after(self, seconds, owner, action, *arguments):
        self.at(self.now + seconds, owner, action, *arguments)

    def do_next(self):
        time, _, owner, action, arguments = heapq.heappop(self.entries)
        if not owner.is_over:
            self.now = time
            action(*arguments)
