"""Text, history, resuming and failures, through the SDK's client."""

import base64
import datetime
import io

import pytest
from PIL import Image

from pilothouse._http.vercel.answer import RETRACTION
from tests.http.rest.harness import send
from tests.http.vercel.page import BOTH
from tests.support.model_server import Gate, Thought, call, drop, http_error, say
from tests.support.rig import KEYS

APPEND = call("bash", {"command": "echo x >> a"})


def read_by_model(rig):
    return [message["content"] for message in rig.model.requests[-1]["messages"][1:]]


async def session_of(rig):
    [session] = [each async for each in rig.client.list_sessions() if each.name.startswith("chat")]
    return session.session_id


async def sign_in(rig, page, with_token=True, **options):
    page.open(page.url, await rig.client.user_token("ada") if with_token else KEYS.user, **options)


@pytest.mark.parametrize(("store", "sdk"), [("sqlite", "ai"), ("postgres", "ai-7")])
async def test_a_chat_streams_stores_each_message_once_and_loads_as_it_was_shown(rig, page):
    await rig.start(agent={"allow": ["bash"]})
    gate = Gate()
    rig.model.script(
        say(Thought("Hm."), "On", gate, "e.", APPEND), say("Done."), say("Fine.", finish_reason="length")
    )
    page.open(page.url, KEYS.user, id="a/b ü?", system="Be kind.", context={"page": "/cart"})
    assert (await page.request("GET", "messages")).json() == []
    assert (await page.act("resumeStream")).status == "ready"

    page.start("sendMessage", {"text": "Go."})
    await page.until("On")
    gate.open()
    done = await page.finish()
    assert (done.finishReason, done.requests, done.calls) == ("stop", 1, [])
    kinds = ["step-start", "reasoning", "text", "tool-bash", "step-start", "text"]
    assert [part["type"] for part in page.parts("")] == kinds
    assert page.metadata["usage"] == {"inputTokens": 20, "outputTokens": 10}
    assert (await page.send("And?")).finishReason == "length"

    assert page.texts == ["Go.", "One.Done.", "And?", "Fine."]
    read = str(read_by_model(rig))
    assert [read.count(text) for text in ("Be kind.", "Go.", "One.", "/cart")] == [1, 1, 1, 2]
    shown, metadata = page.shown, page.metadata
    await page.reload()
    assert (page.shown, page.metadata) == (shown, metadata)
    await page.act("resumeStream")
    assert page.shown == shown


async def test_images_reach_the_model_and_come_back_and_other_files_are_refused(rig, page):
    await rig.start()
    rig.model.script(say("A dot."), say("Sure."))
    Image.new("RGB", (1, 1)).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image = {"type": "file", "mediaType": "image/png", "url": url}

    await page.act("sendMessage", {"files": [image]})
    assert url in str(read_by_model(rig))
    await page.reload()
    assert page.messages[0]["parts"] == [image]
    for other in ({"mediaType": "application/pdf"}, {"url": "picture.png"}):
        assert "only text and inline images" in await page.fail("sendMessage", {"files": [image | other]})
    await page.send("Well? \ud83d")

    assert (page.texts[-1], read_by_model(rig)[-1]) == ("Sure.", "Well? \ufffd")


async def test_a_chat_from_before_pilothouse_is_read_to_the_model(rig, page):
    await rig.start()
    rig.model.script(say("Ada."))
    earlier = [("user", "I am Ada."), ("assistant", "Hello.")]
    messages = [
        {"id": text, "role": role, "parts": [{"type": "text", "text": text}]} for role, text in earlier
    ]
    page.open(page.url, KEYS.user, messages=messages)

    await page.send("Who am I?")

    assert read_by_model(rig)[0].endswith('user: "I am Ada."\nassistant: "Hello."')


