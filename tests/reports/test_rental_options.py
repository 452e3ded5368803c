import dataclasses

import pytest

from scheduler_app.backends.cloud.choice import find_offers
from scheduler_app.reports.money.projection import Measured
from scheduler_app.reports.money.rental_options import (
    Goal,
    best_within,
    one_machine_is_better,
    rental_options,
)
from scheduler_app.spec.settings import Settings

pytestmark = pytest.mark.django_db

MEASURED = Measured(0, 4 * 10**8, "", 20 << 30, 0.5, 10**8, 10**8, 10.0, 0.0, 0.0, 300.0, setup_bytes=10**10)
WANTED = {"nodes": 4, "rounds": 100, "local_steps": 400, "compress": "int8", "overlap": "on", "budget": 20}


def options_for(measured=MEASURED, steps_alone=160_000, **given):
    wanted = Settings(**WANTED | given, gpu_type="3090")
    options = rental_options(measured, wanted, find_offers(wanted, at_least=1)[0], Goal(steps_alone))
    return {
        (option.gpu_name, option.machines, option.nodes * option.gpus // option.machines): option
        for option in options
    }


def test_each_option_reaches_the_same_loss_and_is_priced_by_hand(vast):
    options = options_for()

    types = ("RTX 3090", "RTX 4090", "RTX 5090")
    assert {(name, nodes, 1) for name in types for nodes in (1, 2, 4, 8)} | {("RTX 4090", 1, 2)} <= set(
        options
    )
    assert not any(name == "RTX 3060" for name, *_ in options)  # The job does not fit it.
    for option in options.values():
        assert option.settings["steps"] * option.speed_up == pytest.approx(160_000, abs=option.speed_up)
        assert option.speed_up < option.nodes * option.gpus or option.speed_up == 1
    assert {key[0] for key, option in options.items() if option.is_measured} == {"RTX 3090"}

    # The start, the steps at 44 / 97 of their time, and the last update's way back.
    alone = options["RTX 4090", 1, 1]
    assert alone.seconds == pytest.approx(300 + 160_000 * 0.5 * 44 / 97 + 5)
    # Its hours with a disk, and 5 GB of image, 10 of data and 40 each way for the 400 rounds.
    assert alone.cost_usd == pytest.approx(
        alone.seconds / 3600 * (0.28 * 1.03 + 32 * 0.15 / 720) + 95 * 0.002
    )

    cheapest, fastest = best_within(list(options.values()), 20)
    assert cheapest == alone and fastest.nodes > 1
    # Rounds of hundreds of steps leave little of what eight workers could do.
    assert options["RTX 4090", 8, 1].seconds > alone.seconds / 3
    assert best_within(list(options.values()), alone.cost_usd) is None  # Something is held back.


def test_a_hosts_bandwidth_can_lengthen_a_measured_transfer_but_never_shorten_it(vast):
    def transfer_of(seconds):
        """A gigabit host would move the 100 MB in about a second; a far one's SSH channel does not."""
        measured = dataclasses.replace(MEASURED, transfer_seconds=seconds, start_seconds=0.0)
        return options_for(measured)["RTX 3090", 1, 1].seconds - 160_000 * 0.5

    assert (transfer_of(16.0), transfer_of(0.1)) == pytest.approx((8, 800 / 450))


def test_one_machine_is_the_better_buy_for_a_run_that_is_mostly_its_start(vast):
    options = list(options_for(steps_alone=200, rounds=1, local_steps=50).values())
    assert one_machine_is_better(options, 20)

    def option(nodes, seconds, cost):
        return dataclasses.replace(options[0], machines=nodes, seconds=seconds, cost_usd=cost)

    # A single machine as fast as the four is no argument if it costs more.
    assert not one_machine_is_better([option(1, 186, 1.6), option(4, 89, 3.1), option(1, 93, 4.3)], 20)


def test_long_rounds_make_one_machine_the_better_buy_and_merging_on_a_node_shortens_them(vast):
    measured = dataclasses.replace(MEASURED, transfer_seconds=200.0)
    given = {"backend": "vast", "steps": 100, "local_steps": None, "compress": "int4"}
    at_home, on_node = (
        options_for(measured, 20_000, **given, merge_on=place) for place in ("coordinator", "auto")
    )

    assert one_machine_is_better(list(at_home.values()), 20)
    assert on_node["RTX 4090", 4, 1].seconds < at_home["RTX 4090", 4, 1].seconds / 1.5
    alone, four = on_node["RTX 4090", 1, 1], on_node["RTX 4090", 4, 1]
    assert alone.seconds / 3 < four.seconds < alone.seconds / 1.5 and four.traffic_usd > alone.traffic_usd


def test_a_script_gets_several_workers_in_one_machine_and_their_weights_travel_free(vast):
    given = {"backend": "vast", "args": [], "steps": 100, "local_steps": None}
    options = options_for(dataclasses.replace(MEASURED, transfer_seconds=50.0), **given).values()

    [together] = [option for option in options if option.machines < option.nodes]
    [apart] = [option for option in options if (option.gpu_name, option.machines) == (together.gpu_name, 2)]
    assert (together.settings["nodes"], together.settings["gpu_count"], together.gpus) == (2, 2, 1)
    assert together.round_steps < apart.round_steps and together.traffic_usd < apart.traffic_usd / 5
