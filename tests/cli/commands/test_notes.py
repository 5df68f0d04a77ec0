"""The commands for the notes about users."""

import pytest

from pilothouse.config._judge import DEFAULT_ENCODER


@pytest.mark.models(encoder=DEFAULT_ENCODER)
async def test_a_note_is_added_corrected_found_and_deleted(cli, deploy):
    at = ("--server", (await deploy()).address)
    note = (await cli("notes", "add", "ann", "Likes tea.", "--shared", *at)).out.strip()
    assert (await cli("notes", "correct", note, "Likes [bold]green\x1b tea.", *at)).code == 0

    found = (await cli("notes", "search", "ann", "tea", *at)).out
    assert (note in found, "[bold]green" in found, "\x1b" in found) == (True, True, False)
    [listed] = (await cli("notes", "list", "--json", *at)).documents[0]["notes"]
    assert (listed["user"], listed["version"], listed["shared"]) == ("ann", 2, True)

    assert (await cli("notes", "delete", note, *at)).code == 0
    rows = (await cli("notes", "versions", note, *at)).out.splitlines()[1:]
    assert [row.split()[-1] for row in rows] == ["(deleted)", "(erased)", "(erased)"]
    assert "no such notes" in (await cli("notes", "list", "--user", "ann", *at)).err
