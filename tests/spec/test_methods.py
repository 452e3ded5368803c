import pytest

from scheduler_app.merging.orders import Method
from scheduler_app.spec.methods import as_asked, merging_values, resolved, strategy_for
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.stored import from_stored


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({}, ("none", "off", "average")),
        ({"compress": "int8"}, ("int8", "off", "average")),
        ({"backend": "inventory", "compress": "none"}, ("none", "off", "average")),
        ({"backend": "inventory"}, ("int8", "on", "auto")),
        ({"backend": "inventory", "steps": 900, "local_steps": None}, ("int4", "on", "auto")),
        ({"backend": "inventory", "nodes": 1}, ("int8", "on", "average")),
    ],
)
def test_auto_is_the_exact_blocking_average_on_this_machine_and_without_compression(given, method):
    settings = resolved(Settings(**given))

    assert (settings.compress, settings.overlap, settings.strategy) == method
    assert resolved(Settings(**as_asked(settings.model_dump()))) == settings


def test_a_copy_of_a_run_keeps_what_was_chosen_and_forgets_what_was_automatic():
    asked = as_asked(resolved(Settings(backend="inventory", overlap="off", steps=900)).model_dump())

    assert (asked["compress"], asked["overlap"], asked["rounds"]) == ("auto", "off", 10)


@pytest.mark.parametrize(
    ("optimizers", "strategy"),
    [
        (["AdamW"], "diloco"),
        (["PagedAdamW8bit", "SGD"], "diloco"),
        (["AdamWScheduleFree"], "average"),
        (["Adam", "LBFGS"], "average"),
        ([], "average"),
    ],
)
def test_outer_momentum_is_chosen_only_for_optimizers_that_it_was_measured_with(optimizers, strategy):
    assert strategy_for(optimizers) == strategy


def test_short_rounds_do_not_hasten_the_momentums_rise_unless_the_run_was_stored_so():
    def after_30_rounds_of_7_steps(outer_rise):
        return Method("int8", "diloco", 0.7, 0.9, None, outer_rise, 0.0).outer_step(29, 210, 0.5)

    assert after_30_rounds_of_7_steps(Settings().outer_rise) == pytest.approx((0.91, 0.27))
    assert after_30_rounds_of_7_steps(from_stored({"version": 2})["outer_rise"]) == pytest.approx((0.7, 0.9))


@pytest.mark.parametrize(("share_left", "outer_step"), [(0.5, (0.8, 0.9)), (0.05, (0.9, 0.45)), (0.0, None)])
def test_the_momentum_falls_to_a_plain_average_at_the_end_unless_the_run_was_stored_without(
    share_left, outer_step
):
    def with_a_fall_of(outer_fall):
        return Method("int8", "diloco", 0.8, 0.9, None, 0, outer_fall).outer_step(99, 9000, share_left)

    assert with_a_fall_of(0.1) == pytest.approx(outer_step)
    assert with_a_fall_of(from_stored({"version": 3})["outer_fall"]) == pytest.approx((0.8, 0.9))


@pytest.mark.parametrize(
    ("given", "momentum", "fall"),
    [
        ({"nodes": 2}, 0.6, 0),
        ({"nodes": 8, "steps": 900, "local_steps": None}, 0.85, 0.04),
        ({"nodes": 8, "args": [], "local_steps": None}, 0.85, 0),
        ({"nodes": 8, "outer_momentum": 0, "outer_fall": 0.5}, 0, 0.5),
    ],
)
def test_the_momentum_goes_by_the_workers_and_falls_unasked_only_in_a_jobs_fitted_rounds(
    given, momentum, fall
):
    method = Method.of(merging_values(Settings(**given)))

    assert (method.outer_momentum, method.outer_fall) == (momentum, fall)
