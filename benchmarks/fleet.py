"""2 schedulers and 2 web processes carry 50 live runs on PostgreSQL and Redis, and each kind then fails.

A run has one real worker, whose training is simulated: a round is a sleep of 2 s. Each run is followed
by one websocket client at each web process. After a quiet minute one scheduler is frozen and later woken,
the other is killed, and so is a web process. At the end what each client got is compared with the records.
"""

import signal
import statistics
import time
from argparse import Namespace
from collections import Counter
from itertools import pairwise

import psutil

from benchmarks.support.report import Report, at_least, at_most, main, parser_for
from benchmarks.support.roundhouse import ENDLESS, ONE_THREAD, Process
from benchmarks.support.team import Follower, Team, open_team
from benchmarks.support.timing import require, wait_for
from benchmarks.support.workloads import WORKLOADS

ROUND_SECONDS = 2.0
FAILOVER_SECONDS = 30
RUNS = "(SELECT *, experiment_id || '.' || number AS label FROM scheduler_app_jobrun) AS run"


def runs_of(team: Team, scheduler: Process) -> set[str]:
    owner = "SELECT id FROM scheduler_app_coordinator WHERE pid = %s"
    rows = team.query(f"SELECT label FROM {RUNS} WHERE owner_id = ({owner})", scheduler.popen.pid)
    return {label for (label,) in rows}


def next_merges(team: Team, runs: set[str], moment: float) -> float:
    """Waits until each run has merged a round that began after `moment`. Returns how long the last took."""
    firsts = f"""
        SELECT min(round.started_at + seconds) FROM scheduler_app_round AS round
        JOIN {RUNS} ON run.id = run_id
        WHERE round.started_at > %s AND label = ANY(%s) GROUP BY label
    """
    wait_for(team, lambda: len(team.query(firsts, moment, list(runs))) == len(runs), "merges", pause=0.5)
    return max(team.query(firsts, moment, list(runs)))[0] - moment


def cpu_seconds(team: Team) -> Counter[str]:
    postgres = psutil.Process(team.postgres.process.pid)
    used = Counter({"PostgreSQL": sum(postgres.cpu_times()[:4])})  # with its children that have ended
    for backend in postgres.children():
        try:
            used["PostgreSQL"] += sum(backend.cpu_times()[:2])
        except psutil.NoSuchProcess:
            continue
    for name, processes in (("both schedulers", team.schedulers), ("both web processes", team.webs.values())):
        used[name] = sum(sum(psutil.Process(process.popen.pid).cpu_times()[:2]) for process in processes)
    return used


def report_quiet_time(report: Report, team: Team, followers: list[Follower], seconds: float) -> None:
    before, began = cpu_seconds(team), time.time()
    time.sleep(seconds)
    used, ended = cpu_seconds(team) - before, time.time()
    next_merges(team, runs := {follower.run for follower in followers}, ended)

    delays = [came - at for follower in followers for _, at, came in follower.arrivals if began <= at < ended]
    report.add("Events sent to clients each second", len(delays) / (ended - began))
    report.add("Delay of an event: median", statistics.median(delays), "s")
    report.add("Delay of an event: 95th percentile", statistics.quantiles(delays, n=20)[-1], "s")
    rounds = team.query("SELECT 1 FROM scheduler_app_round WHERE started_at BETWEEN %s AND %s", began, ended)
    pace = len(runs) * (ended - began) / len(rounds)
    report.add(f"From one round to the next, of which {ROUND_SECONDS:g} s are training", pace, "s")
    for name, cpu in used.items():
        report.add(f"CPU: {name}", cpu / (ended - began), "cores")


