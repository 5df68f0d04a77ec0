"""A parked call from the command line, where each command is a process of its own."""

from tests.support.model_server import call, say


async def test_a_parked_call_is_listed_approved_and_shown_in_the_transcript(cli, model):
    cli.configure(agent={"approvals": "background"})
    model.script(say(call("write_file", {"path": "note.txt", "content": "hi"})), say("I have asked."))
    model.script(say("Written."))

    asked = await cli("run", "--session", "ann", "Write a note.")
    assert (asked.code, asked.out.strip()) == (0, "I have asked."), asked.err
    assert "a parked call waits" in (await cli("waiting")).out
    approved = await cli(*asked.offered("approve"))

    assert (approved.code, approved.out.strip()) == (0, "Written."), approved.err
    assert (cli.folder / "note.txt").read_text() == "hi"
    lines = (await cli("transcript", "ann")).out.splitlines()
    assert [line for line in lines if line.startswith(">")] == ["> Write a note."]
