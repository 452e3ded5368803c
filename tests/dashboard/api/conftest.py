import pytest

from tests.dashboard.people import person, with_token


@pytest.fixture
def api(db):
    return with_token(person("staff", "staff"))
