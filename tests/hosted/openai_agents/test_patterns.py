"""Patterns from the SDK's manual. Each runs natively, hosted, and hosted with a kill at every commit."""

from dataclasses import dataclass

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, RunContextWrapper, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from agents.extensions.handoff_prompt import prompt_with_handoff_instructions
from pydantic import BaseModel

import pilothouse
from tests.hosted.harness import Pattern, assert_agrees_and_survives
from tests.hosted.openai_agents.support import natively
from tests.support.model_server import Thought, call, say

pytestmark = pytest.mark.slow


def pattern(agent, prompts, replies, effects, context=lambda: None):
    async def native(prompts):
        active, history, given = agent, [], context()
        for prompt in prompts:
            run = await natively(active, [*history, {"content": prompt, "role": "user"}], context=given)
            while run.interruptions:
                state = run.to_state()
                for each in run.interruptions:
                    state.approve(each)
                run = await natively(active, state)
            active, history = run.last_agent, run.to_input_list()
        return run.final_output

    return Pattern(
        pilothouse.hosted(agent, deps=lambda session: context()), native, prompts, replies, effects
    )


async def test_human_in_the_loop(model, responses):
    cancelled = []

    @function_tool(needs_approval=True)
    async def cancel_order(order: int) -> str:
        """Cancels an order."""
        cancelled.append(order)
        return f"Order {order} is cancelled."

    agent = Agent("Orders", instructions="Help with orders.", model=responses, tools=[cancel_order])
    replies = [say(Thought("They want 7 gone."), call("cancel_order", {"order": 7})), say("It is cancelled.")]
    await assert_agrees_and_survives(model, pattern(agent, ["Cancel order 7."], replies, cancelled))


@dataclass
class Booking:
    seat: str = "9C"


async def test_customer_service_with_handoffs_and_context(model, chat):
    moves = []

    @function_tool
    def change_seat(context: RunContextWrapper[Booking], seat: str) -> str:
        """Moves the passenger."""
        moves.append(seat)
        return f"Moved from {context.context.seat} to {seat}."

    def instructions(context, agent):
        return prompt_with_handoff_instructions(f"Change seats. They have {context.context.seat}.")

    seats = Agent("Seats", handoff_description="Seating.", instructions=instructions, model=chat)
    triage = Agent("Triage", instructions="Route the passenger.", model=chat, handoffs=[seats])
    seats.tools, seats.handoffs = [change_seat], [triage]
    replies = [
        say(call("transfer_to_seats", {})),
        say("Which seat?"),
        say(call("change_seat", {"seat": "4A"})),
        say("You are in 4A."),
    ]
    await assert_agrees_and_survives(model, pattern(triage, ["A new seat.", "4A"], replies, moves, Booking))


class Escalation(BaseModel):
    reason: str


async def test_a_handoff_with_input_and_a_filter(model, chat):
    paged = []

    async def page(context, escalation: Escalation):
        paged.append(escalation.reason)

    manager = Agent("Manager", instructions="Apologise.", model=chat)
    escalate = handoff(manager, on_handoff=page, input_type=Escalation, input_filter=remove_all_tools)
    agent = Agent("Desk", instructions="Escalate complaints.", model=chat, handoffs=[escalate])
    replies = [say(call("transfer_to_manager", {"reason": "late"})), say("I am sorry.")]
    await assert_agrees_and_survives(model, pattern(agent, ["It is late again!"], replies, paged))


class Ticket(BaseModel):
    number: int
    summary: str


async def test_guardrails_around_a_typed_output(model, chat):
    filed = []

    @agents.input_guardrail
    async def on_topic(context, agent, given):
        return GuardrailFunctionOutput(None, tripwire_triggered="homework" in str(given))

    @agents.output_guardrail
    async def no_numbers(context, agent, ticket: Ticket):
        return GuardrailFunctionOutput(None, tripwire_triggered="555" in ticket.summary)

    @function_tool
    def file_ticket(summary: str) -> int:
        """Opens a ticket."""
        filed.append(summary)
        return 12

    agent = Agent("Desk", model=chat, tools=[file_ticket], output_type=Ticket)
    agent.input_guardrails, agent.output_guardrails = [on_topic], [no_numbers]
    replies = [
        say(call("file_ticket", {"summary": "No sound"})),
        say('{"number": 12, "summary": "No sound"}'),
    ]
    await assert_agrees_and_survives(model, pattern(agent, ["There is no sound."], replies, filed))


async def test_forcing_a_tool_and_stopping_at_its_result(model, chat):
    booked = []

    @function_tool
    def book(day: str) -> str:
        """Books a table."""
        booked.append(day)
        return f"Booked for {day}."

    settings = agents.ModelSettings(tool_choice="required")
    agent = Agent("Host", model=chat, tools=[book], model_settings=settings)
    agent.tool_use_behavior = "stop_on_first_tool"
    replies = [say(call("book", {"day": "Friday"}))]
    await assert_agrees_and_survives(model, pattern(agent, ["A table on Friday."], replies, booked))


async def test_agents_as_tools(model, chat):
    translated = []

    async def note(run):
        translated.append(run.final_output)
        return run.final_output

    french = Agent("French", instructions="Translate to French.", model=chat)
    # With `on_stream` the inner run streams, as the scripted model does.
    tool = french.as_tool(
        "to_french", "Translates.", custom_output_extractor=note, on_stream=lambda event: None
    )
    agent = Agent("Lead", instructions="Use your translators.", model=chat, tools=[tool])
    replies = [say(call("to_french", {"input": "Hello"})), say("Bonjour"), say("In French: Bonjour")]
    await assert_agrees_and_survives(model, pattern(agent, ["Say hello in French."], replies, translated))
