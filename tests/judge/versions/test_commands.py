"""`pilothouse agent`, on decisions that a test puts into the data folder."""

import asyncio

import pytest

from pilothouse import Client
from pilothouse._cli.commands.agent import wilson_interval
from pilothouse.v1 import events_pb2 as ev
from tests.judge.harness import KEYS
from tests.judge.versions.harness import AGENT, SLANG, decided, replica, reworded, shares, space


@pytest.fixture
def seed(cli):
    async def store(*events):
        cli.configure(agents={AGENT: {"decision": space().model_dump(exclude_defaults=True)}})
        cli.data.path.mkdir(exist_ok=True)
        async with replica(cli.data.judge_database) as judge:
            await judge.declare(space())
            judge.observe(events)

    return store


async def test_a_report_gives_reasons_and_warnings(cli, seed):
    unsure = decided("menu", confidence=0.3, reason=ev.FALLBACK_REASON_LOW_CONFIDENCE)
    await seed(decided(), decided(retries=1), decided(), unsure)

    ran = await cli("agent", "report", AGENT, "--since", "1h")

    rows = [line.split() for line in ran.out.splitlines()]
    assert ["book", "3", "0.80", "1", "(33.3%)", "0", "0", "-"] in rows
    assert "Fallbacks from menu: low confidence 1." in ran.out
    assert "Accuracy: not measured." in ran.out
    await seed(
        unsure, *(decided(confidence=0.3, reason=ev.FALLBACK_REASON_LOW_CONFIDENCE) for _ in range(15))
    )
    assert "Warning" not in ran.out + (await cli("agent", "report", AGENT)).out
    await seed(decided())
    warned = await cli("agent", "report", AGENT)
    assert "Warning: fallbacks of all actions are past 5%: 16 (80.0%) in 20." in warned.out


async def test_a_review_draws_only_the_chosen_versions_decisions(cli, seed):
    await seed(decided(), decided(), decided(version="v2"))

    ran = await cli("agent", "review", AGENT, "--version", "v2", "--json")

    assert ran.documents[0]["sampled"] == 1


async def test_a_review_from_a_pipe_keeps_each_mark_before_a_line_that_is_no_answer(cli, seed):
    await seed(*(decided(text=f"A table for {number}") for number in range(7)))

    ran = await cli(
        "agent", "review", AGENT, "--json", stdin="\ufeffy\r\nN\r\n Menu \r\ns\r\n5\r\nq\r\ny\r\n"
    )

    (outcome,) = ran.documents
    assert [outcome[key] for key in ("sampled", "right", "wrong", "skipped", "new_labels")] == [7, 1, 2, 1, 3]
    assert outcome["accuracy"] == pytest.approx(1 / 3)
    bad = await cli("agent", "review", AGENT, stdin="y\nbok\ny\n")
    assert bad.code and "'bok' is no answer" in bad.err
    (report,) = (await cli("agent", "report", AGENT, "--json")).documents
    total = report["versions"][0]["total"]
    assert (total["right"], total["marked"]) == (2, 4)


async def test_a_review_in_a_terminal_asks_again_shows_text_inertly_and_ends_on_ctrl_c(cli, seed):
    await seed(*(decided(text=f"{SLANG} [red]\x1b[2J {number}") for number in range(2)))
    terminal = await cli.in_terminal("agent", "review", AGENT)
    for prompt, keys in (("Right? ", "what\n"), ("Right? ", "n\n"), ("better action? ", "menu\n")):
        await terminal.expect(prompt)
        terminal.type(keys)
    await terminal.expect("Right? ")
    terminal.type("\x03")

    assert await terminal.exit_code() == 0
    assert "(0 of 1;" in terminal.seen and "New labels: 1" in terminal.seen
    assert "[red]" in terminal.seen and "\x1b[2J" not in terminal.seen


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("teach", "assistant"), "no decision agent 'assistant'"),
        (("share", AGENT, "v1", "10"), "from 0% to 100%"),
        (("review", AGENT, "--day", "monday"), "2026-01-31"),
        (("report", AGENT, "--since", "lately"), "12h"),
    ],
)
async def test_bad_usage_is_named(cli, arguments, phrase):
    (await cli("agent", *arguments)).assert_refused(2, phrase)


@pytest.mark.parametrize(
    ("right", "marked", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (20, 20, (0.8389, 1))],
)
def test_the_interval_is_wilsons(right, marked, expected):
    assert wilson_interval(right, marked) == pytest.approx(expected, abs=1e-4)


async def test_the_command_and_the_blocking_client_reach_a_judge_that_is_served_alone(cli, judge):
    address = judge.client._connection.address
    cli.configure(agents={AGENT: {"decision": space().model_dump(exclude_defaults=True)}})
    ran = await cli("agent", "teach", AGENT, "--json", "--server", address, PILOTHOUSE_API_KEY=KEYS.user)
    assert (ran.documents[0]["taught"], "Training" in ran.err) == ("v1", True)

    def roll_out_and_back():
        with Client(address, KEYS.user) as client:
            return [
                client.teach_agent(AGENT, reworded(rollout=0.5)),
                client.set_share(AGENT, "v2", 1),
                client.rollback_agent(AGENT),
            ]

    steps = await asyncio.to_thread(roll_out_and_back)
    assert list(map(shares, steps)) == [{"v1": 0.5, "v2": 0.5}, {"v2": 1}, {"v1": 1}]
