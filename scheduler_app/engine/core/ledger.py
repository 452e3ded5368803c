"""Makes every step count once, in every fragment.

An update of a fragment holds all the steps that its worker has taken since its last merged one. That is a
round for most workers, less for one that was hurried or has just joined, and more for one that was passed
over. Meanwhile the run has gone on by some steps, which the fragment is *owed*. So a merge divides each
update by its steps, takes the mean by samples, and multiplies that by the steps owed, as FedNova does (Wang
et al., 2020). Where all took the same steps, that is the plain weighted mean. With a constant gradient, every
weight moves by the run's number of steps, whoever was late.

Fragments are merged in turn, so some are always behind the run's step. Their missing steps are only in the
workers' own weights. Once no worker is left that holds them, the run *replays*: it trains again from the step
of the oldest fragment, and each other fragment ignores the steps that it already has.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from scheduler_app.merging.orders import Blend

# An update never stands for more than this many times its steps. What is still owed waits for the next merge.
LONGEST_STRETCH = 2


@dataclass(frozen=True)
class Effort:
    """The training that an update of one fragment holds."""

    steps: int = 0
    samples: int = 0

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(self.steps + other.steps, self.samples + other.samples)

    def __sub__(self, other: "Effort") -> "Effort":
        return Effort(self.steps - other.steps, self.samples - other.samples)


NO_EFFORT = Effort()


@dataclass(frozen=True)
class Replay:
    """Steps that `fragment` already has, and that the fragments before it lack."""

    fragment: int
    step: int
    steps: int


class Ledger:
    def __init__(self, step: int, fragments: int, behind: Sequence[int] = ()) -> None:
        self.step = step  # of the run, at the end of the last merged interval
        self.behind = list(behind) if len(behind) == fragments else [0] * fragments  # the steps owed to each

    @property
    def is_level(self) -> bool:
        return not any(self.behind)

    def advance(self, steps: int) -> None:
        self.step += steps
        self.behind = [owed + steps for owed in self.behind]

    def pay(self, fragment: int, efforts: Mapping[int, Effort], round_steps: int) -> Blend:
        useful = {rank: effort for rank, effort in efforts.items() if effort.steps and effort.samples}
        longest = max((effort.steps for effort in useful.values()), default=0)
        paid = min(self.behind[fragment], LONGEST_STRETCH * longest)
        self.behind[fragment] -= paid
        samples = sum(effort.samples for effort in useful.values())
        shares = {rank: effort.samples / samples for rank, effort in useful.items() if paid}
        factors = {rank: share * (paid / useful[rank].steps) for rank, share in shares.items()}
        return Blend(factors, min(1.0, paid / round_steps), shares=shares)

    def replays(self) -> Iterator[Replay]:
        """From the step of the oldest fragment to the run's."""
        step = self.step - max(self.behind)
        for fragment in sorted(range(len(self.behind)), key=lambda fragment: -self.behind[fragment]):
            if steps := self.step - self.behind[fragment] - step:
                yield Replay(fragment, step, steps)
                step += steps
