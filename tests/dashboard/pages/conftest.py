import pytest

from tests.dashboard.people import person, with_session


@pytest.fixture
def staff(transactional_db):
    return with_session(person("chief", "staff"))
