"""An agent of each framework, with the script in place of its own model."""

from unittest.mock import Mock

import pytest

from pilothouse import ToolError, hosted
from pilothouse.testing import call, failure, reply
from tests.hosted.shops import FRAMEWORKS, INSTRUCTIONS, MODEL, Shop, make_deps

pytestmark = pytest.mark.slow


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture(params=FRAMEWORKS)
def agent(request, shop, model):
    yield hosted(FRAMEWORKS[request.param](shop, model.url), deps=make_deps, ask=["refund"])
    assert model.requests == []


def test_a_refund_is_approved_and_paid_once_through_a_crash(harness, agent, shop):
    h = harness(agent, [failure(), reply("One moment.", call("refund", euros=20)), "Done."])
    h.run("Refund me.", user="ann")
    h.assert_not_called("refund")
    h.crash_after_effect("refund")
    h.approve()

    assert h.reconcile("Refunded.").answer == "Done."
    h.assert_called_once("refund", euros=20)
    assert shop.refunds == [("ann", 20)]
    sent = h.requests[0]
    assert (sent.model, sent.system, [tool.name for tool in sent.tools]) == (
        MODEL,
        INSTRUCTIONS,
        ["lookup", "refund"],
    )


def test_its_tools_are_replaced_and_keep_their_validation(harness, agent, shop):
    pay = Mock(return_value={"paid": True})
    script = [call("lookup", order="1"), call("refund", euros="many"), call("refund", euros=20), "Done."]
    h = harness(agent, script, replace={"lookup": ToolError("Gone."), "refund": pay})
    h.run("Refund me.")

    assert h.approve().answer == "Done."
    assert [(each.runs, each.status) for each in h.calls] == [
        (1, "error"),
        (0, "invalid_arguments"),
        (1, "ok"),
    ]
    assert h.requests[-1].messages[-1].result.text == '{"paid": true}'
    assert shop.refunds == []
    pay.assert_called_once_with(euros=20)
