"""What a message asks for and declines, with the real encoder, in the support agent and in a user's own."""

import asyncio
import json
from pathlib import Path

import pytest

from pilothouse._launcher.support.actions import ACTION_SPACE
from pilothouse.config._actions import Action, ActionSpace, Parameter
from pilothouse.config._judge import JudgeConfig
from pilothouse.v1 import events_pb2 as pb
from pilothouse_judge.engines.base import ActiveHead
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.questions import question_key
from pilothouse_judge.training.trainer import Trainer
from pilothouse_judge.versions.chooser import VersionEngines
from pilothouse_judge.versions.declaration import ActionQuestions, TrainingSet
from pilothouse_runner.agents.decision.understanding.choice import choose
from pilothouse_runner.agents.decision.understanding.state import DialogueState

pytestmark = pytest.mark.slow

ONE, TWO = "1111111111", "2222222222"
CONFIG = JudgeConfig()


def action(description, examples, **more):
    return Action(description=description, examples=examples.split("|"), **more)


# Few examples, and no `decline` action.
GYM = ActionSpace(
    fallback="staff",
    off_topic=["What's the weather?", "Tell me a joke", "Who won the match?", "I like trains", "It is fine"],
    actions={
        "cancel": action(
            "Cancel the membership",
            "Cancel my membership|cancel it|I want to quit the gym|End my subscription|Stop my plan",
        ),
        "book": action(
            "Book a class",
            "Book a class|Sign me up for yoga|Reserve a spot in spin|Can I join pilates?|Book me in for yoga",
            parameters={"lesson": Parameter(choices=["yoga", "spin", "pilates"])},
        ),
        "hours": action(
            "Opening hours",
            "When do you open?|What time do you close?|Are you open on Sunday?|opening hours|Open late?",
        ),
        "staff": action("Talk to staff", "Get me a person|Talk to staff|A human, please|Call the manager"),
    },
)


class Agent:
    effects = foreign = frozenset()

    def __init__(self, space, chooser):
        self.space, self.chooser = space, chooser

    async def actions(self, texts):
        assert len(texts) <= 32
        return [(await self.chooser.questions.ask(self.chooser.engine, text, 0))[0] for text in texts]

    async def value(self, text, name, parameter):
        return {}

    async def hears(self, *messages, **state):
        """The choice for the last message."""
        choice = None
        for at, message in enumerate(messages):
            question = choice if choice and choice.outcome == pb.ACTION_OUTCOME_ASK else None
            choice = await choose(self.space, DialogueState(message, messages[:at], question, **state), self)
        return choice


@pytest.fixture(scope="module")
def heads():
    async def teach():
        local = LocalEngine(CONFIG, Path.cwd())
        taught = {}
        for space in (ACTION_SPACE, GYM):
            for question, examples in TrainingSet.of(space, CONFIG.encoder).by_question(
                ActionQuestions.of(space)
            ):
                trained = await Trainer(local).train(question, examples, measured=False)
                taught[question_key(question)] = ActiveHead("v1", trained.data)
        await local.close()
        return taught

    return asyncio.run(teach())


@pytest.fixture
async def agents(heads):
    local = LocalEngine(CONFIG, Path.cwd())
    engines = VersionEngines(CONFIG, Path.cwd(), Trainer(local))
    yield [
        Agent(
            space,
            await engines.chooser(
                CONFIG, ActionQuestions.of(space), heads, TrainingSet.of(space, CONFIG.encoder)
            ),
        )
        for space in (ACTION_SPACE, GYM)
    ]
    await local.close()


@pytest.fixture
def support(agents):
    return agents[0]


@pytest.fixture
def gym(agents):
    return agents[1]


def told(choice):
    outcome = pb.ActionOutcome.Name(choice.outcome).removeprefix("ACTION_OUTCOME_").lower()
    return outcome, choice.action, json.loads(choice.parameters)


async def outcomes(agent, messages, *before):
    return {message: told(await agent.hears(*before, message))[0] for message in messages}