def report_failover(report: Report, team: Team, scheduler: Process, how: signal.Signals, name: str) -> None:
    runs = runs_of(team, scheduler)
    require(runs, f"The scheduler to be {name} had no run.")
    scheduler.popen.send_signal(how)
    seconds = next_merges(team, runs, time.time())
    require(not runs_of(team, scheduler), f"The {name} scheduler kept a run.")
    what = f"From a scheduler {name} to a merge in each of its {len(runs)} runs"
    report.add(what, seconds, "s", at_most(FAILOVER_SECONDS))


def report_records(report: Report, team: Team, followers: list[Follower]) -> None:
    def by_run(table: str, column: str, where: str = "true") -> dict[str, list[int]]:
        joined = f"scheduler_app_{table} AS its JOIN {RUNS} ON run.id = run_id"
        values = f"array_agg(its.{column} ORDER BY its.{column})"
        return dict(team.query(f"SELECT label, {values} FROM {joined} WHERE {where} GROUP BY label"))

    events, rounds = by_run("event", "seq"), by_run("round", "number")
    merges = by_run("event", "round", "kind = 'round_end' AND error = '' AND NOT superseded")
    wait_for(
        team,
        lambda: all(follower.cursor >= events[follower.run][-1] for follower in followers),
        "the last events",
    )
    got = [(events[follower.run], [seq for seq, _, _ in follower.arrivals]) for follower in followers]
    report.add("Events stored", sum(map(len, events.values())))
    lost = sum(len(set(range(1, stored[-1] + 1)) - set(came)) for stored, came in got)
    report.add(f"Events that any of {len(followers)} clients lost", lost, "", at_most(0))
    repeated = sum(later <= earlier for _, came in got for earlier, later in pairwise(came))
    report.add("Events that any got twice or out of order", repeated, "", at_most(0))
    done = team.query(f"SELECT label, rounds_done FROM {RUNS}")
    whole = sum(rounds[run] == merges[run] == list(range(count)) for run, count in done)
    report.add("Runs with each round merged and recorded once", whole, "", at_least(len(done)))


def measure(report: Report, options: Namespace) -> None:
    count, quiet_seconds = (4, 5) if options.smoke else (50, 60)
    settings = {"nodes": 1, "rounds": ENDLESS, "local_steps": 1, "params": {"pause": ROUND_SECONDS}}
    with open_team(webs=2, schedulers=2) as team:
        began = time.time()
        sweep = {"sweep": {"seed": list(range(count))}, "concurrency": count}
        team.submit(WORKLOADS / "simulated.py", **settings, **sweep, **ONE_THREAD)
        runs = {label for (label,) in team.query(f"SELECT label FROM {RUNS}")}
        followers = [Follower(team, port, run) for port in team.webs for run in runs]
        report.add(f"From submitting to a merge in each of {count} runs", next_merges(team, runs, began), "s")
        report.add(
            "Runs of the busier scheduler",
            max(len(runs_of(team, scheduler)) for scheduler in team.schedulers),
        )
        report_quiet_time(report, team, followers, quiet_seconds)
        restarts = team.query("SELECT 1 FROM scheduler_app_jobrun WHERE attempt > 1")
        report.add("Runs that lost their scheduler meanwhile", len(restarts), "", at_most(0))

        sleeper, victim = team.schedulers
        report_failover(report, team, sleeper, signal.SIGSTOP, "frozen")
        sleeper.popen.send_signal(signal.SIGCONT)
        team.await_lease(sleeper)
        team.schedulers.remove(victim)
        report_failover(report, team, victim, signal.SIGKILL, "killed")

        port, web = team.webs.popitem()
        web.kill()
        team.add_web(port)
        next_merges(team, runs, time.time())
        team.post("experiments/1/stop")
        live = "SELECT 1 FROM scheduler_app_jobrun WHERE state != 'KILLED'"
        wait_for(team, lambda: not team.query(live), "the runs to stop", pause=0.5)
        report_records(report, team, followers)
        report.add("Clients that had to reconnect", sum(follower.connections > 1 for follower in followers))


if __name__ == "__main__":
    main("fleet", measure, parser_for(__doc__))
