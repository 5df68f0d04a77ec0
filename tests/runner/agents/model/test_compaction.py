"""A history is summarised before the window fills, after an overflow, and when a client asks."""

import asyncio
import base64
import json
import random
import re
from dataclasses import replace

import pytest

from pilothouse import ConfigError, Plugin
from pilothouse._log.history import History
from pilothouse._server.histories import bytes_held
from pilothouse.config import load_config
from pilothouse.model import Summary
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_runner.agents.model.sizing import RoughSizes, plan_compaction
from pilothouse_session.v1.state_pb2 import State
from tests.runner.providers import images
from tests.support import audit
from tests.support.counting import counter, is_for_a_summary, numbers_counted, tally
from tests.support.drill import LEASE
from tests.support.model_server import Gate, ModelServer, call, count_tokens, http_error, say
from tests.support.model_window import openai_overflow

pytestmark = pytest.mark.parametrize("store", ["sqlite"])

WINDOW = 3000
AGENT = {"tools": ["tally"], "max_steps": 200}
UNEXPLAINED = http_error(400, {"error": {"message": "Context length exceeded."}})


async def start(rig, *, window=WINDOW, real=WINDOW, summariser=None, compaction=None, model=None, **config):
    rig.model.window, rig.model.fallback = real, counter(summariser=summariser)
    model = ({"context_window": window} if window else {}) | (model or {})
    return await rig.start(tally, agent=AGENT | {"compaction": compaction or {}}, model=model, **config)


async def count_to(rig, session, number):
    turn = await rig.client.run(f"Count to {number}.", session_id=session)
    assert (turn.status, turn.failure.message) == (ev.TURN_STATUS_COMPLETED, "")
    assert await numbers_counted(rig, session) == list(range(1, number + 1))
    return turn


async def compact(rig, session, focus=""):
    return await rig.client.wait(session, await rig.client.compact(session, focus))


def once(*replies):
    left = list(replies)
    return lambda _: left.pop(0) if left else None


def contents(body):
    return [message["content"] for message in body["messages"]]


@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "anthropic"])
async def test_a_filling_window_is_compacted_before_it_overflows(rig, protocol):
    session = await start(rig, model={"protocol": protocol})

    turn = await count_to(rig, session, 45)

    ends = await rig.logged(session, "compaction/end")
    assert rig.model.overflows == 0
    assert 2 <= len(ends) <= 6
    assert all(end.summary and end.tokens_after < end.tokens_before / 2 for end in ends)
    assert turn.steps == 46
    assert turn.usage.input_tokens == sum(map(count_tokens, rig.model.requests))
    events = await rig.client.events(session)
    assert all(events[end.through_seq - 1].HasField("step_end") for end in ends)
    # The log has each result once.
    assert sum(b"Reached 1. ..." in event.SerializeToString() for event in events) == 1


async def test_the_request_its_steers_and_recent_steps_follow_the_summary_as_they_are(rig):
    seen = []

    class Steering(Plugin):
        async def pre_execute(self, context, call):
            seen.append(context.messages[0])
            if context.step == 2:
                await rig.client.steer(context.session_id, context.turn_id, "Be quick.")

    session = await start(rig, plugins=[Steering()])

    turn = await count_to(rig, session, 35)

    _, summary, request, steer, *recent = rig.model.requests[-1]["messages"]
    assert summary["content"].startswith("[Summary of the earlier conversation")
    assert (request["content"], steer["content"]) == ("Count to 35.", "Be quick.")
    assert len(recent) >= 4 and recent[0]["role"] == "assistant"
    assert [isinstance(first, Summary) for first in (seen[0], seen[-1])] == [False, True]
    rebuilt = await rig.client.model_request(session, turn.turn_id, turn.steps)
    assert rebuilt["messages"][0]["text"] == summary["content"]
    # The guard reads these as the user's words.
    [(state,)] = audit.query(rig.database, "SELECT state FROM sessions")
    events = await rig.client.events(session)
    said = [events[seq - 1].inbox_spliced.accepted.text for seq in State.FromString(state).user_seqs]
    assert said == ["Count to 35.", "Be quick."]


