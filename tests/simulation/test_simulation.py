"""The protocol under seeded schedules, and the proof that the simulator would notice its faults."""

from collections import Counter
from dataclasses import replace

import pytest

from scheduler_app.engine.core import collectives, data_plans, evaluations, ledger, roster, state
from scheduler_app.engine.sessions import deadlines
from scheduler_app.engine.sessions.state import SessionState
from scheduler_app.merging.versions import Versions
from scheduler_app.worker.sync import protocol, script_protocol
from tests.simulation.numbers import NumberWeights
from tests.simulation.simulation import Simulation
from tests.simulation.tensors import Tensors

SCHEDULES = 10_000
AT_A_TIME = 1000
FAULTS = ("kill", "cut midway", "outage", "stall", "stop", "crash", "diverge", "steer", "reshaped")
OF_JOBS = ("hurried", "passed over", "replayed", "evaluated in training", "base sent again", "stale update")
OF_SCRIPTS = ("looked", "ahead", "latecomer", "started over", "missed", "collective", "stood in")
RETURNS = ("reattached", "taken over")
OF_NODES = ("split", "base lost", "merging taken over", "merged again", "merged without the lost")


def cases_seen(seeds, arithmetic=None):
    seen = Counter()
    for seed in seeds:
        try:
            simulation = Simulation(seed, arithmetic).run()
        except Exception as error:
            error.add_note(f"Seed {seed}. Follow it with: python -m tests.simulation {seed}")
            raise
        seen.update([*simulation.seen, simulation.ending])
    return seen


@pytest.mark.parametrize("first", range(0, SCHEDULES, AT_A_TIME))
def test_every_step_counts_once_and_the_run_ends_in_every_schedule(first):
    seen = cases_seen(range(first, first + AT_A_TIME))

    assert all(seen[case] >= 10 for case in (*FAULTS, *OF_JOBS, *OF_SCRIPTS, *RETURNS)), seen
    assert all(seen[case] for case in OF_NODES), seen
    assert seen["finished"] > 0.9 * AT_A_TIME
    assert seen["steps lost with their worker"] < 0.01 * AT_A_TIME


def test_a_resumed_script_goes_on_although_worker_0_is_given_up_as_it_starts():
    simulation = Simulation(106155).run()

    assert simulation.coordinator.run.workers[0].phase is roster.Phase.GIVEN_UP
    assert simulation.ending == "finished"


def test_a_new_coordinator_that_finds_too_few_of_a_world_left_starts_over():
    simulation = Simulation(11552).run()

    assert {"crash", "started over"} <= simulation.seen and simulation.ending == "finished"


def test_the_same_holds_with_the_real_tensors_and_compression(tmp_path):
    seen = cases_seen(range(400), Tensors(tmp_path))

    assert all(seen[case] for case in (*FAULTS, *OF_JOBS, *OF_SCRIPTS, *RETURNS)), seen


def counts_kept_progress_again(patch):
    """The plain mean, although a worker that was passed over has more steps in its update."""

    def pay(self, fragment, efforts, round_steps, honest=ledger.Ledger.pay):
        blend = honest(self, fragment, efforts, round_steps)
        return replace(blend, factors={rank: 1 / len(blend.factors) for rank in blend.factors})

    patch.setattr(ledger.Ledger, "pay", pay)


def resumes_as_if_level(patch):
    """Each resume drops the steps that the older fragments lack."""
    patch.setattr(state, "Ledger", lambda step, fragments, behind=(): ledger.Ledger(step, fragments))


def adds_the_new_base_to_the_model(patch):
    """After the model has changed, which doubles its weights."""

    def begin_train(self, honest=protocol.WorkerProtocol.begin_train):
        is_changed = self.weights.tensors != self.ready.tensors
        self.starts_afresh &= not (is_changed and self.overlaps)
        return honest(self)

    patch.setattr(protocol.WorkerProtocol, "begin_train", begin_train)


def gives_up_once_another_link_is_back(patch):
    def check_detached(self, now, seconds, run, live, honest=deadlines.Deadlines.check_detached):
        self.missed_for = self.detached_for
        honest(self, now, seconds, run, live)

    patch.setattr(deadlines.Deadlines, "check_detached", check_detached)


