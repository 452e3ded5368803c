"""The depot that a run uses, and the one that takes over when it is lost."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.core.failures import MergerLost
from scheduler_app.engine.depots.choosing import Chooser
from scheduler_app.engine.depots.depot import Depot, DepotLost
from scheduler_app.engine.depots.problems import for_viewers
from scheduler_app.engine.sessions.post import Post
from scheduler_app.engine.sessions.session import Sessions
from scheduler_app.engine.tasks import Changes
from scheduler_app.merging.journal import KEPT_ROUNDS
from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.codec import Codec, update_size
from scheduler_app.protocol.layout import Layout

MOST_LOSSES = 3  # in one round
PATIENCE_SHARE = 0.25  # of the link's timeout, for which a worker tries to reach a depot
Result = TypeVar("Result")


class MergingNode:
    def __init__(self, attempt: Attempt, sessions: Sessions, depot: Depot, layout: Layout) -> None:
        self.attempt = attempt
        self.sessions = sessions
        self.layout = layout
        self.depot = depot  # a lost one, until its successor has the model
        self._routed_to: Depot | None = depot
        self._posts: list[Post] = []
        self._is_over = False
        self._changes = Changes()

    def route(self, post: Post) -> None:
        """Its worker uses the depot from now on."""
        over = [other for other in self._posts if other.is_over]
        self.depot.tell(d.Forget([], [other.sender for other in over]))
        self._posts = [*(other for other in self._posts if not other.is_over and other is not post), post]
        depot, assignment, layout = self._routed_to, self.attempt.assignment, self.layout
        everything = range(len(layout.fragments)), range(len(layout.buffers))
        # The last interval and a meeting send a round's bytes at once.
        keeps = (KEPT_ROUNDS + 1) * update_size(layout, Codec(assignment.settings.compress), *everything)
        door = depot.door_from(post.node) if depot else None
        post.send(m.Route(door, keeps, assignment.link_timeout * PATIENCE_SHARE))

    def route_all(self) -> None:
        for session in self.sessions.live:
            self.route(session.post)

    async def with_depot(self, work: Callable[[Depot], Awaitable[Result]]) -> Result:
        """Does it again with the successor, if the depot is lost. Raises MergerLost if none comes."""
        while True:
            await self._changes.until(lambda: self._is_over or not self.depot.lost.is_set())
            if self.depot.lost.is_set():
                raise self._failure("no node could take over")
            with suppress(DepotLost):
                return await work(self.depot)

    async def keep_replacing(
        self, is_needed: Callable[[], bool], take_over: Callable[[Depot], Awaitable[None]]
    ) -> None:
        """`is_needed` is asked at each loss. `take_over` gives a new depot the model."""
        losses, in_round = 0, -1
        try:
            lost = self.depot
            while True:
                await lost.lost.wait()
                needs_successor = is_needed()
                self._reroute(None)
                await lost.close()
                if not needs_successor:
                    return
                rounds = self.attempt.run.progress.rounds
                losses, in_round = losses + 1 if rounds <= in_round + 1 else 1, rounds
                if losses > MOST_LOSSES:
                    raise self._failure("those that took over were lost too", may_use_node=False)
                lost = await self._replace(lost, take_over)
        finally:
            self._is_over = True
            self._changes.note()

    async def note_cut_off(self, rank: int, notice: m.CutOff) -> None:
        """Raises MergerLost, unless it is the depot that has gone."""
        depot = self._routed_to
        if not (depot and depot.number == notice.depot):
            return
        with suppress(DepotLost):
            await depot.read(depot.ask(d.Request), dict)
            cause = f"Worker {rank} cannot reach {depot.node} any more ({for_viewers(notice.problem)})."
            raise MergerLost(cause, may_use_node=False)

    async def close(self) -> None:
        for depot in {self.depot, self._routed_to or self.depot}:
            await depot.close()

    async def _replace(self, lost: Depot, take_over: Callable[[Depot], Awaitable[None]]) -> Depot:
        """Returns the successor, which may be lost by then."""
        choice = await Chooser(self.attempt, self.sessions, self.layout, avoiding=lost.node).choose(
            must_be_faster=False
        )
        if not (depot := choice.depot):
            raise self._failure("no other node can merge")
        self._reroute(depot)
        with suppress(DepotLost):
            await take_over(depot)
            self.attempt.timeline.note(
                f"The merging on {lost.node} was lost: {lost.problem}. {depot.node} has taken over, from "
                "the weights that the workers hold.",
                warning=True,
            )
            self.depot = depot
            self._changes.note()
            for session in self.sessions.live:
                session.outbox.note_merge([], merged_theirs=False)
        return depot

    def _reroute(self, depot: Depot | None) -> None:
        self._routed_to = depot
        self.route_all()

    def _failure(self, why: str, *, may_use_node: bool = True) -> MergerLost:
        depot = self.depot
        text = f"The merging on {depot.node} was lost ({depot.problem}), and {why}."
        return MergerLost(text, may_use_node=may_use_node)
