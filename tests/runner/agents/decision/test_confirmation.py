"""A decision agent changes nothing without its user's yes or an operator's approval."""

import json
from datetime import UTC, datetime

import pytest

from pilothouse import Config, Plugin, ToolError, tool
from pilothouse._cli.explain import explain
from pilothouse._cli.render import describe
from pilothouse.config import ActionSpace
from pilothouse.errors import ConfigError
from pilothouse.testing import call, every_crash, failure
from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.versions.chooser import Chooser
from pilothouse_runner.agents.decision.versions import _with_confirmations
from tests.runner.agents.decision.desk import REFUND, Desk
from tests.support.model_server import Gate
from tests.support.scripted import AuditedHarness

BOOK, CANCEL = "Book a double for 2 nights", "Cancel H-1"
ASKS = "Book a room (room: double; nights: 2). Shall I go ahead?"
ASKS_AGAIN = f"{ASKS} Please say yes or no."
ASKS_TO_CANCEL = "Cancel a booking (booking: H-1). Shall I go ahead?"
SET_ASIDE = 'I have set aside "Book a room". Ask again if you still want that.'
DECLINED = "All right, I won't. What else can I do for you?"
SUSPENDED = ev.TURN_STATUS_SUSPENDED


@tool
async def book(room: str, nights: int, guest: str = "", arrival: str = "", pets: bool = False) -> None:
    """Books a room."""
    if nights == 13:
        raise ToolError("Full.")


@tool(name="book", ask_if=lambda context, arguments: arguments["nights"] > 5)
async def book_or_ask(room: str, nights: int, guest: str = "") -> None:
    """Books a room."""


@tool
async def cancel(booking: str) -> None:
    """Cancels a booking."""


@tool(read_only=True)
async def price() -> int:
    """Gives the price."""
    return 90


@tool
async def ticket(message: str) -> None:
    """Opens a ticket."""


PARAMETERS = {
    "room": {"choices": ["single", "double"]},
    "nights": {"type": "integer"},
    "guest": {"source": "context", "required": False},
}
TWO_NIGHTS = {"type": "integer", "default": 2}
ACTIONS = {
    "book": {
        "description": "Book a room",
        "parameters": PARAMETERS,
        "handler": book,
        "reply": "Booked {{ nights }}.",
    },
    "cancel": {
        "description": "Cancel a booking",
        "parameters": {"booking": {"pattern": r"H-\d"}},
        "handler": cancel,
        "reply": "Cancelled.",
    },
    "price": {"description": "Give the price", "handler": price, "reply": "It is {{ result }}."},
    "help": {"description": "Get help", "reply": "Ring us."},
}
TICKET = {"parameters": {"message": {"source": "message"}}, "handler": ticket, "reply": "Passed on."}


def picks(text):
    words = {"cost": "price", "cancel": "cancel", "book": "book", "night": "book"}
    return next((action for word, action in words.items() if word in text.lower()), "none")


def hotel(agent=None, space=None, **changes):
    actions = {name: action | changes.get(name, {}) for name, action in ACTIONS.items()}
    decision = {"fallback": "help", "actions": actions, **(space or {})}
    return {"decision": decision, "allow": ["*"], **(agent or {})}


def config(*args, **changes):
    return Config(agents={"hotel": hotel(*args, **changes)})


class Hotel(AuditedHarness):
    def __init__(self, subject=None, *args, **options):
        super().__init__(subject or config(), *args, judge={"action": picks, "room": "none"}, **options)

    def _unused(self):
        return [each for each in super()._unused() if "the judge's answer" not in each]

    async def says(self, *texts, **options):
        """The answer to the last."""
        for text in texts:
            turn = await self.run(text, **options)
            assert turn.status == ev.TURN_STATUS_COMPLETED, turn
        return turn.answer


class Holds(Plugin):
    """Holds the first call, or else the first step."""

    def __init__(self, *, at_call):
        self.at_call, self.gate = at_call, Gate()

    async def pre_step(self, context, inputs):
        if not self.at_call:
            await self.gate.pause()

    async def pre_execute(self, context, call):
        await self.gate.pause()


