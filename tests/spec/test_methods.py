import pytest

from scheduler_app.spec.methods import as_asked, resolved
from scheduler_app.spec.settings import Settings

LONG = {"rounds": 200}


@pytest.mark.parametrize(
    ("given", "method"),
    [
        (LONG, ("none", "off", "average")),
        (LONG | {"compress": "int8"}, ("int8", "off", "average")),
        (LONG | {"backend": "inventory", "compress": "none"}, ("none", "off", "average")),
        (LONG | {"backend": "inventory"}, ("int8", "on", "diloco")),
        (LONG | {"backend": "inventory", "nodes": 1}, ("int8", "on", "average")),
        ({"backend": "inventory", "rounds": 10}, ("int8", "on", "average")),
    ],
)
def test_auto_is_the_exact_blocking_average_on_this_machine_and_without_compression(given, method):
    settings = resolved(Settings(**given))

    assert (settings.compress, settings.overlap, settings.strategy) == method
    assert resolved(Settings(**as_asked(settings.model_dump()))) == settings


def test_a_copy_of_a_run_keeps_what_was_chosen_and_forgets_what_was_automatic():
    asked = as_asked(resolved(Settings(backend="inventory", overlap="off", steps=900)).model_dump())

    assert (asked["compress"], asked["overlap"], asked["rounds"]) == ("auto", "off", 10)
