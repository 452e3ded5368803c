"""Two workers on jobs/char_gpt.py, one slowed 4 times by sleeping, in rounds of 2 s by the clock.

A worker's separate speed is that of its steps alone, with none of a round's costs. The two separate
runs go side by side, so that they share the machine as the workers of one run do.
"""

import json
from argparse import Namespace

from benchmarks.support.report import Report, at_least, main, parser_for
from benchmarks.support.roundhouse import end_of, open_bench, per_second
from benchmarks.support.timing import run_for


def measure(report: Report, options: Namespace) -> None:
    round_seconds, apart_seconds, together_seconds = (0.5, 1, 2) if options.smoke else (2, 60, 60)
    with open_bench() as bench:
        job, speeds = bench.beside_examples("slowed_gpt.py"), {}
        apart = {
            name: bench.train(job, nodes=1, round_seconds=round_seconds, param={"slow_rank": slow_rank})
            for name, slow_rank in (("fast", -1), ("slow", 0))
        }
        for training in apart.values():
            run_for(training, apart_seconds)
        for name, training in apart.items():
            rounds = training.rounds()
            speeds[name] = per_second(rounds, "steps") / per_second(rounds, "train_seconds")
            report.add(f"Separately: the {name} worker", speeds[name], "steps/s")
        for training in apart.values():
            training.stop()
        report.add("Separately: fast / slow", speeds["fast"] / speeds["slow"])

        training = bench.train(job, nodes=2, round_seconds=round_seconds, param={"slow_rank": 1})
        run_for(training, together_seconds)
        training.stop()
        rounds = training.rounds()
        together, seconds = per_second(rounds, "steps"), end_of(rounds[-1]) - end_of(rounds[0])
        for rank, name in enumerate(speeds):
            where = f"kind = 'train' AND rank = {rank} AND round BETWEEN 1 AND {rounds[-1]['number']}"
            events = [json.loads(event["data"]) for event in training.rows("event", where)]
            steps, trained = (sum(event[key] for event in events) for key in ("steps", "seconds"))
            report.add(f"Together: the {name} worker, while it trains", steps / trained, "steps/s")
            report.add(f"Together: the time that the {name} worker trains", 100 * trained / seconds, "%")
    report.add("Together", together, "steps/s")
    report.add(
        "Together / the sum of their separate speeds", together / sum(speeds.values()), "", at_least(0.9)
    )


if __name__ == "__main__":
    main("unequal", measure, parser_for(__doc__))