def saves_progress_during_a_merge(patch):
    """With an evaluation's result, while the progress is ahead of the weights."""
    patch.setattr(state.Situation, "may_save", True)


def gives_every_fragment_a_rounds_momentum(patch):
    """Also for the few steps of the last interval."""

    def pay(self, fragment, efforts, round_steps, honest=ledger.Ledger.pay):
        return replace(honest(self, fragment, efforts, round_steps), share_of_round=1.0)

    patch.setattr(ledger.Ledger, "pay", pay)


def sends_all_although_it_is_ahead(patch):
    def send_update(self, train, figures, shares, step, honest=protocol.WorkerProtocol.send_update):
        return honest(self, train, figures, dict.fromkeys(shares, 1), step)

    patch.setattr(script_protocol.ScriptProtocol, "send_update", send_update, raising=False)


def never_applies_a_merge(patch):
    patch.setattr(NumberWeights, "apply_merges", lambda self: None)


def merges_only_one_workers_update(patch):
    def pay(self, fragment, efforts, round_steps, honest=ledger.Ledger.pay):
        return honest(self, fragment, dict(list(efforts.items())[:1]), round_steps)

    patch.setattr(ledger.Ledger, "pay", pay)


def sends_a_base_during_its_merge(patch):
    patch.setattr(Versions, "begin_merge", lambda self, interval: None)


def waits_for_a_rank_that_is_gone(patch):
    patch.setattr(collectives.Collectives, "forget", lambda self, rank: None)


def waits_for_the_merge_of_a_void_update(patch):
    patch.setattr(NumberWeights, "forget_update", lambda self, fragment: None)


def keeps_a_lost_workers_rows(patch):
    patch.setattr(data_plans.Leases, "take_back", lambda self, worker: None)


def counts_no_missed_rows(patch):
    patch.setattr(data_plans.Shares, "miss", lambda self, steps: None)


def counts_a_lost_workers_update(patch):
    patch.setattr(roster.OpenInterval, "forget", lambda self, rank: None)


def takes_an_update_twice(patch):
    def book(self, train, *arguments, honest=roster.Worker.book):
        honest(self, train, *arguments)
        self.work.asked[train.id] = train

    def judge(self, read, norm, honest=SessionState.judge):
        verdict = honest(self, read, norm)
        self.trains[read.train.id] = read.train
        return verdict

    patch.setattr(roster.Worker, "book", book)
    patch.setattr(SessionState, "judge", judge)


def forgets_to_evaluate_again(patch):
    patch.setattr(evaluations.Evaluations, "note_loss", lambda self, rank, failure: None)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (counts_kept_progress_again, "a step counts twice|a step was dropped"),
        (resumes_as_if_level, "a step was dropped"),
        (adds_the_new_base_to_the_model, "a step counts twice"),
        (gives_up_once_another_link_is_back, "an outage on the coordinator's side"),
        (saves_progress_during_a_merge, "a checkpoint is ahead of its weights"),
        (gives_every_fragment_a_rounds_momentum, "more momentum than"),
        (sends_all_although_it_is_ahead, "a step counts twice"),
        (never_applies_a_merge, "not the merge"),
        (merges_only_one_workers_update, "left out of a merge|a step was dropped"),
        (sends_a_base_during_its_merge, "in the middle of its merge"),
        (waits_for_a_rank_that_is_gone, "will never come|mixed up"),
        (waits_for_the_merge_of_a_void_update, "will never come"),
        (keeps_a_lost_workers_rows, "rows are lost"),
        (counts_no_missed_rows, "rows trained and 0 missed"),
        (counts_a_lost_workers_update, "no finite update was made for this merge"),
        (takes_an_update_twice, "a step|rows|no fault explains"),
        (forgets_to_evaluate_again, "will never come"),
    ],
)
def test_the_simulator_catches_a_fault_that_is_put_back(plant, complaint, monkeypatch):
    plant(monkeypatch)

    with pytest.raises(AssertionError, match=complaint):
        cases_seen(range(SCHEDULES))