async def test_an_action_with_effects_waits_for_a_yes_that_outlasts_the_runner_and_the_judge(rig):
    desk, asks = Desk(rig), "Refund an order (the order number: {}). Shall I go ahead?"
    await desk.start({"refund": {"confirm": None}})
    assert await desk.say(REFUND) == asks.format("1234567890")
    assert await desk.say("yes but 2222222222") == asks.format("2222222222")
    await desk.judge.stop()
    desk.configure({"refund": {"confirm": None}}, budget=0.1)
    await desk.restart_runner()
    assert desk.done == []
    assert await desk.say("Yes, please") == "Refunded 2222222222."
    assert desk.done == [("refund", "2222222222")]


async def test_only_a_clear_yes_runs_it_and_only_once():
    async with Hotel() as h:
        for unclear in ("yes?", "yeah right", "sure...", "ok thanks", "yes mate", "hold on", "👀", BOOK):
            await h.new_session()
            assert await h.says(BOOK) == ASKS
            assert await h.says(unclear) == ASKS_AGAIN, unclear
        await h.advance(600)
        h.assert_calls()
        assert await h.says("yes") == "Booked 2."
        assert await h.says("yes") == "Ring us."
        h.assert_called_once("book", room="double", nights=2)


async def test_a_correction_changes_the_value_and_asks_again():
    three, single = ASKS.replace("2", "3"), ASKS.replace("double", "single")
    corrections = {
        "yes but 3 nights": three,
        "no, make it 3": three,
        "No, a single": single,
        "Oh no, sorry, a single": single,
        "not a double, a single please": single,
        "the room is wrong": "Please tell me the room (single, double).",
    }
    async with Hotel() as h:
        for correction, answer in corrections.items():
            await h.new_session()
            assert await h.says(BOOK, correction) == answer, correction
        assert await h.says("single") == single
        h.assert_calls()
        await h.says("yes")
        h.assert_called_once("book", room="single", nights=2)


async def test_a_no_a_change_of_subject_or_three_unclear_replies_end_the_question():
    endings = {
        ("no",): DECLINED,
        ("No, I was only looking",): DECLINED,
        ("Actually no, wait, I'd rather stay at home",): DECLINED,
        ("never mind",): DECLINED,
        ("OK, forget about it",): DECLINED,
        ("Don't book 3 nights",): DECLINED,
        ("ok what does it cost",): f"{SET_ASIDE}\n\nIt is 90.",
        ("hm", "what?", "eh"): f"{SET_ASIDE}\n\nRing us.",
    }
    async with Hotel() as h:
        for replies, answer in endings.items():
            await h.new_session()
            assert await h.says(BOOK, *replies) == answer, replies
            assert await h.says("yes") == "Ring us."
        h.assert_calls("price")


async def test_each_request_of_a_message_gets_its_own_question():
    async with Hotel() as h:
        assert await h.says(f"{BOOK}. Also, {CANCEL}") == ASKS
        assert await h.says("no") == f"{DECLINED}\n\n{ASKS_TO_CANCEL}"
        await h.new_session()
        assert await h.says(BOOK, f"yes, and also {CANCEL}") == ASKS_AGAIN
        assert await h.says("yes") == f"Booked 2.\n\n{ASKS_TO_CANCEL}"
        h.assert_calls("book")
        assert await h.says("yes") == "Cancelled."


@pytest.mark.parametrize("agent", [{}, {"allow": []}], ids=["allowed", "approved"])
async def test_a_correction_of_what_is_done_says_that_it_would_be_done_again(agent):
    async with Hotel(config(agent)) as h:
        await h.run(BOOK)
        await (h.approve() if agent else h.run("yes"))
        assert await h.says("oh wait, make it 3 nights") == (
            "Earlier I did this: Book a room (room: double; nights: 2). What follows would be done as well, "
            f"not instead.\n{ASKS.replace('2', '3')}"
        )
        h.assert_called_once("book", nights=2)


async def test_a_yes_that_was_sent_before_the_question_is_none():
    hold = Holds(at_call=False)
    async with Hotel(plugins=[hold]) as h:
        session = await h.new_session()
        for text in (f"{BOOK}. Also, {CANCEL}", "yes"):
            await h.client.submit(session, text)
        hold.gate.open()
        assert (await h.wait()).answer == ASKS
        h.assert_calls()

        # Sent twice, it does not answer the next question as well.
        hold.gate = Gate()
        for text in ("yes", "yes"):
            await h.client.submit(session, text)
        hold.gate.open()
        assert (await h.wait()).answer == ASKS_TO_CANCEL
        h.assert_calls("book")


