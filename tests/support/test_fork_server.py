"""A fork has the imports of a real process done, and no others."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_fork_has_imported_no_framework(tmp_path, fork_servers):
    script = tmp_path / "loaded.py"
    script.write_text("import sys\nprint(*sys.modules)")

    loaded = set(subprocess.check_output([sys.executable, script], text=True).split())

    assert ("pilothouse._hosted.host" in loaded) == (fork_servers.enabled and sys.platform == "linux")
    assert not loaded & {"pydantic_ai", "agents", "openai", "langchain_core", "langgraph", "pytest"}
