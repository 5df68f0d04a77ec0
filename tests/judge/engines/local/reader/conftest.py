from pathlib import Path

import pytest

from pilothouse_judge.engines.local.reader.files import fetch_reader
from tests.judge.harness import SMALL_READER


@pytest.fixture(scope="session")
def small_reader():
    """Its files, downloaded and converted if need be."""
    return fetch_reader(SMALL_READER, Path(__file__).parent)