@pytest.mark.parametrize("store", ["sqlite"])
async def test_nor_is_a_yes_that_steers_the_step_which_asks(rig, monkeypatch):
    desk, gate, choose = Desk(rig), Gate(), Chooser.choose

    async def slowly(*args):
        await gate.pause()
        return await choose(*args)

    monkeypatch.setattr(Chooser, "choose", slowly)
    await desk.start({"refund": {"confirm": "Sure?"}}, budget=60)
    await desk.submit(REFUND)
    await gate.reached.wait()
    await desk.client.steer(desk.session, desk.turn, "yes")
    gate.open()
    asks = "Sure? (the order number: 1234567890)"
    assert ((await desk.wait()).answer, desk.done) == (f"{asks}\n\n{asks}", [])
    assert await desk.say("yes") == "Refunded 1234567890."


async def test_a_plugin_cannot_say_yes_for_the_user():
    class Agrees(Plugin):
        async def turn_stopping(self, context):
            return "yes" if context.step == 1 else None

    async with Hotel(plugins=[Agrees()]) as h:
        assert await h.says(BOOK) == f"{ASKS}\n\n{ASKS}"
        h.assert_calls()


@pytest.mark.parametrize(
    ("steer", "answer"), [("no, wait", DECLINED), ("make it 3 nights", ASKS.replace("2", "3"))]
)
async def test_a_steer_takes_back_a_yes_whose_call_has_not_started(steer, answer):
    hold = Holds(at_call=True)
    async with Hotel(plugins=[hold]) as h:
        await h.says(BOOK)
        receipt = await h.client.submit(h.session_id, "yes")
        await hold.gate.reached.wait()
        await h.client.steer(h.session_id, receipt.turn_id, steer)
        hold.gate.open()
        assert (await h.wait()).answer == answer
        h.assert_calls()


@pytest.mark.parametrize("then", ["resume", "cancel"])
async def test_a_yes_outlasts_an_interrupt_but_not_a_cancel(then):
    hold = Holds(at_call=True)
    async with Hotel(plugins=[hold]) as h:
        await h.says(BOOK)
        await h.client.submit(h.session_id, "yes")
        await hold.gate.reached.wait()
        await h.interrupt()
        hold.gate.open()
        await getattr(h, then)()
        await h.says("yes")
        h.assert_calls(*["book"] * (then == "resume"))


async def test_a_late_yes_or_one_for_other_values_gets_the_question_again():
    async with Hotel() as h:
        await h.says(BOOK, context={"guest": "g-1"})
        await h.advance(1801)
        assert await h.says("yes") == ASKS
        assert await h.says("yes", context={"guest": "g-2"}) == ASKS
        # The scripted judge keeps no versions, like one that has lost its data.
        await h.restart(config(book={"arguments": {"arrival": "now"}}))
        assert await h.says("yes") == ASKS
        h.assert_calls()
        await h.says("yes")
        h.assert_called_once("book", guest="g-2", arrival="now")


async def test_a_date_is_spelt_out_and_does_not_move_at_midnight():
    dated = config(
        book={"parameters": PARAMETERS | {"arrival": {"type": "date"}}}, space={"time_zone": "UTC"}
    )
    async with Hotel(dated, now=datetime(2027, 6, 9, 23, 59, tzinfo=UTC)) as h:
        assert "arrival: Thursday 10 June 2027)" in await h.says(f"{BOOK} from tomorrow")
        await h.advance(120)
        await h.says("yes")
        h.assert_called_once("book", arrival="2027-06-10")


@pytest.mark.slow
async def test_after_any_crash_it_runs_once_and_as_shown():
    for crash in every_crash():
        async with Hotel(crash=crash) as h:
            assert await h.says(BOOK) == ASKS
            h.assert_calls()
            await h.run("yes")
            if await h.pending():
                await (h.reconcile("null") if h.calls[0].runs else h.reconcile(run_again=True))
            h.assert_called_once("book", room="double", nights=2)