@pytest.mark.parametrize(("configured", "protocol"), [(None, "openai"), (100_000, "anthropic")])
async def test_an_overflow_teaches_the_real_window_and_a_new_runner_knows_it(rig, configured, protocol):
    session = await start(
        rig, window=configured, model={"protocol": protocol, "settings": {"max_tokens": 300}}
    )
    await count_to(rig, session, 25)
    await rig.runner.stop()
    await rig.run("runner")

    await count_to(rig, session, 60)

    first, *later = await rig.logged(session, "compaction/start")
    assert rig.model.overflows == 1
    assert (first.cause, first.window) == (ev.COMPACTION_CAUSE_OVERFLOW, WINDOW)
    assert (later[-1].cause, later[-1].window) == (ev.COMPACTION_CAUSE_WINDOW, WINDOW)


async def test_a_limit_that_the_provider_does_not_state_is_found_and_a_new_config_forgets_it(rig):
    session = await start(rig, window=None, real=None)
    work, refused = rig.model.fallback, []

    def limited(body):
        if count_tokens(body) <= WINDOW:
            return work(body)
        refused.append(body)
        return UNEXPLAINED

    rig.model.fallback = limited
    await count_to(rig, session, 70)
    compactions = len(await rig.logged(session, "compaction/start"))
    assert 1 <= len(refused) <= 2 < compactions

    rig.model.fallback = work
    rig.configure(agent=AGENT, model={"context_window": 100_000})
    await rig.runner.stop()
    await rig.run("runner")
    await count_to(rig, session, 100)
    assert len(await rig.logged(session, "compaction/start")) == compactions


async def test_a_history_of_many_windows_is_summarised_in_passes(rig):
    session = await start(rig, window=None, real=None)
    await count_to(rig, session, 90)
    rig.model.window = WINDOW

    await count_to(rig, session, 91)

    ends = await rig.logged(session, "compaction/end")
    reached = [end.through_seq for end in ends]
    assert len(ends) >= 4 and reached == sorted(set(reached))
    assert rig.model.overflows == 1


async def test_a_summariser_with_a_small_unknown_window_gets_less_at_a_time(rig):
    async with ModelServer() as small:
        small.window, small.fallback = 700, counter()
        models = {"small": {"base_url": small.url, "model": "tiny"}}
        compaction = {"model": "small", "instructions": "Keep the count."}
        session = await start(rig, models=models, compaction=compaction)

        await count_to(rig, session, 35)

    assert not any(map(is_for_a_summary, rig.model.requests))
    assert 1 <= small.overflows <= 2
    assert all("Keep the count." in contents(body)[0] for body in small.requests)
    rig.model.requests += small.requests


@pytest.mark.parametrize(
    ("reply", "tries", "kind"),
    [
        (UNEXPLAINED, range(2, 6), ev.FAILURE_KIND_CONTEXT_OVERFLOW),
        (say("word " * 3000), [3], ev.FAILURE_KIND_OVERSIZED),
        (http_error(503, "busy"), [3], ev.FAILURE_KIND_SERVER),
        (http_error(401, "no"), [1], ev.FAILURE_KIND_AUTH),
    ],
    ids=["overflows", "does-not-shrink", "is-down", "refuses"],
)
async def test_a_summariser_that_keeps_failing_fails_the_turn_which_can_be_resumed(rig, reply, tries, kind):
    session = await start(rig, window=None, summariser=lambda _: reply, model={"retries": 2})

    turn = await rig.client.run("Count to 25.", session_id=session)

    ends = await rig.logged(session, "compaction/end")
    assert (turn.status, turn.failure.kind) == (ev.TURN_STATUS_FAILED, kind)
    assert "could not be compacted" in turn.failure.message and "resume" in turn.failure.message
    assert len(ends) in tries
    assert {(end.summary, end.failure.kind) for end in ends} == {("", kind)}
    rig.model.fallback = counter()
    await rig.client.resume(session, turn.turn_id)
    assert (await rig.client.wait(session, turn.turn_id)).answer == "Done."
    assert await numbers_counted(rig, session) == list(range(1, 26))


async def test_a_summariser_that_fails_early_does_not_stop_requests_that_still_fit(rig):
    session = await start(rig, summariser=once(http_error(401, "no")), compaction={"threshold": 0.5})

    await count_to(rig, session, 25)

    failed, later, *_ = await rig.logged(session, "compaction/end")
    assert failed.failure.kind == ev.FAILURE_KIND_AUTH
    assert later.summary and later.tokens_before > 0.9 * WINDOW


async def test_a_summariser_is_retried_and_then_its_fallback_is_asked(rig):
    busy = http_error(503, "busy")
    models = {"spare": {"base_url": rig.model.url, "model": "other"}}
    model = {"retries": 1, "fallback": "spare"}
    session = await start(rig, summariser=once(busy, busy), model=model, models=models)

    await count_to(rig, session, 20)

    assert [each.model for each in await rig.logged(session, "compaction/start")] == ["main", "main", "spare"]