@BOTH
async def test_every_way_back_into_a_cut_answer_completes_it_and_repeats_nothing(rig, page):
    await rig.start(agent={"allow": ["bash"]})

    async def reload_and_resume():
        await page.reload()
        page.start("resumeStream")

    async def resend():
        page.change(page.messages[:-1])
        page.start("sendMessage")

    ways = [reload_and_resume, resend, "resumeStream", "sendMessage", "regenerate"]
    for count, way in enumerate(ways, 1):
        gate = Gate()
        rig.model.script(say(APPEND), say(f"Half {count}", gate, ", and", second := Gate(), " half."))
        page.start("sendMessage", {"text": "Go."})
        await page.until(f"Half {count}")
        await page.disconnect()

        page.start(way) if isinstance(way, str) else await way()
        gate.open()
        await page.until(f"Half {count}, and")
        second.open()

        assert (await page.finish()).error is None
        assert (page.texts[2 * count - 2 :], page.states) == (
            ["Go.", f"Half {count}, and half."],
            ["output-available"],
        )
        assert (rig.workspace / "a").read_text() == "x\n" * count


async def test_a_resume_completes_an_answer_that_a_restart_cut(rig, page):
    await rig.start()
    gate = Gate()
    rig.model.script(say("Half", gate, " and half."))
    rig.model.fallback = lambda request: say("Half and half.")
    page.open(page.url, KEYS.user, query="?resetStep=true")
    page.start("sendMessage", {"text": "Hi."})
    await page.until("Half")

    await rig.session.stop()
    assert "resume the stream" in (await page.finish()).error
    await rig.run("session")
    gate.open()
    await rig.until(await session_of(rig), "turn/end")
    while True:
        page.start("resumeStream")
        if not (error := (await page.finish()).error):
            break
        # The gateway's channel takes a moment to connect again.
        assert "UNAVAILABLE" in error or "resume the stream" in error

    assert page.texts == ["Hi.", "Half and half."]


@pytest.mark.parametrize(
    ("sdk", "query", "shown"), [("ai", "", f"Wrong{RETRACTION}Right."), ("ai-7", "?resetStep=true", "Right.")]
)
async def test_the_text_of_a_failed_attempt_is_taken_back_once(rig, page, query, shown):
    await rig.start()
    gate = Gate()
    write = call("write_file", {"path": "a", "content": ""})
    rig.model.script(say(Thought("Hm."), "Wrong", gate, drop()), say("Right.", write), say(" Done."))
    page.open(page.url, KEYS.user, query=query)
    page.start("sendMessage", {"text": "Hi."})
    await page.until("Wrong")
    gate.open()
    await page.finish()

    await page.answer(page.parts("tool-")[0], True)

    assert page.texts[-1] == f"{shown} Done."
    await page.reload()
    assert page.texts[-1] == "Right. Done."


@pytest.mark.parametrize("with_token", [True, False])
async def test_regenerating_and_editing_replace_what_followed_and_do_not_ask_twice(rig, page, with_token):
    await rig.start(agent={"allow": ["bash"]})
    await sign_in(rig, page, with_token)
    rig.model.script(*(say(f"{number}.") for number in range(1, 9)))
    for text in ("Hi.", "Tea?", "Milk?"):
        await page.send(text)
    tea = page.messages[2]["id"]

    for answer in ("4.", "5."):
        await page.act("regenerate", {"messageId": page.messages[3]["id"]})
        assert page.texts == ["Hi.", "1.", "Tea?", answer]
    assert read_by_model(rig).count("Tea?") == 1
    assert "another answer" in read_by_model(rig)[-1]
    shown = page.shown
    await page.reload()
    assert page.shown == shown

    for text, answer in (("Coffee?", "6."), ("Tea?", "7.")):
        await page.send(text, messageId=tea)
        assert (page.texts, read_by_model(rig)[-1]) == (["Hi.", "1.", text, answer], text)
    await page.send("Thanks.")
    assert (page.texts[3:], page.parts("data-")) == (["7.", "Thanks.", "8."], [])
    shown = page.shown
    await page.reload()
    assert page.shown == shown


async def test_an_edit_ends_the_answer_that_it_replaces(rig, page):
    await rig.start()
    rig.model.script(say("Tea", Gate()), say("Coffee."))
    page.start("sendMessage", {"text": "Tea?"})
    await page.until("Tea")
    await page.disconnect()

    await page.send("Coffee?", messageId=page.messages[0]["id"])
    await page.act("resumeStream")

    assert page.texts == ["Coffee?", "Coffee."]


