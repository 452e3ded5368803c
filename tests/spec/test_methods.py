import pytest

from scheduler_app.spec.methods import as_asked, resolved
from scheduler_app.spec.outline import Outline, read_outline
from scheduler_app.spec.settings import Settings

ADAM = Outline(uses_adam=True)


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({}, ("none", "off", "average")),
        ({"compress": "int8"}, ("int8", "off", "average")),
        ({"backend": "inventory", "compress": "none"}, ("none", "off", "average")),
        ({"backend": "inventory"}, ("int8", "on", "diloco")),
        ({"backend": "inventory", "nodes": 1}, ("int8", "on", "average")),
    ],
)
def test_auto_is_the_exact_blocking_average_on_this_machine_and_without_compression(given, method):
    settings = resolved(Settings(**given), ADAM)

    assert (settings.compress, settings.overlap, settings.strategy) == method
    assert resolved(Settings(**as_asked(settings.model_dump(), ADAM)), ADAM) == settings


def test_a_copy_of_a_run_keeps_what_was_chosen_and_forgets_what_was_automatic():
    asked = as_asked(
        resolved(Settings(backend="inventory", overlap="off", steps=900), ADAM).model_dump(), ADAM
    )

    assert (asked["compress"], asked["overlap"], asked["rounds"]) == ("auto", "off", 10)


@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [("torch.optim.AdamW", "diloco"), ("SGD", "average"), ("(Adam if fast else SGD)", "average")],
)
def test_outer_momentum_is_chosen_only_for_adam(optimizer, strategy):
    code = f"make_model = make_data = 0\ndef make_optimizer(model): return {optimizer}(model.parameters())"
    outline = read_outline("job.py", lambda path: code.encode())

    assert resolved(Settings(backend="inventory"), outline).strategy == strategy