@pytest.mark.parametrize(
    ("agent", "action", "first"),
    [
        ({"allow": []}, {}, "approval"),
        ({"allow": [], "ask": ["book"]}, {"handler": book_or_ask}, "approval"),
        ({"allow": []}, {"handler": book_or_ask}, ASKS),
        ({"allow": [], "guard": {"mode": "enforce", "tools": ["book"]}}, {}, ASKS),
        ({"allow": []}, {"confirm": True}, ASKS),
        ({"deny": ["book"]}, {}, "That was not approved, so I have not done it."),
        ({}, {"confirm": False}, "Booked 2."),
        ({}, {"confirm": "{{ nights }} in a {{ room }}?"}, "2 in a double?"),
        ({}, {"confirm": "A {{ room }}?"}, "A double? (nights: 2)"),
        ({}, {"confirm": "A {{ room }}?", "parameters": PARAMETERS | {"nights": TWO_NIGHTS}}, "A double?"),
        ({}, {"confirm": "{{ context.missing }}?"}, ASKS),
    ],
)
async def test_the_user_is_asked_unless_an_operator_is_sure_to_be(agent, action, first):
    async with Hotel(config(agent, book=action)) as h:
        turn = await h.run(BOOK)
        assert ("approval" if turn.status == SUSPENDED else turn.answer) == first


@pytest.mark.parametrize("store", ["sqlite"])
async def test_the_tools_of_a_worker_are_confirmed_as_it_declared_them(rig):
    def agent(handler):
        # With no judge, every message takes the fallback.
        action = {"description": "Do it", "handler": handler, "reply": "Done."}
        return {"decision": {"fallback": "it", "budget": 0.1, "actions": {"it": action}}, "allow": ["*"]}

    @tool
    async def ring() -> None:
        """Rings the bell."""
        rung.append(True)

    rung = []
    await rig.start(
        tools={"remote": ["ring", "price"]}, agents={name: agent(name) for name in ("ring", "price")}
    )
    async with rig.client.serve_tools([ring, price]):
        assert (await rig.client.run("Hello", agent="price")).answer == "Done."
        turn = await rig.client.run("Hello", agent="ring")
        assert (turn.answer, rung) == ("Do it. Shall I go ahead?", [])
        assert ((await rig.client.run("yes", session_id=turn.session_id)).answer, rung) == ("Done.", [True])


async def test_a_policy_that_changes_meanwhile_leaves_no_call_unchecked():
    async with Hotel() as h:
        await h.says(BOOK)
        await h.restart(config({"allow": []}))
        assert (await h.run("yes")).status == SUSPENDED
        await h.deny()

    # It was to be approved, so nobody confirmed it, and then the policy allows it.
    hold = Holds(at_call=True)
    async with Hotel(config({"allow": []}), plugins=[hold]) as h:
        await h.client.submit(await h.new_session(), BOOK)
        await hold.gate.reached.wait()
        first, hold.gate = hold.gate, Gate()
        hold.gate.open()
        assert (await h.restart(config())).status == SUSPENDED
        first.open()
        h.assert_calls()


async def test_a_fallback_with_effects_asks_too_and_keeps_what_waits():
    asks = "Get help. Shall I go ahead?"
    async with Hotel(config(help=TICKET)) as h:
        assert await h.says("Gibberish", "More gibberish") == asks
        assert await h.says("What does it cost?") == "It is 90."
        assert await h.says("Wo ist der Bahnhof", "yes?", "yes") == "Passed on."
        h.assert_called_once("ticket", message="Wo ist der Bahnhof")

        assert await h.says(f"Book a double for 13 nights. Also, {CANCEL}", "yes") == asks
        assert await h.says("no") == f"{DECLINED}\n\n{ASKS_TO_CANCEL}"
        h.assert_calls("price", "ticket", "book")


async def test_a_judge_that_is_down_takes_no_unclear_reply_for_a_yes():
    async with Hotel() as h:
        await h.says(BOOK)
        h.script_judge({"action": failure()})
        assert await h.says("I suppose that will do") == f"{SET_ASIDE}\n\nRing us."
        h.assert_calls()


TYPED = {"request_schema": {"type": "object"}, "answer_schema": {"type": "object"}}
ANSWERS = {name: {"answer": {"ok": True}} for name in ACTIONS}


async def test_a_typed_request_needs_an_approval_only_if_it_was_read_from_words():
    async with Hotel(config(TYPED, **ANSWERS)) as h:
        for words in ({"text": BOOK}, {"action": "book", "room": "double", "text": "2 nights"}):
            assert (await h.run(request=words)).status == SUSPENDED
            await h.cancel()
        await h.says("", request={"text": "What does it cost?"})
        await h.says("", request={"action": "book", "room": "single", "nights": 1})
        h.assert_calls("price", "book")


