"""What a run that merges on a node will move between its machines, and what that costs.

In each round every worker sends the model and gets it back, and both ends of each transfer are billed. So the
merging machine pays for as much as all the others together, and for the checkpoints that it sends home.
Rounds that are fitted to the links keep those busy: a smaller model is sent more often, and saves little.

A run that merges on the coordinator is held to the home line. The setting `traffic` stands for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from scheduler_app.backends.cloud.links import MEGABIT, Links, merging_machine
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.speed_up import RUN_STEPS, speed_up
from scheduler_app.engine.core.fitting import fitted_steps
from scheduler_app.models import JobRun, Rental
from scheduler_app.protocol.fragments import count_fragments
from scheduler_app.spec.settings import Settings

GB = 10**9
BYTES_PER_VALUE = {"none": 4, "int8": 1.008, "int4": 0.508}
HOME_SHARE = 0.2  # Both are as in engine/depots/homecoming.py, which imports torch.
CHECKPOINT_SECONDS = 3.0
HOME_SPEED = 100 * MEGABIT  # a second, towards the coordinator
SLOW_HOME_SPEED = 50 * MEGABIT  # what the budget allows for
RECENT_ROUNDS = 5


@dataclass(frozen=True)
class Model:
    parameters: float  # trainable
    step_seconds: float
    gpu_speed: float  # the score of the GPU that takes so long; 0 if no GPU is known to matter
    is_known: bool = True

    @classmethod
    def of(cls, run: JobRun) -> "Model | None":
        """As the latest rounds of a run on rented machines show it."""
        rounds = list(run.rounds.filter(steps__gt=0, survivors__gt=0).reverse()[:RECENT_ROUNDS])
        if not rounds:
            return None
        spec = run.spec
        update_bytes = median_low(round.pulled_bytes / round.survivors for round in rounds)
        step_seconds = median_low(round.train_seconds * round.survivors / round.steps for round in rounds)
        offer = Rental.objects.filter(run=run).values_list("offer", flat=True).last()
        gpu_speed = offer["speed"] / offer["gpu_count"] if offer and spec.gpus != 0 else 0.0
        return cls(update_bytes / BYTES_PER_VALUE[spec.compress], max(step_seconds, 1e-4), gpu_speed)

    def step_seconds_on(self, machines: Sequence[Offer]) -> float:
        slowest = min((machine.speed / (machine.gpu_count or 1) for machine in machines), default=0.0)
        return self.step_seconds * (self.gpu_speed / slowest if self.gpu_speed and slowest else 1)


ASSUMED_MODEL = Model(124e6, 0.3, 100.0, is_known=False)
ASSUMPTION = (
    "The model's size is not known yet, so that is the traffic of 124M parameters. A dry run measures it."
)


def checkpoint_bytes(parameters: float, wanted: Settings) -> float:
    """The weights and DiLoCo's momentum. A script's state is taken to be Adam's two moments."""
    return 4 * parameters * (1 + (wanted.strategy == "diloco") + 2 * wanted.is_script)


def checkpoints_a_second(size: float, home_speed: float, round_seconds: float) -> float:
    return 1 / max(size / home_speed / HOME_SHARE, round_seconds, CHECKPOINT_SECONDS)


@dataclass(frozen=True)
class Rounds:
    steps: float
    seconds: float
    busy_share: float  # of that time, in which workers train


