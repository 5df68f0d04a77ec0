"""An agent that sets timers for itself."""

from datetime import UTC, datetime

import pytest

from pilothouse import Agent, ConfigError
from pilothouse.plugin import Plugin
from pilothouse.testing import call, hold, reply
from pilothouse_session.api.end_user_view import EndUserView
from tests.support.scripted import AuditedHarness

NOW = datetime(2030, 1, 1, 9, tzinfo=UTC)


def later(note="Check", minutes=60):
    return call("set_follow_up", note=note, in_minutes=minutes)


def results(harness):
    return [event.tool_result.text for event in harness.events if event.HasField("tool_result")]


async def waiting(harness):
    return [(timer.text, timer.by_agent) async for timer in harness.client.list_timers(harness.session_id)]


async def test_it_sets_lists_and_cancels_its_own_and_wakes_with_its_note():
    at = call("set_follow_up", note="Ask how it went", at="2030-01-02T10:00:00+01:00", in_minutes=None)
    replies = [reply(later(), at), call("cancel_follow_up", id="1"), call("list_follow_ups"), "Will do."]
    async with AuditedHarness(Agent("desk", follow_ups=True), replies=replies, now=NOW) as h:
        await h.run("The application's", after=9e6)
        await h.run("Hi")

        assert results(h) == [
            "Follow-up 1 is set for 2030-01-01T10:00:00Z.",
            "Follow-up 2 is set for 2030-01-02T09:00:00Z.",
            "Follow-up 1 is cancelled.",
            'Your follow-ups, by id:\n2: due 2030-01-02T09:00:00Z: "Ask how it went"',
        ]
        assert await waiting(h) == [("Ask how it went", True), ("The application's", False)]
        assert (await h.client.list_agents())[0].follow_ups.max_waiting == 5
        seen = await h.client.snapshot(h.session_id)
        EndUserView((), h.session_id, "").restrict(seen)
        assert "Will do." in str(seen) and "Ask how it went" not in str(seen)
        h.script("How did it go?")
        turn = await h.advance(86_400)
        assert (turn.answer, turn.trigger.by_agent) == ("How did it go?", True)
        assert (
            h.requests[-1].messages[-1].text.startswith("[A follow-up that you set yourself at 2030-01-01T")
        )


async def test_only_an_agent_that_opts_in_has_the_tools_and_never_as_a_subagent():
    helper = Agent("helper", follow_ups=True)
    replies = [call("delegate", agent="helper", task="Look"), "Looked.", "Done."]
    async with AuditedHarness(Agent("desk", subagents=[helper]), replies=replies) as h:
        await h.run("Hi")
        assert [[tool.name for tool in each.tools] for each in h.requests] == [["delegate"], [], ["delegate"]]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"note": "x", "in_minutes": 0.5}, "1 to 43200 minutes from now"),
        ({"note": "x", "in_minutes": 43201}, "1 to 43200 minutes from now"),
        ({"note": "x", "in_minutes": "nan"}, "1 to 43200 minutes from now"),
        ({"note": "x", "at": "2020-01-01T00:00:00Z"}, "The time is 2030-01-01T09:00:00Z"),
        ({"note": "x", "at": "2030-01-02T09:00"}, "with its offset"),
        ({"note": "x", "at": "2030-01-02T09:00Z", "in_minutes": 5}, "give either"),
        ({"note": "x"}, "give either"),
        ({"note": " ", "in_minutes": 5}, 'give a "note"'),
        ({"note": "x" * 5000, "in_minutes": 5}, "at most 4096 bytes"),
    ],
)
async def test_a_bad_call_sets_nothing_and_says_why(arguments, why):
    replies = [call("set_follow_up", **arguments), "Sorry."]
    async with AuditedHarness(Agent("desk", follow_ups=True), replies=replies, now=NOW) as h:
        await h.run("Hi")
        assert why in results(h)[0]
        assert await waiting(h) == []


async def test_the_count_holds_within_one_step():
    agent = Agent("desk", follow_ups={"max_waiting": 2})
    async with AuditedHarness(agent, replies=[reply(*map(later, "abc")), "Done."]) as h:
        await h.run("Hi")
        assert await waiting(h) == [("a", True), ("b", True)]
        assert "at most 2 follow-ups can wait" in results(h)[2]


async def test_a_chain_of_wakes_ends_however_it_branches_until_somebody_writes():
    agent = Agent("desk", follow_ups={"max_in_a_row": 3})
    turn = [reply(later("a"), later("b")), "Later."]
    async with AuditedHarness(agent, replies=turn * 4) as h:
        await h.run("Hi")
        await h.advance(30 * 86_400)

        assert sum(event.timer_end.fired for event in h.events) == 3
        assert "3 times in a row" in results(h)[-1]
        h.script(*turn)
        await h.run("Hi again")
        assert len(await waiting(h)) == 2


class Committing(Plugin):
    """Gives the timer time to commit ahead of its call's result."""

    async def post_execute(self, context, call, result):
        async for event in self.client.watch(context.session_id):
            if event.HasField("timer_set"):
                break
        return result


@pytest.mark.parametrize("crash", [("crash_before", "timer/set"), ("crash_before", "tool/result")])
async def test_a_call_that_is_made_again_after_a_crash_sets_one_timer(crash):
    agent, plugin = Agent("desk", follow_ups={"max_waiting": 1}), Committing()
    async with AuditedHarness(agent, plugins=[plugin], replies=[later(), "Will do."], now=NOW) as h:
        plugin.client = h.client
        getattr(h, crash[0])(crash[1])
        await h.run("Hi")

        assert await waiting(h) == [("Check", True)]
        assert [text[:18] for text in results(h)] == ["Follow-up 1 is set"]


async def test_one_that_fired_while_the_agent_worked_can_still_be_cancelled():
    replies = [later(), hold(call("cancel_follow_up", id=1)), call("list_follow_ups"), "No need."]
    async with AuditedHarness(Agent("desk", follow_ups=True), replies=replies) as h:
        await h.run("Hi")
        await h.advance(3601)
        assert (await h.client.get_session(h.session_id)).queued_turn_ids

        await h.release()

        assert results(h)[1:] == ["Follow-up 1 is cancelled.", "No follow-up is waiting."]
        assert sum(event.HasField("turn_start") for event in h.events) == 1


def test_limits_that_cannot_hold_are_refused():
    with pytest.raises(ConfigError, match="min_delay must not be above max_delay"):
        Agent("desk", follow_ups={"min_delay": 10, "max_delay": 5})
