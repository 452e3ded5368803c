"""The hook of sync/hook.py for a job."""

from __future__ import annotations

import logging
import time
from typing import Protocol

import torch

from scheduler_app.protocol.messages import Cursor
from scheduler_app.worker.metrics.tally import Tally
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.sync.hook import Sync
from scheduler_app.worker.sync.job_protocol import Countdown, JobProtocol, News, Start
from scheduler_app.worker.sync.leader import Leader

NO_NEWS = News()
logger = logging.getLogger(__name__)


class Loop(Protocol):
    """What the hook asks of the loop that calls it."""

    def begin_interval(self, start: Start) -> None: ...

    def end_interval(self) -> Cursor:
        """Returns the place in its own data."""


class JobSync(Sync[JobProtocol]):
    def __init__(
        self,
        loop: Loop,
        state: ModelState,
        device: torch.device,
        group: Group,
        leader: Leader[JobProtocol] | None,
    ) -> None:
        super().__init__(state, device, group, leader)
        self.loop = loop
        self.countdown = Countdown()

    def start(self) -> None:
        """Returns once there is an interval to train through, and the model holds the run's weights."""
        start = self.ask_leader(lambda leader: leader.see_through(leader.protocol.next_interval()))
        train = start.train
        logger.debug("begins interval %d of round %d, %d steps", train.number, train.round, train.steps)
        self.tally = Tally()
        self.countdown.begin(start, self.fragments)
        self.loop.begin_interval(start)
        self.began = time.monotonic()

    def after_step(self, step: int) -> None:
        self.count_step(step)
        if self.leader:
            self.leader.report_progress()
        news = self.ask_leader(_news) if self.fragments > 1 else NO_NEWS
        seconds = self.group.broadcast(time.monotonic() - self.began) if self.countdown.train.seconds else 0.0
        if self.countdown.count_step(news, seconds):
            self.end_interval()

    def end_interval(self) -> None:
        """The loop calls this itself if it runs out of data."""
        figures = self.gather_figures(self.loop.end_interval(), complete=self.countdown.is_complete)
        if self.leader:
            self.leader.see_through(self.leader.protocol.end_interval(figures))
        self.start()


def _news(leader: Leader[JobProtocol]) -> News:
    leader.take_news()
    return leader.protocol.after_step()