@pytest.mark.parametrize("window", [WINDOW, None])
async def test_an_input_that_alone_exceeds_the_window_fails_only_its_own_turn(rig, window):
    session = await start(rig, window=window)
    await count_to(rig, session, 3)

    turn = await rig.client.run("é" * 200_000, session_id=session)

    assert turn.failure.kind == ev.FAILURE_KIND_CONTEXT_OVERFLOW
    assert "cancel the turn" in turn.failure.message
    assert await rig.logged(session, "compaction/start") == []
    await rig.client.cancel(session, turn.turn_id)
    await count_to(rig, session, 5)


async def test_a_resume_goes_on_from_a_summary_of_an_input_that_does_not_fit(rig):
    session = await start(rig, summariser=lambda _: say("Count to 1."))
    turn = await rig.client.run("x" * 100_000 + " Count to 1.", session_id=session)

    await rig.client.resume(session, turn.turn_id)

    assert (await rig.client.wait(session, turn.turn_id)).answer == "Done."
    [asked] = filter(is_for_a_summary, rig.model.requests)
    assert "x Count to 1." in contents(asked)[1]


@pytest.mark.parametrize("seed", range(3))
async def test_uneven_work_and_a_wordy_summariser_always_get_through(rig, seed):
    chance = random.Random(seed)
    real = chance.choice([1500, 2500, 6000])
    session = await start(rig, window=chance.choice([None, real, 20 * real]), real=None)
    refusal = chance.choice([UNEXPLAINED, openai_overflow(real + 1, real)])
    counted = 0

    def uneven(body):
        nonlocal counted
        if count_tokens(body) > real:
            return refusal
        if is_for_a_summary(body):
            return say("sixish " * int(re.search(r"at most (\d+) words", contents(body)[0])[1]))
        if chance.random() < 0.15:
            return say("Done. " * chance.choice([1, 300]))
        sizes = chance.choices([10, 900, 5000, 90_000], k=chance.choice([1, 1, 1, 3, 12]))
        return say(*(call("tally", {"number": (counted := counted + 1), "size": size}) for size in sizes))

    rig.model.fallback = uneven
    for _ in range(5):
        turn = await rig.client.run("Go on. " * chance.choice([1, 100, 300]), session_id=session)
        assert (turn.status, turn.failure.message) == (ev.TURN_STATUS_COMPLETED, "")
    assert any(end.summary for end in await rig.logged(session, "compaction/end"))


async def test_images_count_toward_the_window(rig):
    session = await start(rig, window=5000, real=5000)
    image = ev.Attachment(media_type="image/png", data=base64.b64encode(images.png(8, 8)).decode())

    for number in range(1, 8):
        assert (await rig.client.run(f"Count to {number}.", session_id=session, images=[image])).answer

    assert rig.model.overflows == 0
    assert '"images": 1' in contents(next(filter(is_for_a_summary, rig.model.requests)))[1]


async def test_with_compaction_off_an_overflow_fails_and_a_request_to_compact_is_the_way_out(rig):
    session = await start(rig, compaction={"enabled": False})

    turn = await rig.client.run("Count to 25.", session_id=session)

    assert "compaction is off" in turn.failure.message
    await rig.client.cancel(session, turn.turn_id)
    assert (await compact(rig, session)).status == ev.TURN_STATUS_COMPLETED
    await count_to(rig, session, 25)


async def test_a_request_to_compact_takes_no_step_and_the_model_never_sees_it(rig):
    class Nagging(Plugin):
        async def turn_stopping(self, context):
            assert context.step

    session = await start(rig, window=None, real=None, plugins=[Nagging()])
    await count_to(rig, session, 10)
    await rig.client.inject(session, "A note.")

    turn = await compact(rig, session, "the dots")

    [started] = await rig.logged(session, "compaction/start")
    assert (turn.status, turn.steps) == (ev.TURN_STATUS_COMPLETED, 0)
    assert started.cause == ev.COMPACTION_CAUSE_REQUESTED and "the dots" in started.system
    await count_to(rig, session, 11)
    last = json.dumps(rig.model.requests[-1])
    assert "[Summary" in last and "A note." in last and "the dots" not in last


