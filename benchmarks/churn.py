"""Ten minutes of jobs/mnist.py on 4 workers over OpenSSH, while workers and the coordinator are killed.

Rounds take 2 s, paced by sleeping. Every 15 s a random worker gets SIGKILL; so does the coordinator, 3
times, and `resume` follows. Workers count their steps in files of their own, so the work that was lost
is known without trusting the records. The undisturbed run has as many samples, and does not sleep.
"""

import random
import statistics
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Row

import psutil

from benchmarks.support.report import Report, at_least, at_most, main, parser_for, under
from benchmarks.support.roundhouse import MANAGE, Training, end_of, open_bench
from benchmarks.support.timing import require, wait_for
from scheduler_app.backends.ssh.loopback import LoopbackSshd

WORKERS, STEPS, BATCH = 4, 10, 32
LAST_ROUNDS_SPARED = 3  # so that no kill races the end of the run


@dataclass(frozen=True)
class Plan:
    rounds: int
    round_seconds: float
    kill_every: float
    crashes: int


@dataclass(frozen=True)
class Kill:
    pid: int
    round_seconds: float  # of the round that it fell in


class Churn:
    def __init__(self, training: Training, servers: list[LoopbackSshd], plan: Plan, seed: int) -> None:
        self.training, self.servers, self.plan = training, servers, plan
        self.random = random.Random(seed)
        self.kills: list[Kill] = []
        self.outages: list[float] = []  # from each crash to the end of the next round

    def run(self) -> None:
        plan, training = self.plan, self.training
        wait_for(training, training.ends, "the first round")
        kill_at = time.monotonic() + plan.kill_every
        while (done := training.runs()[0]["rounds_done"]) < plan.rounds - LAST_ROUNDS_SPARED:
            training.check_alive()
            if done >= plan.rounds * (len(self.outages) + 1) / (plan.crashes + 1):
                self._kill_coordinator()
            elif time.monotonic() >= kill_at:
                kill_at = max(kill_at + plan.kill_every, time.monotonic() + plan.kill_every / 2)
                self._kill_worker()
            time.sleep(0.1)
        training.process.popen.wait()

    def _kill_worker(self) -> None:
        training = self.training
        running = wait_for(training, lambda: training.rows("worker", "state = 'RUNNING'"), "a worker")
        victim = self.random.choice(running)
        trainer = psutil.Process(victim["pid"])
        supervisor = trainer.parent()
        require(any(server.has_started(supervisor) for server in self.servers), "That is not our worker.")
        killed_at = time.time()
        supervisor.kill()  # first, so that nobody is left to tell the coordinator
        with suppress(psutil.NoSuchProcess):  # it follows its supervisor by itself
            trainer.kill()

        lost = f"id = {victim['id']} AND state = 'FAILED'"
        wait_for(training, lambda: training.rows("worker", lost), "the kill to be noticed")
        round = self._round_after(killed_at)
        self.kills.append(Kill(victim["pid"], round["seconds"] + round["recover_seconds"]))

    def _kill_coordinator(self) -> None:
        training = self.training
        time.sleep(self.random.uniform(0, self.plan.round_seconds))  # anywhere in a round
        training.check_alive()
        training.process.popen.kill()
        require(training.process.popen.wait() == -9, "The coordinator did not die of the kill.")
        killed_at = time.time()
        training.process = training.bench.spawn(*MANAGE, "resume", training.runs()[0]["experiment_id"])
        self.outages.append(end_of(self._round_after(killed_at)) - killed_at)

    def _round_after(self, moment: float) -> Row:
        later = f"started_at + seconds > {moment!r}"
        return wait_for(self.training, lambda: self.training.rows("round", later), "the next round")[0]


