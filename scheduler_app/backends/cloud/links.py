"""How fast a run's machines would exchange weights with the one that merges, as far as their offers tell.

An offer names its host and its place, and the speeds that its host measured to a test server nearby. What is
left of those over a distance is a guess. A run times the real links (engine/depots/choosing.py).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Self

from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.engine.core.fitting import SHORTEST_INTERVAL, Stages
from scheduler_app.protocol.fragments import FEW_FRAGMENTS

MEGABIT = 1e6 / 8  # bytes
TYPICAL_SPEED = 500 * MEGABIT  # a second, that is reached between two machines
TYPICAL_ROUND_TRIP = 0.03
DECISION_SECONDS = 0.15  # A merge on a node takes three round trips to the coordinator.
CLEARLY_FASTER = 1.3  # Both are as in engine/depots/choosing.py, which imports torch.
MOST_CANDIDATES = 4
REGIONS = (
    "US CA MX",
    "AR BR CL CO PE UY",
    "AT BE BG BY CH CZ DE DK EE ES FI FR GB GR HR HU IE IS IT LT LU LV MD MK NL NO PL PT RO RS SE SI SK UA",
    "CN HK JP KR MO TW",
    "ID MY PH SG TH VN",
    "AU NZ",
)
REGION_OF = {country: region for region in REGIONS for country in region.split()}


class Distance(Enum):
    """Its round trip in seconds, and the share of a listed speed that is reached over it."""

    HOST = 0.005, 0.9
    PLACE = 0.01, 0.8
    COUNTRY = 0.03, 0.7
    REGION = 0.05, 0.6
    FAR = 0.15, 0.35

    def __init__(self, round_trip: float, reached: float) -> None:
        self.round_trip = round_trip
        self.reached = reached


def distance(one: Offer, other: Offer) -> Distance:
    """A machine that does not say where it is counts as far, unless it is of the same host."""
    is_same_host = one.host_id and one.host_id == other.host_id
    if is_same_host and (one.country, one.place) == (other.country, other.place):
        return Distance.HOST
    if one.country and one.country == other.country:
        return Distance.PLACE if one.place and one.place == other.place else Distance.COUNTRY
    return Distance.REGION if other.country in REGION_OF.get(one.country, "").split() else Distance.FAR


@dataclass(frozen=True)
class Links:
    """The seconds for each byte that every worker sends to the merging machine, and gets from it."""

    pull: float
    push: float
    round_trip: float

    @classmethod
    def typical(cls, workers: int, workers_per_machine: int = 1) -> Self:
        seconds = max(0, workers - workers_per_machine) / TYPICAL_SPEED
        return cls(seconds, seconds, TYPICAL_ROUND_TRIP)

    @classmethod
    def to(cls, merging: Offer, machines: Sequence[Offer], workers_per_machine: int = 1) -> Self:
        """The others share its link, and each has its own. Its own workers need none."""
        ways = [(other, distance(merging, other)) for other in machines if other is not merging]
        if not ways:
            return cls(0.0, 0.0, 0.0)

        def seconds(listed: float, way: Distance) -> float:
            return workers_per_machine / (listed * MEGABIT * way.reached if listed else TYPICAL_SPEED)

        shared_pull = sum(seconds(merging.down_speed, way) for _, way in ways)
        shared_push = sum(seconds(merging.up_speed, way) for _, way in ways)
        return cls(
            pull=max(shared_pull, *(seconds(other.up_speed, way) for other, way in ways)),
            push=max(shared_push, *(seconds(other.down_speed, way) for other, way in ways)),
            round_trip=max(way.round_trip for _, way in ways),
        )

    @property
    def latency(self) -> float:
        """Of each merge, whatever its size."""
        return self.round_trip + DECISION_SECONDS

    def stages(self, size: float) -> Stages:
        """Of so many bytes from every worker."""
        return Stages.estimated(size * self.pull, 0.0, size * self.push, self.latency)


def merging_machine(machines: Sequence[Offer], update_bytes: float) -> Offer:
    """The first, unless another is clearly faster."""
    candidates = machines[:MOST_CANDIDATES]
    stages = [Links.to(candidate, machines).stages(update_bytes / FEW_FRAGMENTS) for candidate in candidates]
    delays = [sum(times) - DECISION_SECONDS for times in stages]
    is_beaten = delays[0] > CLEARLY_FASTER * min(delays) + SHORTEST_INTERVAL
    return candidates[delays.index(min(delays)) if is_beaten else 0]