async def test_a_request_with_nothing_to_compact_completes(rig):
    session = await start(rig, summariser=lambda _: say("A long story. " * 100))

    turns = [await compact(rig, session)]
    await count_to(rig, session, 0)
    turns.append(await compact(rig, session))
    assert await rig.logged(session, "compaction/start") == []
    await count_to(rig, session, 1)
    turns.append(await compact(rig, session))

    assert {(turn.status, turn.steps) for turn in turns} == {(ev.TURN_STATUS_COMPLETED, 0)}
    assert not any(end.summary for end in await rig.logged(session, "compaction/end"))


async def caught_summarising(rig, occasion):
    gate = Gate()

    def slow_at_first(body):
        return None if gate.reached.is_set() else replace(counter()(body), before_headers=gate)

    session = await start(rig, summariser=slow_at_first)
    await count_to(rig, session, 10)
    if occasion == "asked":
        turn_id = await rig.client.compact(session)
    else:
        turn_id = (await rig.client.submit(session, "Count to 25.")).turn_id
    await gate.reached.wait()
    return session, turn_id, gate


@pytest.mark.parametrize("occasion", ["asked", "filling"])
@pytest.mark.parametrize("upset", ["steer", "interrupt", "cancel", "drain"])
async def test_what_happens_in_mid_compaction_loses_nothing(rig, occasion, upset):
    client = rig.client
    session, turn_id, gate = await caught_summarising(rig, occasion)
    assert (await client.get_session(session)).phase == api.PHASE_MAINTENANCE

    match upset:
        case "steer":
            await client.steer(session, turn_id, "Count to 26.")
            gate.open()
        case "interrupt":
            await client.interrupt(session, turn_id)
            await gate.abandoned.wait()
            await client.resume(session, turn_id)
        case "cancel":
            await client.cancel(session, turn_id)
            await gate.abandoned.wait()
        case "drain":
            await asyncio.gather(rig.runner.stop(), gate.abandoned.wait())
            await rig.run("runner")

    turn = await client.wait(session, turn_id)
    assert turn.status == (ev.TURN_STATUS_CANCELLED if upset == "cancel" else ev.TURN_STATUS_COMPLETED)
    assert bool(await rig.logged(session, "compaction/end")) == (upset != "cancel")
    if upset == "steer":
        assert (await numbers_counted(rig, session))[-1] == 26
    await count_to(rig, session, 28)


async def test_a_runner_that_is_killed_in_a_summary_is_followed_by_one_that_asks_the_same(drill):
    rig, gate = drill.rig, Gate()
    await drill.start(apart="runner", extra_tools=[tally], lease=LEASE, agent=AGENT)
    rig.model.window, rig.model.fallback = WINDOW, counter(summariser=once(say("Reached", gate)))
    session = await rig.client.create_session()
    receipt = await rig.client.submit(session, "Count to 25.")
    await gate.reached.wait()

    drill.process.kill()
    await rig.run("runner")

    assert (await rig.client.wait(session, receipt.turn_id)).answer == "Done."
    assert await numbers_counted(rig, session) == list(range(1, 26))
    cut, again = filter(is_for_a_summary, rig.model.requests)
    assert cut == again and rig.model.overflows == 1


async def test_the_runner_holds_about_one_window_of_a_long_session(rig):
    session = await start(rig)

    await count_to(rig, session, 100)

    await rig.runner.stop()
    history = rig.runner.service._histories.take(session)
    logged = sum(event.ByteSize() for event in await rig.client.events(session))
    assert 0 < len(history.messages) < 50
    assert bytes_held(history) < logged / 4


def test_an_unknown_summariser_is_refused(rig):
    rig.configure(agent={"compaction": {"model": "nobody"}})

    with pytest.raises(ConfigError, match=r"compaction\.model names 'nobody'"):
        load_config(rig.config_file)


async def test_a_request_that_just_fits_does_not_crowd_out_its_correction(rig):
    class Steering(Plugin):
        async def pre_execute(self, context, call):
            if context.step == 2:
                await rig.client.steer(context.session_id, context.turn_id, "No refund.")

    session = await start(rig, window=100_000, real=100_000, plugins=[Steering()])
    await rig.client.run("Count to 12." + " Take your time." * 20, session_id=session)
    history = History()
    for event in await rig.client.events(session):
        if not event.HasField("turn_end"):
            history.apply(event)
    request, steer = history.conversation.asked
    sizes = RoughSizes(history.conversation, text_only=False)

    plans = (plan_compaction(history, sizes, history.rough_header_tokens + room, 0) for room in range(600))

    kept = {plan.kept_seqs for plan in plans if plan}
    assert (request, steer) in kept
    assert (request,) not in kept
