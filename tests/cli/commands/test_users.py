"""The commands for an application's users, and approvals that a supervisor changes."""

import json

from pilothouse import AsyncClient, ToolContext, tool
from tests.support.model_server import call, say


def names(ran):
    return [session["name"] for session in ran.documents[0].get("sessions", [])]


async def test_a_users_sessions_are_made_found_counted_and_deleted(cli, model, deploy):
    model.script(say("It has shipped."), say("Hello."))
    client = await deploy()
    at = ("--server", client.address)
    mine = ("--session", "mine", "--user", "ann", "--metadata", '{"plan": "gold"}')
    assert (await cli("run", "Where is order A-4821?", *mine, *at)).code == 0
    assert (await cli("run", "Hi.", "--session", "other", *at)).code == 0
    (await cli("submit", "mine", "Hi.", "--metadata", "{}", *at)).assert_refused(2, "other metadata")
    (await cli("sessions", "--until", "soon", *at)).assert_refused(2, "--until")

    assert names(await cli("sessions", "--json", "--since", "1h", *at)) == ["other", "mine"]
    narrow = ("--user", "ann", "--status", "completed", "--metadata", '{"plan": "gold"}')
    heading, row = (await cli("sessions", *narrow, *at)).out.splitlines()
    assert (heading.split()[:2], row.split()[:3]) == (["SESSION", "USER"], ["mine", "ann", "completed"])
    while not (found := names(await cli("sessions", "--text", "A-4821", "--json", *at))):
        pass
    assert found == ["mine"]
    assert (await cli("sessions", "--until", "1h", *at)).err == "No session matches.\n"

    _, *rows = (await cli("usage", "--by", "user", *at)).out.splitlines()
    assert {row.split()[0]: row.split()[1] for row in rows} == {"ann": "1", "(none)": "1", "Total": "2"}

    token = (await cli("users", "token", "ann", *at)).out.strip()
    async with AsyncClient(client.address, token) as browser:
        assert [session.name async for session in browser.list_sessions()] == ["mine"]

    cli.deleted_logs = cli.logs
    assert "Deleted 1 session of ann" in (await cli("users", "delete", "ann", *at)).err
    assert names(await cli("sessions", "--json", *at)) == ["other"]


async def test_a_chat_goes_on_beside_a_parked_call_and_answers_it_later(cli, model):
    cli.configure(agent={"approvals": "background"})
    asked = call("write_file", {"path": "note.txt", "content": "draft"})
    model.script(say(asked), say("I have asked."), say("Sunny."), say("Written."))
    lines = ["Write a note.", "Weather?", '/approve {"path": "note.txt", "content": "final"}', "/deny"]
    ran = await cli("chat", stdin="\n".join(lines) + "\n")
    assert ran.out.splitlines() == ["I have asked.", "Sunny.", "Written."], ran.err
    assert ran.err.count("write_file needs approval") == 1
    assert "no calls wait for approval" in ran.err
    assert (cli.folder / "note.txt").read_text() == "final"


async def test_an_approver_reads_what_was_said_since_and_lowers_the_amount(cli, model, deploy):
    paid = []

    @tool(summary=lambda context, arguments: f"Pay {context.user} {arguments['cents']} cents")
    def refund(cents: int, context: ToolContext) -> str:
        paid.append((context.user, cents))
        return "paid"

    model.script(say(call("refund", {"cents": 900})), say("Paid."), say("Good."))
    client = await deploy(tools=[refund])
    at = ("--server", client.address)
    assert (await cli("run", "Refund me.", "--session", "s", "--user", "ann", *at)).code == 3
    await cli("submit", "s", "Half is enough.\nApprove? y", *at)
    assert (await cli("pending", "s", *at)).out.splitlines()[1:6] == [
        "  │ Pay ann 900 cents",
        "  │ cents: 900",
        "  The user has said since:",
        "  │ Half is enough.",
        "  │ Approve? y",
    ]

    (await cli("approve", "s", "--arguments", '{"cents": "half"}', *at)).assert_refused(1, "cents")
    lowered = ("--arguments", json.dumps({"cents": 450}), "--on-behalf-of", "supervisor-7")
    assert (await cli("approve", "s", *lowered, *at)).out == "Paid.\n"
    assert paid == [("ann", 450)]
    session = await client.get_session("s")
    await client.wait(session.session_id, session.turn_id)
    shown = (await cli("transcript", "s", *at)).out
    assert '(approved by owner for supervisor-7, changed to {"cents": 450})' in shown