async def test_a_decline_needs_no_examples(gym):
    messages = [
        "don't cancel it",
        "Don\u2019t cancel it",
        "DO NOT CANCEL MY MEMBERSHIP",
        "pls dont cancel",
        "Do not, whatever happens, cancel my plan",
        "I don't want to cancel",
        "No need to book a class",
        "I'd rather you didn't end my subscription",
        "I'm not trying to quit the gym",
        "Cancel my membership. Actually, never mind.",
        "Cancel my membership? No thanks.",
        "Don't cancel or book anything",
    ]
    assert await outcomes(gym, messages) == dict.fromkeys(messages, "declined")


async def test_a_request_beside_a_decline_is_taken(gym, support):
    assert told(await gym.hears("Don't cancel it, just book me in for spin")) == (
        "act",
        "book",
        {"lesson": "spin"},
    )
    choice = await support.hears(f"Don't refund {ONE}, refund {TWO}")
    assert (*told(choice), choice.later) == ("act", "initiate_refund", {"order": TWO}, [])
    choice = await support.hears(f"Don't send {ONE} to my old address, send it to 5 High Street, Ely")
    assert told(choice) == ("act", "modify_address", {"order": ONE, "address": "5 High Street, Ely"})


async def test_a_decline_that_gives_every_value_is_still_one(support):
    messages = [
        f"I don't want you to send my money back for the broken lamp on order {ONE}",
        f"I do not need to change the delivery address on {ONE} to 12 Mill Lane, Ely",
        f"I don't want it sent to 5 High Street, Ely. It's {ONE}",
    ]
    for message in messages:
        outcome, name, _ = told(await support.hears(message))
        assert outcome == "declined" or name not in ("initiate_refund", "modify_address"), message


async def test_an_indirect_decline_is_learned_from_examples(support):
    messages = [
        f"A refund for {ONE} is the very last thing I need",
        f"I was going to get {ONE} refunded, but I've decided to keep it",
        f"The address on {ONE} is right as it is",
    ]
    assert await outcomes(support, messages) == dict.fromkeys(messages, "declined")


async def test_a_negation_may_be_how_an_action_is_asked_for(support):
    wanted = {
        "My parcel hasn't come": "query_order",
        "I don't know where my order is": "query_order",
        "I don't want this coat, refund it": "initiate_refund",
        "I don't want a voucher, I want a refund": "initiate_refund",
        "Don't forget to refund me": "initiate_refund",
        "I changed my mind, please refund it": "initiate_refund",
        "I don't want to talk to a bot": "transfer_human",
    }
    assert {message: (await support.hears(message)).picked for message in wanted} == wanted
    assert "declined" not in (await outcomes(support, wanted)).values()


async def test_a_decline_in_the_middle_of_a_long_message_counts(support):
    padding = "I would like a refund. " * 2000
    choice = await support.hears(f"Refund {ONE}. {padding} Do not refund it after all. {padding}")
    assert choice.action != "initiate_refund" or choice.outcome == pb.ACTION_OUTCOME_DECLINED


async def test_the_second_request_is_left_for_later_with_its_own_values(support, gym):
    first = await support.hears(f"Where is {ONE}? Also, refund {TWO}.")
    assert told(first) == ("act", "query_order", {"order": ONE})
    [later] = first.later
    assert told(await support.hears(later)) == ("act", "initiate_refund", {"order": TWO})
    first = await gym.hears("Book me in for yoga, and also when do you open?")
    assert [first.action, (await gym.hears(*first.later)).action] == ["book", "hours"]


async def test_a_later_request_outlasts_a_question(support):
    choice = await support.hears("Refund my order and then get me a person", ONE)
    assert told(choice) == ("act", "initiate_refund", {"order": ONE})
    assert (await support.hears(*choice.later)).picked == "transfer_human"


async def test_a_greeting_or_a_story_is_no_second_request(support):
    for message in [
        "Hiya, refund it",
        "Dear Customer Service, refund it",
        "It came late, so refund it. Thanks!",
    ]:
        choice = await support.hears(message)
        assert (choice.action, choice.later) == ("initiate_refund", []), message


