import dataclasses

import pytest

from scheduler_app.backends.cloud.choice import find_offers
from scheduler_app.reports.money.projection import Measured
from scheduler_app.reports.money.rental_options import best_within, one_machine_is_better, rental_options
from scheduler_app.spec.settings import Settings

pytestmark = pytest.mark.django_db

MEASURED = Measured(0, 4 * 10**8, "", 20 << 30, 0.5, 10**8, 10**8, 10.0, 0.0, 0.0, 300.0, setup_bytes=10**10)
WANTED = {"nodes": 4, "rounds": 100, "local_steps": 400, "compress": "int8", "overlap": "on", "budget": 20}


def options_for(measured=MEASURED, **given):
    wanted = Settings(**WANTED | given, gpu_type="3090")
    options = rental_options(measured, wanted, find_offers(wanted, at_least=1)[0])
    return {(option.gpu_name, option.nodes, option.gpus): option for option in options}


def test_each_option_trains_on_the_same_samples_and_is_priced_by_hand(vast):
    options = options_for()

    types = ("RTX 3090", "RTX 4090", "RTX 5090")
    assert {(name, nodes, 1) for name in types for nodes in (1, 2, 4, 8)} | {("RTX 4090", 1, 2)} <= set(
        options
    )
    assert not any(name == "RTX 3060" for name, *_ in options)  # The job does not fit it.
    assert {option.settings["steps"] * option.nodes * option.gpus for option in options.values()} == {160_000}
    assert {key[0] for key, option in options.items() if option.is_measured} == {"RTX 3090"}

    # The start, the steps at 44 / 97 of their time, and the last update's way back.
    alone = options["RTX 4090", 1, 1]
    assert alone.seconds == pytest.approx(300 + 160_000 * 0.5 * 44 / 97 + 5)
    # Its hours with a disk, and 5 GB of image, 10 of data and 40 each way for the 400 rounds.
    assert alone.cost_usd == pytest.approx(
        alone.seconds / 3600 * (0.28 * 1.03 + 32 * 0.15 / 720) + 95 * 0.002
    )

    cheapest, fastest = best_within(list(options.values()), 20)
    assert (cheapest, fastest.nodes) == (alone, 8) and not one_machine_is_better(options.values(), 20)
    assert best_within(list(options.values()), alone.cost_usd) is None  # Something is held back.


def test_a_hosts_bandwidth_can_lengthen_a_measured_transfer_but_never_shorten_it(vast):
    def transfer_of(seconds):
        """A gigabit host would move the 100 MB in about a second; a far one's SSH channel does not."""
        measured = dataclasses.replace(MEASURED, transfer_seconds=seconds, start_seconds=0.0)
        return options_for(measured)["RTX 3090", 1, 1].seconds - 160_000 * 0.5

    assert (transfer_of(16.0), transfer_of(0.1)) == pytest.approx((8, 800 / 450))


def test_one_machine_is_the_better_buy_for_a_run_that_is_mostly_its_start(vast):
    options = list(options_for(rounds=1, local_steps=50).values())
    assert one_machine_is_better(options, 20)

    def option(nodes, seconds, cost):
        return dataclasses.replace(options[0], nodes=nodes, seconds=seconds, cost_usd=cost)

    # A single machine as fast as the four is no argument if it costs more.
    assert not one_machine_is_better([option(1, 186, 1.6), option(4, 89, 3.1), option(1, 93, 4.3)], 20)
