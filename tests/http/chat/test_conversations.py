"""Which session a resent history belongs to, and that nothing is done twice."""

import asyncio
import datetime

import httpx
import openai
import pytest

from pilothouse._common.identity import Role
from pilothouse._http.openai.chat import history
from tests.http.chat.conftest import Chat, assistant, user
from tests.http.rest.harness import peek
from tests.support.model_server import Gate, call, say
from tests.support.rig import KEYS
from tests.workflows.shipping import AGENTS

ALLOWED = {"allow": ["pay"]}


def last_request(model):
    return str(model.requests[-1]["messages"])


@pytest.fixture(params=["key", "token"])
def start(request, rig, client):
    async def start(*tools, **config):
        await rig.start(*tools, **config)
        if request.param == "token":
            client.api_key = await rig.client.user_token("ada", agents=[*config.get("agents", ["assistant"])])
        return request.param

    return start


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_conversations_that_open_alike_stay_apart_and_store_each_message_once(
    start, model, client, store
):
    await start()
    model.script(say("Hello Ada."), say("Hello"), say("A2"), say("B2"), say("A3"))
    one, other = Chat(client), Chat(client)

    for chat in (one, other):
        await chat.send("Hi")
    sessions = one.session, other.session
    await one.send("First secret.")
    await other.send("Second secret.")
    await one.send("And?")

    assert (one.session, other.session) == sessions and one.session != other.session
    assert last_request(model).count("First secret.") == 1 and "Second secret." not in last_request(model)


async def test_identical_conversations_that_race_are_never_joined(rig, model, client):
    await rig.start()
    model.script(*[say("Hello.")] * 8)
    chats = [Chat(client) for _ in range(4)]
    for chat in chats:
        await chat.send("Hi")
    opened = {chat.session for chat in chats}

    await asyncio.gather(*(chat.send(f"Secret {n}") for n, chat in enumerate(chats)))

    assert {chat.session for chat in chats} == opened and len(opened) == 4
    assert [str(each).count("Secret") for each in model.requests[4:]] == [1] * 4


async def test_the_same_history_from_another_caller_or_person_joins_nothing(rig, model, client):
    await rig.start(peek)
    model.script(say(call("peek", {"label": "PRIVATE"})), say("Hello."), *[say("Other.")] * 7)
    mine = Chat(client, "c", user="ada")
    await mine.send("Hi")
    keys = await rig.key("default", Role.USER), await rig.client.user_token("bob")
    others = [
        *(Chat(client.with_options(api_key=key), "c", user="ada") for key in keys),
        Chat(client, "c", user="bob"),
        Chat(client, "d", user="ada"),
        Chat(client, "c"),
    ]
    for other in others:
        await other.send(*mine.messages, "More.")
        assert "PRIVATE" not in last_request(model) and "Hello." in last_request(model)

    anonymous = Chat(client)
    await anonymous.send({"role": "system", "content": "The customer is Ada."}, "Hi")
    await Chat(client).send(
        {"role": "system", "content": "The customer is Bob."}, *anonymous.messages[1:], "Who?"
    )
    assert "Ada" not in last_request(model)


async def test_a_header_keeps_the_session_when_the_front_end_rewrites_or_drops_messages(rig, model, client):
    await rig.start()
    model.script(*(say(f"Answer {n}.") for n in range(3)))
    chat = Chat(client)
    chat.headers = {"X-OpenWebUI-Chat-Id": "c", "X-OpenWebUI-User-Id": "ada"}

    await chat.send("<context>A document.</context> First?")
    chat.messages[0] = user("First?")
    await chat.send("Second?")
    del chat.messages[:2]
    await chat.send("Third?")

    assert [each.session_id async for each in rig.client.list_sessions(user="ada")] == [chat.session]
    assert last_request(model).count("Second?") == 1


async def test_an_edit_branches_and_says_what_stands(start, model, client, pay, paid):
    await start(pay, agent=ALLOWED)
    model.script(
        say("Hello."), say(call("pay", {"amount": 5})), say("Paid."), say("Noted."), say("Yes."), say("Back.")
    )
    chat = Chat(client)
    await chat.send("Hi")
    await chat.send("Pay five.")
    first, kept = chat.session, list(chat.messages)

    answer = await chat.edit(2, "Pay six.")

    assert answer == "[Going back does not undo what the agent had already done with: pay.]\n\nNoted."
    seen, branch = last_request(model), chat.session
    assert "Hello." in seen and "receipt 5" in seen and "Pay five." not in seen and branch != first
    assert (await chat.send("Sure?"), chat.session) == ("Yes.", branch)
    chat.messages = kept
    assert (await chat.send("Still there?"), chat.session, paid) == ("Back.", first, [5])


