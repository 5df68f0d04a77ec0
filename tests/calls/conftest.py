import pytest


@pytest.fixture
def store():
    """What these tests cover is the same on either store."""
    return "sqlite"
