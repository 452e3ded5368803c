"""Follows one schedule, or checks a range of them on every core. __init__.py has the usage."""

import gc
import sys
from collections import Counter
from multiprocessing import Pool

from tests.simulation.simulation import Simulation

AT_A_TIME = 1000


def check(seeds):
    seen, failures = Counter(), []
    for seed in seeds:
        try:
            simulation = Simulation(seed).run()
            seen.update([*simulation.seen, simulation.ending])
        except Exception as error:
            failures.append(f"seed {seed}: {type(error).__name__}: {error}")
    return seen, failures


def check_all(first, stop):
    batches = [range(start, min(stop, start + AT_A_TIME)) for start in range(first, stop, AT_A_TIME)]
    seen, failed = Counter(), 0
    gc.freeze()  # or a tenth of the time goes to collecting
    gc.set_threshold(50_000)
    with Pool() as pool:
        for counts, failures in pool.imap(check, batches):
            seen += counts
            failed += len(failures)
            for failure in failures:
                print(failure, flush=True)
    for case, count in sorted(seen.items()):
        print(f"{count:>9,} {case}")
    print(f"{stop - first:,} schedules, of which {failed:,} failed.")
    return failed or seen["steps lost with their worker"] > 0.01 * (stop - first)


if __name__ == "__main__":
    numbers = list(map(int, sys.argv[1:]))
    if len(numbers) == 1:
        print(Simulation(numbers[0], show=print).run().ending)
    else:
        sys.exit(bool(check_all(*numbers)))