async def test_a_regenerate_runs_again_only_what_had_no_effect(start, model, client, pay, paid):
    caller = await start(pay, peek, agent=ALLOWED)
    model.script(say(call("peek", {"label": "x"})), say("Hello."), say("Good day."))
    model.script(
        say(call("pay", {"amount": 5})), say("Paid."), *[say("It is paid.")] * (caller == "key"), say("Bye.")
    )
    chat = Chat(client, "c")

    await chat.send("Hi")
    assert await chat.regenerate() == "Good day." and "Hello." not in last_request(model)
    await chat.send("Pay five.")
    assert await chat.regenerate() == ("It is paid." if caller == "key" else "Paid.")
    session = chat.session
    assert await chat.send("Bye.") == "Bye."
    assert (chat.session, paid, last_request(model).count("receipt 5")) == (session, [5], 1)


async def test_the_sdks_retry_of_a_lost_response_repeats_nothing(rig, model, client, pay, paid):
    await rig.start(pay, agent=ALLOWED)
    model.script(*[say(call("pay", {"amount": 5})), say("Paid.")] * 3)
    attempts = []

    class LosesEveryOther(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            attempts.append(await response.aread())
            if len(attempts) % 2:
                return httpx.Response(502, headers={"retry-after-ms": "1"})
            return response

    async with httpx.AsyncClient(transport=LosesEveryOther()) as http:
        lossy = openai.AsyncOpenAI(base_url=client.base_url, api_key=KEYS.user, http_client=http)
        one, other = Chat(lossy), Chat(lossy)
        answers = [await one.send("Pay five."), await other.send("Pay five."), await one.send("Again.")]

    assert (answers, paid, len(attempts)) == (["Paid."] * 3, [5] * 3, 6)
    assert one.completion.usage.total_tokens == other.completion.usage.total_tokens > 0


async def test_an_idempotency_key_tells_a_repeat_from_a_new_request(start, model, client):
    await start()
    model.script(say("One."), say("Two."), say("Three."), say("Four."))
    chats = [Chat(client) for _ in range(3)]

    twins = await asyncio.gather(*(chat.send("Hi", headers={"Idempotency-Key": "a"}) for chat in chats[:2]))
    assert twins == ["One.", "One."]
    chat = chats[2]
    assert await chat.send("Hi", headers={"Idempotency-Key": "b"}) == "Two."
    assert await chat.send("More.", headers={"Idempotency-Key": "c"}) == "Three."
    assert await chat.regenerate(headers={"Idempotency-Key": "d"}) == "Four."
    assert await chat.regenerate(headers={"Idempotency-Key": "c"}) == "Three."


async def test_a_client_that_leaves_stops_nothing_and_goes_on_in_the_same_session(rig, model, client):
    await rig.start()
    gate = Gate()
    model.script(say("Once upon", gate, " a time."), say("Next."))
    chat = Chat(client, user="ada")

    async with await chat.stream("A story.") as stream:
        async for chunk in stream:
            if chunk.choices[0].delta.content:
                break
    gate.open()

    assert await chat.send(assistant("Once upon"), "Enough.") == "Next."
    assert "Once upon a time." in last_request(model)
    assert len([each async for each in rig.client.list_sessions(user="ada")]) == 1


async def test_an_approval_is_said_in_words_and_outlasts_messages(start, rig, model, client, pay, paid):
    await start(pay)
    model.script(
        say("Asking.", call("pay", {"amount": 5})),
        say("Paid."),
        say("It went."),
        say("Welcome."),
        say("Bye."),
    )
    chat = Chat(client)
    waits = "[The call to pay is waiting for approval. Send another message later to get the outcome.]"

    assert await chat.send("Pay five.") == f"Asking.\n\n{waits}"
    assert await chat.send("And?") == waits
    [action] = await rig.client.pending(chat.session)
    await rig.client.respond(chat.session, action.request_id, approved=True)

    assert await chat.send("Thanks.") == "Paid.\n\nIt went.\n\nWelcome."
    assert (await chat.send("Bye."), paid) == ("Bye.", [5])


async def test_a_repeat_gets_an_approvals_outcome_and_an_edit_withdraws_it(
    start, rig, model, client, pay, paid
):
    await start(pay)
    asks = say(call("pay", {"amount": 5}))
    model.script(asks, say("Refused."), asks, say("A title."), say("Very well."))
    chat = Chat(client, "c")

    assert await chat.send("Pay five.") == await chat.regenerate()
    [action] = await rig.client.pending(chat.session)
    await rig.client.respond(chat.session, action.request_id, approved=False)
    assert await chat.regenerate() == "Refused."

    await chat.send("Please.")
    session = chat.session
    await Chat(client, "c").send("Name this chat. " * 10 + "Pay five. Please.")
    assert len(await rig.client.pending(session)) == 1
    assert await chat.edit(2, "Leave it.") == "Very well."
    assert (list(await rig.client.pending(session)), paid) == ([], [])


async def test_what_a_timers_turn_said_comes_once_with_the_next_answer(start, rig, model, client):
    await start()
    model.script(say("Hello."), say("Your parcel came."), say("Welcome."), say("Bye."), say("Farewell."))
    chat = Chat(client)
    await chat.send("Hi")
    session = chat.session
    await rig.client.submit(session, "Check the parcel.", after=datetime.timedelta(milliseconds=1))
    ended = 0
    async for event in rig.client.watch(session):
        if (ended := ended + event.HasField("turn_end")) == 2:
            break

    assert await chat.send("Thanks.") == "Your parcel came.\n\nWelcome."
    assert (await chat.send("Bye."), chat.session) == ("Bye.", session)
    assert await chat.regenerate() == "Farewell."


@pytest.mark.parametrize(("agent", "text"), [("ship", "Go."), ("relay", "ship Go.")])
async def test_the_next_message_answers_a_workflows_question(start, client, agent, text):
    await start(agents=AGENTS)
    chat = Chat(client, model=agent)
    question = "Who carries <b>it</b>?\n\n[Your next message answers this.]"

    assert await chat.send(text) == question
    session = chat.session
    assert await chat.send("the post") == "It goes with the post."
    assert await chat.regenerate() == "It goes with the post."
    assert (await chat.send(text), chat.session) == (question, session)


async def test_a_program_may_go_on_from_one_answer_in_two_ways_at_once(rig, model, client):
    await rig.start()
    gate = Gate()
    model.script(say("Hello."), say("Slow", gate, " one."), say("Quick one."))
    slow, quick = Chat(client), Chat(client)
    await slow.send("Hi")
    quick.messages = list(slow.messages)

    waiting = asyncio.create_task(slow.send("First?"))
    await gate.reached.wait()
    assert await quick.send("Second?") == "Quick one."
    gate.open()

    assert await waiting == "Slow one." and "First?" not in last_request(model)


async def test_a_history_is_found_beyond_what_is_read_first(rig, model, client, monkeypatch):
    monkeypatch.setattr(history, "_LATEST_ENTRIES", 4)
    monkeypatch.setattr(history, "_MOST_READ", 2)
    await rig.start()
    model.script(*(say(f"Answer {n}.") for n in range(8)))
    chat = Chat(client)
    await chat.send("Hi")
    session = chat.session
    for _ in range(3):
        await Chat(client).send("Hi")

    for text in ("Two", "Three", "Four"):
        await chat.send(text)
    assert chat.session == session
    await chat.edit(2, "Second")

    assert [each["content"] for each in model.requests[-1]["messages"][1:]] == ["Hi", "Answer 0.", "Second"]


async def test_a_parked_calls_outcome_comes_with_the_next_answer(rig, model, client, pay, paid):
    await rig.start(pay, agent={"approvals": "background"})
    model.script(say(call("pay", {"amount": 5})), say("It waits."), say("Paid."), say("Bye."))
    chat = Chat(client, "c")

    assert await chat.send("Pay five.") == await chat.regenerate() == "It waits."
    [action] = await rig.client.pending(chat.session)
    later = await rig.client.respond(chat.session, action.request_id, approved=True)
    await rig.client.wait(chat.session, later.turn_id)

    assert (await chat.send("Bye."), paid) == ("Paid.\n\nBye.", [5])


@pytest.mark.parametrize("name", ["", "c"])
async def test_a_user_token_goes_back_from_a_quoted_branch_and_repeats_nothing(
    rig, model, client, pay, paid, name
):
    await rig.start(pay, agent={"allow": ["pay"]})
    client.api_key = await rig.client.user_token("ada")
    model.script(say("Hi."), say("Fine."), say(call("pay", {"amount": 5})), say("Paid."), say("Not again."))
    chat = Chat(client, name)
    await chat.send("Hello.")
    await chat.send("How are you?")

    assert await chat.edit(2, "Pay 5.") == "Paid."
    assert await chat.regenerate() == "Paid."
    reply = await chat.edit(2, "Pay 6.")

    assert paid == [5] and "receipt 5" in str(model.requests[-1])
    assert "does not undo" in reply and reply.endswith("Not again.")