def check_records(churn: Churn) -> None:
    training, numbers = churn.training, list(range(churn.plan.rounds))
    require([merged["number"] for merged in training.rounds()] == numbers, "A round is missing or repeated.")
    ended = training.rows("event", "kind = 'round_end' AND error = '' AND NOT superseded")
    require([event["round"] for event in ended] == numbers, "A round is missing or repeated in the timeline.")
    require(training.runs()[0]["attempt"] == 1 + churn.plan.crashes, "Not every crash was one more attempt.")
    lost = sorted(worker["pid"] or 0 for worker in training.rows("worker", "state = 'FAILED'"))
    require(churn.kills, "No worker was killed.")
    require(lost == sorted(kill.pid for kill in churn.kills), "A worker that nobody killed was lost.")


def report_losses(report: Report, churn: Churn, tally: Path) -> None:
    rounds = churn.training.rounds()
    usual = statistics.median(
        merged["seconds"] for merged in rounds if merged["survivors"] == merged["workers"]
    )
    delays = [kill.round_seconds - usual for kill in churn.kills]
    report.add("Usual round", usual, "s")
    report.add("Delay of a round by a killed worker: median", statistics.median(delays), "s")
    report.add("Delay of a round by a killed worker: longest", max(delays), "s", under(1))
    report.add("From a coordinator's kill to the next merge: longest", max(churn.outages), "s")

    # Steps take equally long, so their shares are those of the time.
    steps = {int(file.name): file.stat().st_size for file in tally.iterdir()}
    cut_short = sum(steps.get(kill.pid, 0) % STEPS for kill in churn.kills)
    taken, merged = sum(steps.values()), sum(merged["steps"] for merged in rounds)
    require(merged <= taken - cut_short, "More steps were merged than were taken.")
    report.add(
        "Survivors' training time that is in the model", 100 * merged / (taken - cut_short), "%", at_least(95)
    )
    report.add("All training time that is in the model", 100 * merged / taken, "%")
    possible = WORKERS * STEPS * (end_of(rounds[-1]) - rounds[0]["started_at"]) / usual
    report.add(
        "Steps merged, of those that 4 unharmed workers would take",
        100 * merged / possible,
        "%",
        at_least(90),
    )
    report.details |= {"delays": delays, "outages": churn.outages}


def measure(report: Report, options: Namespace) -> None:
    plan = Plan(30, 1.0, 10.0, 1) if options.smoke else Plan(300, 2.0, 15.0, 3)
    settings = {"backend": "inventory", "compress": "auto", "nodes": WORKERS}
    settings |= {"local_steps": STEPS, "batch_size": BATCH}
    with open_bench() as bench:
        job, servers = bench.beside_examples("paced_mnist.py"), bench.add_machines(WORKERS)
        (tally := bench.folder / "tally").mkdir()
        paced = {"pause": plan.round_seconds / STEPS, "tally": tally}
        churned = bench.train(job, rounds=plan.rounds, param=paced, **settings)
        churn = Churn(churned, servers, plan, options.seed)
        churn.run()
        churned.process.finish()
        report.add("Workers killed", len(churn.kills))
        report.add("Coordinators killed", len(churn.outages))
        report_losses(report, churn, tally)
        check_records(churn)

        samples = sum(merged["samples"] for merged in churned.rounds())
        undisturbed = bench.train(job, rounds=round(samples / (WORKERS * STEPS * BATCH)), **settings)
        undisturbed.finish()
        both = {"churned": churned, "undisturbed": undisturbed}
        for name, training in both.items():
            report.add(f"Samples: {name}", sum(merged["samples"] for merged in training.rounds()))
            report.add(f"Accuracy: {name}", 100 * training.results("accuracy")[0], "%")
        gap = 100 * abs(churned.results("accuracy")[0] - undisturbed.results("accuracy")[0])
        report.add("Difference in accuracy", round(gap, 4), "points", at_most(1))
        finished = sum(training.runs()[0]["state"] == "FINISHED" for training in both.values())
        report.add("Runs that finished, with each round recorded once", finished, "", at_least(len(both)))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="Picks the victims (0)")
    main("churn", measure, parser)