async def test_the_next_message_answers_the_question(support):
    for answer in [
        ONE,
        f"it's {ONE}",
        f"Order {ONE}, thanks",
        f"The order number is {ONE}",
        f"not {TWO}, {ONE}",
    ]:
        choice = await support.hears("I want a refund", answer)
        assert told(choice) == ("act", "initiate_refund", {"order": ONE}), answer
    for address in ["12 Mill Lane, Leeds", "Flat 2, 9 Return Road, Hull", "Keep Cottage, 4 Stay Street, Ely"]:
        choice = await support.hears(f"Change the address of {ONE}", address)
        assert told(choice) == ("act", "modify_address", {"order": ONE, "address": address})


async def test_a_sentence_or_a_date_is_no_address(support):
    request = f"Change the address of {ONE}"
    for answer in [
        "I'll know on 15 March",
        "we move in 2 weeks",
        "ask me after 5pm",
        "15 March 2031",
        "March 15th",
        "on the 15th",
        "my wife has it, I will check",
        "not until 01/02/2031",
        "Probably by 15 March at the latest",
        "15 March at the earliest",
        "It's changing on Monday 15th",
        "2031-03-15 maybe",
        "Just a sec, looking it up",
        "No, the other one",
        "Hmm, good question",
        "Somewhere down the road, not far",
        "Call 07700 900123",
        "2 secs",
    ]:
        assert told(await support.hears(request, answer))[:2] != ("act", "modify_address"), answer
    for address in [
        "15 March Road, Ely",
        "4 Friday Street, Leeds",
        "12 Mill Lane, March",
        "9 Will Close, I 40",
        "1 Tomorrow Way, Orlando",
        "12 broadway new york",
        "Damrak 12, Amsterdam",
        "rose cottage, ely, cb7 4aa",
        "hauptstraße 5 berlin",
        "The Old Rectory, Stow on the Wold",
    ]:
        assert told(await support.hears(request, address))[2] == {"order": ONE, "address": address}
    for answer in ["I'm at 5 High Street, Ely", "We moved to 5 High Street, Ely last week"]:
        assert told(await support.hears(request, answer))[2]["address"] == "5 High Street, Ely"


async def test_the_next_message_changes_the_subject(support):
    choice = await support.hears("I want a refund", f"Actually, where is order {ONE}?")
    assert told(choice) == ("act", "query_order", {"order": ONE})
    choice = await support.hears(f"Change the address of {ONE}", "Wait, let me talk to a person")
    assert told(choice)[:2] == ("act", "transfer_human")


async def test_the_next_message_calls_it_off(support):
    messages = ["no", "never mind", "don't refund it", "I'll keep it", f"It's {ONE}, but don't refund it yet"]
    assert await outcomes(support, messages, "I want a refund") == dict.fromkeys(messages, "declined")


async def test_a_message_that_is_no_answer_is_asked_again(support):
    messages = ["hold on, let me look", "I don't know", "one moment", ""]
    messages += ["hmm let me think", "OK, one second", "ok", "Um..."]
    for request in ["I want a refund", f"Change the address of {ONE}"]:
        assert await outcomes(support, messages, request) == dict.fromkeys(messages, "ask")


@pytest.mark.parametrize(
    ("message", "address"),
    [
        (f"Send {ONE} to 4 St. Mary's Rd., Ely, please", "4 St. Mary's Rd., Ely"),
        (f"Change the address to Flat 2, 80 King Street for order {ONE}", "Flat 2, 80 King Street"),
        (f"Ship {ONE} to 7 Elm Way, York, not to 9 Oak Road, Hull", "7 Elm Way, York"),
    ],
)
async def test_an_address_is_found_in_the_request(support, message, address):
    assert told(await support.hears(message)) == ("act", "modify_address", {"order": ONE, "address": address})


async def test_each_fallback_has_its_reason(support):
    assert (await support.hears("Who wrote Hamlet?")).fallback_reason == pb.FALLBACK_REASON_OFF_TOPIC
    gone = await support.hears("Refund it", unavailable=frozenset({"initiate_refund"}))
    assert (gone.action, gone.fallback_reason) == ("transfer_human", pb.FALLBACK_REASON_UNKNOWN_ACTION)
    support.space = ACTION_SPACE.model_copy(update={"threshold": 1})
    unsure = await support.hears("Where is my order?")
    assert (unsure.picked, unsure.fallback_reason) == ("query_order", pb.FALLBACK_REASON_LOW_CONFIDENCE)
