"""What counts as a yes, and as a no, to "Shall I go ahead?"."""

import pytest

from pilothouse import Action, ActionSpace, Parameter
from pilothouse_runner.agents.decision.understanding.yes_no import is_no, is_yes

ACTIONS = {"book": Action(description="Book a room"), "cancel": Action(description="Cancel a booking")}
HOTEL = ActionSpace(actions=ACTIONS)


def reading(text, action="book", space=HOTEL, **values):
    return "no" if is_no(space, action, text) else "yes" if is_yes(space, action, text, values) else "unclear"


@pytest.mark.parametrize(
    ("meant", "texts"),
    [
        (
            "yes",
            "yes|Y|YES!|Yes, please.|yep thanks|ok|Sure, go ahead|That\u2019s right, thank you|👍🏽|yes :)"
            "|book it|go ahead and book it|Yes, book the room|Perfect, do it|yes\nyes|\uff59\uff45\uff53"
            "|Yes, go ahead and book it|yes that works for me|Sounds great, thank you so much!|Yes I do"
            "|Yes, that would be great|That looks correct, please go ahead|Yes, you can book it for me",
        ),
        ("no", "no|No thanks.|nope|don't|Oh, no, sorry|not now|cancel|stop it|absolutely not|👎"),
        (
            "unclear",
            "| |.|yes?|¿yes|yes but 3 nights|yes if it is free|ok what does it cost|yeah right|oh sure|"
            'yes…|sure, whatever|great|yes 🙄|yes /s|"yes"|yeah no|yes, no|not sure|ok thanks|thanks|please|'
            "sure...|yesterday|yes, cancel it|yes and|I said yes to that before|maybe|wait|no problem|sí|"
            "that would be great|you can|yes I would if I could|sounds good but|I do not|fine|" + "yes " * 60,
        ),
    ],
    ids=["yes", "no", "unclear"],
)
def test_a_reply_is_plain_only_if_it_has_nothing_else(meant, texts):
    assert {text: reading(text) for text in texts.split("|")} == dict.fromkeys(texts.split("|"), meant)


def test_cancel_alone_is_neither_where_the_action_cancels():
    texts = ["cancel", "cancel it", "ok cancel it", "yes, cancel it", "cancel my booking", "no", "book it"]
    meant = ["unclear", "unclear", "unclear", "yes", "yes", "no", "unclear"]
    assert [reading(text, "cancel") for text in texts] == meant


def test_a_yes_may_repeat_the_question_but_nothing_else():
    code = Parameter(pattern=r"H-\d+")
    actions = {
        "cancel": Action(description="Cancel a room booking", parameters={"code": code}),
        "merge": Action(description="Merge a booking", parameters={"code": code, "into": code}),
        "drop": Action(description="Remove an order item"),
        "address": Action(
            description="Change the delivery address of an order",
            confirm="Shall I send it?",
            handler="send",
            reply="Sent.",
        ),
    }
    meant = {
        ("cancel", "Yes, cancel my booking"): "yes",
        ("cancel", "Yes please, cancel booking H-1"): "yes",
        ("cancel", "yes, H-1"): "yes",
        ("cancel", "yes, cancel H-12"): "unclear",
        ("cancel", "yes, cancel H-1 and H-2"): "unclear",
        ("cancel", "H-1"): "unclear",
        ("cancel", "no, cancel H-1"): "unclear",
        ("merge", "yes, merge H-2"): "unclear",
        ("drop", "yes, remove the item"): "yes",
        ("drop", "yes, remove the order"): "unclear",
        ("address", "Yes, send it"): "yes",
        ("address", "Yes, change the address"): "yes",
        ("address", "Yes, send it back"): "unclear",
    }
    space = ActionSpace(actions=actions)
    assert {(name, text): reading(text, name, space, code="H-1", into="H-2") for name, text in meant} == meant


def test_an_agent_has_its_own_words_too():
    space = ActionSpace(actions=ACTIONS, yes=["Sí", "de acuerdo", "好的", "确认"], no=["mejor no", "不要"])
    meant = {
        "yes": ["¡SÍ, de acuerdo!", "si\u0301", "好的确认。", "好的\uff0c确认\uff01", "yes"],
        "no": ["Mejor no.", "不要", "no"],
        "unclear": ["¿sí?", "sí pero 3 noches", "好的吗", "好的\uff1f", "好的。。。", "不确认"],
    }
    for verdict, texts in meant.items():
        assert [reading(text, space=space) for text in texts] == [verdict] * len(texts)
