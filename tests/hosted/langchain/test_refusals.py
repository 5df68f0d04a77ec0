"""What cannot be kept stops the start, by name."""

import inspect
import random

import pytest
from langchain.agents import create_agent, middleware
from langchain.messages import HumanMessage
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from pilothouse._hosted.langchain import LangChainAgent
from pilothouse._hosted.langchain.history import History, edits
from pilothouse._hosted.langchain.parts import parts_of

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = ChatOpenAI(model="scripted", api_key="test-key")


@tool
def confirm() -> str:
    """Asks first."""
    return interrupt("Sure?")


@middleware.before_model
def pause(state, runtime):
    interrupt("Go on?")


def arbitrary(*names):
    builder = StateGraph(MessagesState)
    builder.add_sequence([(name, lambda state: None) for name in names])
    return builder.add_edge(START, names[0])


def with_middleware(each):
    return create_agent(MODEL, middleware=[each])


def mask(scope):
    raise NotImplementedError


class Stricter(middleware.HumanInTheLoopMiddleware):
    def after_model(self, state, runtime):
        raise NotImplementedError


REFUSED = {
    r"Stricter\.after_model": lambda: with_middleware(Stricter({"refund": True})),
    r"\(triage, pay\)": lambda: arbitrary("triage", "pay").compile(),
    r"\(model, tools\)": lambda: arbitrary("model", "tools").compile(),
    r"\(triage\)": lambda: arbitrary("triage"),
    r"\(audit\)": lambda: create_agent(MODEL).builder.add_node("audit", lambda state: None).compile(),
    "interrupt_after": lambda: create_agent(MODEL, interrupt_after=["model"]),
    "interrupt_before": lambda: create_agent(MODEL, interrupt_before=["model"]),
    "transformer mask": lambda: create_agent(MODEL, transformers=[mask]),
    "tool confirm calls interrupt": lambda: create_agent(MODEL, [confirm]),
    r"pause\.before_model calls interrupt": lambda: with_middleware(pause),
    "provider's tool mcp": lambda: create_agent(MODEL, [{"type": "web_search"}, {"type": "mcp"}]),
    "use_previous_response_id": lambda: create_agent(
        MODEL.model_copy(update={"use_previous_response_id": True})
    ),
    "ShellToolMiddleware": lambda: with_middleware(middleware.ShellToolMiddleware()),
    "dispatch": lambda: with_middleware(middleware.ToolSearchMiddleware(loading="dispatch")),
    "fallback_on": lambda: with_middleware(middleware.ModelFallbackMiddleware(MODEL, fallback_on=(OSError,))),
    '"approve" for ask_user': lambda: with_middleware(
        middleware.HumanInTheLoopMiddleware({"ask_user": {"allowed_decisions": ["respond"]}})
    ),
}


@pytest.mark.parametrize("named", REFUSED)
def test_it_is_refused_by_name(named):
    graph = REFUSED[named]()
    with pytest.raises(ValueError, match=f"{named}.*; "):
        LangChainAgent(graph)


def test_a_graph_of_another_layout_stops_the_start():
    graph = create_agent(MODEL)
    graph.builder.nodes["model"].runnable.afunc = lambda state: None
    with pytest.raises(ValueError, match=r"langchain 1.* cannot be hosted.*install langchain 1.7"):
        LangChainAgent(graph)


@pytest.mark.parametrize("count", range(5))
def test_wrappers_are_found_in_their_order(count):
    def wrap(self, request, handler):
        return handler(request)

    hooks = {"wrap_model_call": wrap, "wrap_tool_call": wrap}
    given = [type(f"M{number}", (middleware.AgentMiddleware,), hooks)() for number in range(count)]
    parts = parts_of(create_agent(MODEL, middleware=given))
    assert parts.model_wrappers == parts.tool_wrappers == given


def test_the_guide_covers_every_argument_and_built_in_middleware(pytestconfig):
    """So that what a new version of LangChain adds is either kept or refused on purpose."""
    guide = (pytestconfig.rootpath / "docs/guides/langchain.md").read_text()
    classes = inspect.getmembers(middleware, inspect.isclass)
    names = [name for name, each in classes if middleware.AgentMiddleware in each.__mro__[1:]]
    assert [
        name for name in (*names, *inspect.signature(create_agent).parameters) if f"`{name}" not in guide
    ] == []


def test_any_change_to_the_messages_is_made_again_from_its_edits():
    chance = random.Random(1)
    for _ in range(300):
        before, after = (
            [
                HumanMessage(chance.choice("ab"), id=each)
                for each in chance.sample("stuvwxyz", chance.randrange(8))
            ]
            for _ in range(2)
        )
        history = History({each.id: each for each in before})
        history._edit(edits(before, after))
        assert list(history.messages.values()) == after


def test_a_providers_tool_in_an_extra_body_is_refused():
    model = MODEL.model_copy(update={"extra_body": {"tools": [{"type": "mcp"}]}})
    with pytest.raises(ValueError, match="`extra_body` sets 'tools'"):
        LangChainAgent(create_agent(model))