@pytest.mark.parametrize("with_token", [True, False])
async def test_stop_ends_the_turn_of_its_message_and_no_other(rig, page, with_token):
    await rig.start()
    await sign_in(rig, page, with_token)
    gate = Gate()
    rig.model.script(say("One", Gate()), say("Two", gate, "."), say("Three", Gate()), say("Again."))
    page.start("sendMessage", {"text": "1"})
    await page.until("One")
    await page.disconnect()
    stop = f"stop?messageId={page.messages[0]['id']}"
    assert (await page.request("POST", stop)).status_code == 204

    page.start("sendMessage", {"text": "2"})
    await page.until("Two")
    await page.request("POST", stop)
    gate.open()
    await page.finish()
    page.start("sendMessage", {"text": "3"})
    await page.until("Three")
    await page.request("POST", "stop")

    assert ((await page.finish()).finishReason, page.metadata["status"]) == ("other", "stopped")
    await page.reload()
    assert page.texts == ["1", "One", "2", "Two.", "3", "Three"]
    await page.act("regenerate")
    assert page.texts[-2:] == ["3", "Again."]


async def test_a_failure_is_the_chats_error_and_a_retry_resumes_the_turn(rig, page):
    await rig.start(send, agent={"allow": ["send"]}, model={"max_retry_delay": 0.1})
    await sign_in(rig, page)
    failure, busy = http_error(400, "SECRET"), http_error(429, "SECRET", {"retry-after": "1"})
    rig.model.script(
        say(call("send", {"label": "x"})), failure, failure, busy, say("Resumed."), failure, say("Moved on.")
    )

    assert (await page.fail("sendMessage", {"text": "One."})).startswith("The turn failed")
    assert page.metadata["status"] == "failed"
    await page.fail("sendMessage")
    [wait] = (await page.act("regenerate")).data
    assert (wait["type"], wait["data"]["reason"]) == ("data-modelWait", "rate_limit")
    await page.fail("sendMessage", {"text": "Two."})
    await page.send("Three.")

    assert page.texts == ["One.", "Resumed.", "Two.", "", "Three.", "Moved on."]
    assert len(await rig.logged(await session_of(rig), "tool/dispatch")) == 1


@pytest.mark.parametrize(("sdk", "with_token"), [("ai", False), ("ai-7", True)])
async def test_a_timers_turn_is_polled_for_or_comes_with_the_next_answer(rig, page, with_token):
    await rig.start()
    await sign_in(rig, page, with_token)
    rig.model.script(say("Hello."), say("Ring."), say("Rang."), say("Rung. "), say("Yes."))
    await page.send("Hi.")
    session = await session_of(rig)

    async def fire(ends):
        await rig.client.submit(session, "PRIVATE", after=datetime.timedelta(0))
        await rig.until(session, "turn/end", count=ends)

    assert (await page.poll()).finishReason is None
    await fire(2)
    await fire(3)
    await page.poll()
    assert page.said[2:] == [("assistant", "Ring."), ("assistant", "Rang.")]
    assert sorted(page.parts("data-trigger")[0]["data"]) == ["dueTime", "timerId"]
    assert (await page.poll()).finishReason is None
    assert "only the answer to a user's message" in await page.fail("regenerate")
    await page.reload()
    await fire(4)
    await page.send("There?")

    assert (page.texts[-3:], len(page.parts("data-trigger"))) == (["Rang.", "There?", "Rung. Yes."], 1)
    await page.reload()
    assert page.texts == ["Hi.", "Hello.", "Ring.", "Rang.", "Rung. ", "There?", "Yes."]
    assert "PRIVATE" not in str(page.messages)


async def test_an_operators_steer_is_a_part_of_the_answer(rig, page):
    await rig.start()
    gate = Gate()
    rig.model.script(say("A", gate), say("B"))
    page.start("sendMessage", {"text": "Go."})
    await page.until("A")

    await rig.client.steer(await session_of(rig), page.metadata["turnId"], "Shorter.")
    gate.open()
    await page.finish()

    assert (page.texts, page.parts("data-message")[0]["data"]) == (["Go.", "AB"], {"text": "Shorter."})