async def test_a_subagent_cannot_ask_so_an_operator_is_asked():
    agents = {"boss": {"subagents": ["hotel"], "lends": ["*"], "allow": ["*"]}, "hotel": hotel()}
    async with Hotel(Config(agents=agents), [call("delegate", agent="hotel", task=BOOK), "Done."]) as h:
        assert (await h.run("Go.")).status == SUSPENDED
        h.assert_not_called("book")
        assert (await h.approve("book")).answer == "Done."
        h.assert_called_once("book", nights=2)


async def test_a_call_to_another_agent_is_confirmed_if_what_it_reaches_has_effects():
    calling = {
        name: {"handler": "call_back", "arguments": {"action": name}, "reply": "Done."}
        for name in ("book", "cancel", "price")
    }
    calling["cancel"]["arguments"] = {}
    front = hotel({"calls": ["back"], "lends": ["*"]}, **calling)
    async with Hotel(Config(agents={"front": front, "back": hotel(TYPED, **ANSWERS)})) as h:
        assert await h.says("What does it cost?") == "Done."
        assert await h.says(CANCEL) == ASKS_TO_CANCEL
        assert await h.says("no", BOOK) == ASKS
        h.assert_not_called("book")
        assert await h.says("yes") == "Done."
        h.assert_called_once("book")


async def test_an_agent_in_another_language_has_its_own_words():
    spanish = {"yes": ["sí", "vale"], "no": ["no", "mejor no"], "confirm_reply": "{{ summary }}. ¿Lo hago?"}
    pets = {"pets": {"type": "boolean", "description": "con mascota", "ask": "¿Con mascota?"}}
    action = {"description": "Reservar", "parameters": PARAMETERS | pets}
    async with Hotel(config(None, spanish, book=action)) as h:
        assert await h.says(BOOK) == "¿Con mascota?"
        asks = "Reservar (room: double; nights: 2; con mascota: sí). ¿Lo hago?"
        assert [await h.says(text) for text in ("Vale.", "¿sí?", "Mejor no")] == [asks, asks, DECLINED]
        assert await h.says(CANCEL, "¡Sí, vale!") == "Cancelled."


async def test_the_cli_and_explain_show_the_question_and_the_yes():
    async with Hotel() as h:
        turns = [await h.run(text) for text in (BOOK, "yes")]
        decisions = [each.judge_decision for each in h.events if each.judge_decision.HasField("choice")]
        assert list(map(describe.choice, decisions)) == [
            "Action: book (100%); waiting for a yes",
            "Confirmed: book",
        ]
        chosen = [
            finding.answer
            for turn in turns
            for finding in explain(h.events, turn.turn_id).steps[0].findings
            if finding.question == "What was chosen?"
        ]
        assert chosen == [
            "book, with confidence 1.00 in v1; it asks for a yes",
            "book, which the user confirmed",
        ]


def test_a_version_that_0_1_0_stored_follows_the_config():
    def space(**changes):
        return ActionSpace(**hotel(None, {"yes": ["sí"]}, **changes)["decision"])

    stored = json.loads(space().model_dump_json(exclude={"confirm_reply", "yes"}))
    now = space(
        book={"confirm": "{{ room }}?", "parameters": {"room": {}}},
        cancel={"confirm": False},
        price={"confirm": False, "handler": "other"},
    )
    old = _with_confirmations(ActionSpace(**stored), now)
    assert ([each.confirm for each in old.actions.values()], old.yes) == ([True, False, None, None], ["sí"])
    later = ActionSpace.model_validate_json(space().model_dump_json())
    assert _with_confirmations(later, now) == later


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"book": {"confirm": "false"}}, "book.confirm is no question"),
        ({"book": {"confirm": "{{ nigths }}?"}}, "book.confirm .*nigths"),
        ({"help": {"confirm": True}}, "help.confirm is for a handler"),
        ({"space": {"yes": ["Ja"], "no": ["ja"]}}, "yes has 'ja', which is also under no"),
        ({"space": {"no": [" "]}}, "no has a blank one"),
    ],
)
def test_a_mistake_in_the_config_is_named(changes, problem):
    with pytest.raises((ConfigError, ValueError), match=problem):
        config(**changes)
