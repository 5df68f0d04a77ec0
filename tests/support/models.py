"""Fetches the large models before any test starts, so that no test's timeout counts a download."""

import contextlib
from pathlib import Path

import pytest

from pilothouse.errors import Refused

MARKER = "models(reader=, encoder=): uses these real models, which are fetched before the first test starts"
# The reader runs at a low priority, so on a loaded machine it takes many times as long as on an idle one.
_TIMEOUT_SECONDS = 1800


def allow_time(items):
    for item in items:
        if item.get_closest_marker("models"):
            item.add_marker(pytest.mark.timeout(_TIMEOUT_SECONDS), append=False)


def fetch_models(items):
    """Every worker calls it. File locks make them share one download and one conversion."""
    named = {
        pair for item in items for marker in item.iter_markers("models") for pair in marker.kwargs.items()
    }
    for role, name in sorted(named):
        from pilothouse_judge.engines.local.files import find_encoder
        from pilothouse_judge.engines.local.reader.files import fetch_reader

        # The tests that need it try again, and fail with the cause.
        with contextlib.suppress(Refused):
            {"reader": fetch_reader, "encoder": find_encoder}[role](name, Path(__file__).parent)
