import pytest

from tests.family.household import Household


@pytest.fixture
def home(drill):
    return Household(drill)