@dataclass(frozen=True)
class Traffic:
    """Of one run."""

    wanted: Settings
    model: Model = ASSUMED_MODEL

    @property
    def is_between_nodes(self) -> bool:
        return self.wanted.may_merge_on_node

    @property
    def update_bytes(self) -> float:
        return self.model.parameters * BYTES_PER_VALUE[self.wanted.compress]

    @property
    def last_checkpoint_bytes(self) -> float:
        """What is still on a node when the run ends. It is 0 until a round has shown the model's size."""
        if not (self.is_between_nodes and self.model.is_known):
            return 0.0
        best = 4 * self.model.parameters * bool(self.wanted.best)
        return checkpoint_bytes(self.model.parameters, self.wanted) + best

    def ranked(self, offers: list[Offer]) -> list[Offer]:
        """The best buy first, each with the traffic of a machine that does not merge."""
        if not self.is_between_nodes:
            return offers
        priced = [offer.with_traffic(self._gigabytes([offer], self._typical_links)) for offer in offers]
        priced.sort(key=lambda offer: (offer.all_in, -offer.reliability))
        return priced if self.wanted.gpus == 0 else sorted(priced, key=lambda offer: -offer.speed_per_dollar)

    def all_in(self, machines: Sequence[Offer]) -> float:
        """USD an hour for all of a run's machines, with their traffic."""
        if not (self.is_between_nodes and machines):
            return sum(machine.all_in for machine in machines)
        merging = merging_machine(machines, self.update_bytes)
        return self._all_in(machines, merging, self._links_to(merging, machines))

    def worth(self, machines: Sequence[Offer]) -> float:
        """How fast they bring the loss down, for the dollar.

        Their traffic is that of typical links. Or slow ones would win by moving less, which is better had
        from `local-steps`.
        """
        slowest = min(machine.speed for machine in machines)
        if not self.is_between_nodes:
            return slowest / (self.all_in(machines) or 1)
        merging = merging_machine(machines, self.update_bytes)
        links = self._links_to(merging, machines)
        rounds = self._rounds(machines, links)
        gain = speed_up(self.wanted.nodes, rounds.steps, self._run_steps(rounds)) * rounds.busy_share
        # Also where the rounds hide it, a long way is likelier to be slower than listed, or to break.
        nearness = 1 - links.round_trip / 2
        return slowest * gain * nearness / (self._all_in(machines, merging, self._typical_links) or 1)

    @property
    def _typical_links(self) -> Links:
        return Links.typical(self.wanted.nodes, self.wanted.workers_per_machine)

    def _links_to(self, merging: Offer, machines: Sequence[Offer]) -> Links:
        return Links.to(merging, machines, self.wanted.workers_per_machine)

    def _run_steps(self, rounds: Rounds) -> float:
        if self.wanted.is_script:  # It has not told its length yet.
            return RUN_STEPS[-1]
        return self.wanted.steps or self.wanted.rounds * rounds.steps

    def _rounds(self, machines: Sequence[Offer], links: Links) -> Rounds:
        wanted, step = self.wanted, self.model.step_seconds_on(machines)
        fragments = count_fragments(int(self.model.parameters), wanted.fragments)
        fitted = fitted_steps(links.stages(self.update_bytes / fragments), fragments, 1 / step)
        training = wanted.round_seconds or (wanted.local_steps or fitted) * step
        if wanted.overlap == "on":
            seconds = max(training, self.update_bytes * max(links.pull, links.push))
        else:
            seconds = training + sum(links.stages(self.update_bytes))
        return Rounds(training / step, seconds, training / seconds)

    def _weights_gigabytes(self, rounds: Rounds) -> float:
        """An hour and each way, between the merging machine and another."""
        return self.wanted.workers_per_machine * self.update_bytes / GB * 3600 / rounds.seconds

    def _gigabytes(self, machines: Sequence[Offer], links: Links) -> float:
        is_alone = self.wanted.nodes <= self.wanted.workers_per_machine
        weights = 0.0 if is_alone else self._weights_gigabytes(self._rounds(machines, links))
        return max(self.wanted.traffic, weights)

    def _all_in(self, machines: Sequence[Offer], merging: Offer, links: Links) -> float:
        rounds = self._rounds(machines, links)
        weights = self._weights_gigabytes(rounds)

        def all_in(machine: Offer) -> float:
            peers = len(machines) - 1 if machine is merging else 1
            return machine.all_in_with(max(self.wanted.traffic, peers * weights))

        size = checkpoint_bytes(self.model.parameters, self.wanted)
        checkpoints = size / GB * 3600 * checkpoints_a_second(size, HOME_SPEED, rounds.seconds)
        return sum(map(all_in, machines)) + checkpoints * merging.up_price
