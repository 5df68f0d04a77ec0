"""The commands that look at sessions, tools and webhook deliveries. They never run a turn."""

import asyncio
import contextlib
import dataclasses
import itertools
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from typer import Argument, Option

from pilothouse._cli import next_steps
from pilothouse._cli.connection import OpenSession, connect, existing_session, is_empty
from pilothouse._cli.exits import Exit
from pilothouse._cli.inputs import json_object
from pilothouse._cli.options import (
    AsEvents,
    AsJson,
    OnlyAgent,
    OnlyUser,
    SessionName,
    Target,
    TurnId,
    Until,
    parse_time,
)
from pilothouse._cli.render import describe, listings
from pilothouse._cli.render.output import Output, brief
from pilothouse._log.events import FINAL, HELD, readable
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import webhooks_pb2

if TYPE_CHECKING:
    from pilothouse._cli.explain import Explanation, Finding

T = TypeVar("T")
After = Annotated[int, Option(metavar="SEQ", min=0, max=2**32 - 1, help="Only the events after this number.")]
Limit = Annotated[int, Option(metavar="N", min=0, help="List at most this many; 0 lists all.")]


_Status = Literal[
    "queued", "running", "suspended", "interrupted", "failed", "completed", "cancelled", "rejected"
]


@dataclasses.dataclass(frozen=True)
class SessionFilters:
    text: Annotated[
        str, Option(metavar="WORDS", help="Only conversations with all these words.", show_default=False)
    ] = ""
    user: OnlyUser = None
    agent: OnlyAgent = ""
    status: Annotated[_Status | None, Option(help="Only those whose latest turn has this status.")] = None
    since: Annotated[
        str,
        Option(
            metavar="WHEN",
            help="Only those last active since then: an age such as 12h or 7d, or an ISO date.",
            show_default=False,
        ),
    ] = ""
    until: Until = ""
    metadata: Annotated[
        str | None, Option(metavar="JSON|FILE", help="Only those whose metadata has these values.")
    ] = None

    def read(self) -> dict[str, Any]:
        """The arguments of `list_sessions`."""
        return dataclasses.asdict(self) | {
            "since": parse_time(self.since),
            "until": parse_time(self.until, "--until"),
            "metadata": None if self.metadata is None else json_object("--metadata", self.metadata),
        }


async def sessions(
    target: Target, wanted: SessionFilters, limit: Limit = 50, as_json: AsJson = False
) -> None:
    """List or search sessions, the most recently active first."""
    out, filters = Output(), wanted.read()
    found: list[api.Session] = []
    if not is_empty(target):
        async with connect(target) as deployment:
            found = await newest(out, deployment.client.list_sessions(**filters), limit)
    if as_json:
        out.json(readable(api.ListSessionsResponse(sessions=found)))
    elif found:
        listings.write_sessions(out, found)
    elif any(filters.values()):
        out.notice("No session matches.")
    else:
        out.notice("There are no sessions yet. `pilothouse run` and `pilothouse chat` start one.")


async def newest(
    out: Output, listing: AsyncGenerator[T], limit: int, doing: str = "Listing", does: str = "lists"
) -> list[T]:
    found: list[T] = []
    async with contextlib.aclosing(listing):
        async for item in listing:
            if limit and len(found) == limit:
                out.notice(f"{doing} the newest {limit}; --limit 0 {does} all.")
                break
            found.append(item)
    return found


async def waiting(target: Target, as_json: AsJson = False) -> None:
    """List the turns that need a person, oldest first, with the commands that continue them."""
    out = Output()
    found: list[api.Waiting] = []
    if not is_empty(target):
        async with connect(target) as deployment:
            found = [item async for item in deployment.client.list_waiting()]
            for item in [] if as_json else found:
                await _write_waiting(out, OpenSession(target, deployment, item.session), item)
    if as_json:
        out.json(readable(api.ListWaitingResponse(waiting=found)))
    elif not found:
        out.notice("Nothing is waiting for an answer or a decision.")


async def _write_waiting(out: Output, session: OpenSession, item: api.Waiting) -> None:
    # A restore's hold comes first, since no approval is taken before the resume.
    only_asks = item.actions and item.turn.source != ev.STOP_SOURCE_RESTORE
    standing = "the turn waits for an answer" if only_asks else describe.ending(item.turn)
    if item.actions and all(action.background for action in item.actions):
        only_asks = item.turn.status not in HELD
        standing = "a parked call waits for an answer" if only_asks else describe.ending(item.turn)
    out.line(f"{brief(session.label, 200)}: {brief(standing, 400)}", "bold")
    for command in [] if only_asks else await next_steps.commands(session, item.turn):
        out.line(f"  {command}")
    for action in item.actions:
        out.line(await next_steps.action_and_answers(session, action))
    out.line()


async def transcript(target: Target, name: SessionName, as_json: AsJson = False) -> None:
    """Print the conversation."""
    out = Output()
    async with existing_session(target, name) as session:
        taken = await session.client.snapshot(session.id)
    if as_json:
        out.json(readable(api.GetTranscriptResponse(entries=taken.entries, watermark=taken.watermark)))
        return
    for entry in taken.entries:
        listings.write_entry(out.line, entry)
    if taken.session.HasField("wait"):
        out.notice(describe.wait(taken.session.wait), "yellow")


async def pending(target: Target, name: SessionName, as_json: AsJson = False) -> None:
    """List a session's calls that wait for an answer, with the commands that answer them."""
    out = Output()
    async with existing_session(target, name) as session:
        actions = await session.client.pending(session.id)
        questions = [await next_steps.action_and_answers(session, action) for action in actions]
    if as_json:
        out.json(readable(api.ListPendingResponse(actions=actions)))
    elif actions:
        out.line("\n".join(questions))
    else:
        out.notice("Nothing is pending.")


async def children(target: Target, name: SessionName, as_json: AsJson = False) -> None:
    """List the sessions of a session's subagents, at every depth."""
    async with existing_session(target, name) as session:
        found = await session.descendants()
    if as_json:
        Output().json(readable(api.ListSessionsResponse(sessions=found)))
    else:
        listings.write_children(Output(), found)


async def explain(target: Target, name: SessionName, turn: TurnId = "", as_json: AsJson = False) -> None:
    """Explain where a turn stopped, why, and what to do next.

    Each finding ends with the number of the event that shows it, which you can look up with `log`.
    """
    from pilothouse._cli.explain import explain as explain_turn

    out = Output()
    async with existing_session(target, name) as session:
        found = await session.client.get_turn(session.id, session.turn_id(turn))
        events = await session.client.turn_events(session.id, found.turn_id)
        explanation = explain_turn(events, found.turn_id)
        actions = [] if found.status in FINAL else await session.client.pending(session.id)
        answers = [command for action in actions for command in next_steps.answer_commands(session, action)]
        moves = await next_steps.commands(session, found)
        commands = moves + answers if found.source == ev.STOP_SOURCE_RESTORE else answers + moves
    if as_json:
        out.json({**dataclasses.asdict(explanation, dict_factory=_in_camel_case), "commands": commands})
        return
    _write_explanation(out, explanation)
    for command in commands:
        out.line(f"  {command}")


def _write_explanation(out: Output, explanation: "Explanation") -> None:
    def write_findings(findings: Iterable["Finding"], indent: str) -> None:
        for finding in findings:
            evidence = f"  [seq {finding.seq}]" if finding.seq else ""
            out.line(f"{indent + finding.question:<36} {brief(finding.answer, 400)}{evidence}")

    out.line(f"Turn {explanation.turn_id}: {explanation.status}", "bold")
    write_findings(explanation.findings, "  ")
    for step in explanation.steps:
        out.line(f"Step {step.step}", "bold")
        write_findings(step.findings, "  ")
        for call in step.calls:
            out.line(f"  Call {brief(call.tool)} ({call.call_id})", "cyan")
            write_findings(call.findings, "    ")
    out.line()
    out.line(describe.sentence(explanation.stopped))
    out.line(f"Way out: {explanation.way_out}.", "bold")


def _in_camel_case(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {re.sub("_(.)", lambda found: found[1].upper(), name): value for name, value in fields}


async def snapshot(target: Target, name: SessionName, as_json: AsJson = False) -> None:
    """Print a session's state, conversation and pending calls, all as of the same moment."""
    out = Output()
    async with existing_session(target, name) as session:
        taken = await session.client.snapshot(session.id)
        questions = [await next_steps.action_and_answers(session, action) for action in taken.actions]
    if as_json:
        out.json(readable(taken))
        return
    out.line(listings.session_summary(taken.session) + "\n")
    for entry in taken.entries:
        listings.write_entry(out.line, entry)
    for question in questions:
        out.line(question)


async def log(
    target: Target,
    name: SessionName,
    after: After = 0,
    requests: Annotated[
        bool, Option("--requests", help="Print each request to a model instead, rebuilt from the events.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, one event or request a line.")] = False,
) -> None:
    """Print a session's events."""
    out = Output()
    async with existing_session(target, name) as session:
        events = await session.client.events(session.id, 0 if requests else after)
    if requests:
        _write_requests(out, events, after, as_json)
        return
    for event in events:
        _write_event(out, event, as_json)


async def watch(target: Target, name: SessionName, after: After = 0, as_json: AsEvents = False) -> None:
    """Print a session's events as they happen, until Ctrl-C.

    Without --server nothing is running, so it prints the stored events and exits.
    """
    out = Output()
    async with existing_session(target, name) as session:
        if session.is_embedded:
            for event in await session.client.events(session.id, after):
                _write_event(out, event, as_json)
            out.notice(
                "Nothing is running here, so that is all. Pass --server to watch a running deployment."
            )
            return
        with contextlib.suppress(asyncio.CancelledError):
            async with contextlib.aclosing(session.client.watch(session.id, after)) as events:
                async for event in events:
                    _write_event(out, event, as_json)


def _write_event(out: Output, event: ev.Event, as_json: bool) -> None:
    if as_json:
        out.json(readable(event))
    else:
        out.line(listings.event_line(event))


def _write_requests(out: Output, events: Sequence[ev.Event], after: int, as_json: bool) -> None:
    from pilothouse._log.requests import model_requests, request_document

    earlier = sum(1 for _ in model_requests(events[:after]))
    for logged in itertools.islice(model_requests(events), earlier, None):
        out.json(request_document(logged), indent=None if as_json else 2)


async def wait(
    target: Target,
    name: SessionName,
    turn: TurnId = "",
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="Stop waiting after this long. The turn goes on.")
    ] = None,
    until_final: Annotated[
        bool, Option("--until-final", help="Keep waiting while the turn is suspended, interrupted or failed.")
    ] = False,
    goal: Annotated[bool, Option("--goal", help="Wait for the session's goal instead of one turn.")] = False,
    as_json: AsJson = False,
) -> Exit:
    """Wait until a turn stops, print its answer, and exit as `run` does.

    Without --server nothing is running, so it reports what is stored and exits.
    """
    out = Output()
    async with existing_session(target, name) as session:
        # Without a server nothing runs while this command has the data folder.
        seconds = 0 if session.is_embedded else timeout
        if goal:
            pursued = await session.client.wait_for_goal(session.id, timeout=seconds, until_final=until_final)
            if as_json:
                out.json(readable(pursued))
            else:
                out.line(describe.goal(pursued))
            return await next_steps.report_goal(session, out)
        found = await session.client.wait(
            session.id, session.turn_id(turn), timeout=seconds, until_final=until_final
        )
        if as_json:
            out.json({**readable(api.AwaitResponse(turn=found)), "done": found.status in FINAL})
        else:
            out.stream(found.answer)
            out.end_line()
            if found.answer and found.answer_cut:
                out.notice(describe.cut(found.answer_cut), "yellow")
        return await next_steps.report(session, out, found)


async def tools(
    target: Target,
    agent: Annotated[
        str, Option(metavar="NAME", help="The agent.", show_default="the first in the config")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """List an agent's tools with their policy, and the state of its MCP servers.

    Without --server, it starts those MCP servers to ask them.
    """
    # The tools are loaded, but no turn is begun.
    async with connect(target, run_turns=True, read_only=True) as deployment:
        inventory = await deployment.client.agent_tools(agent)
    if as_json:
        Output().json(readable(inventory))
    else:
        listings.write_tools(Output(), inventory)


async def deliveries(
    target: Target,
    name: Annotated[
        str, Option("--session", metavar="NAME", help="Only this session's deliveries.", show_default=False)
    ] = "",
    status: Annotated[
        Literal["pending", "delivered", "failed"] | None, Option(help="Only deliveries with this status.")
    ] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List webhook deliveries, sent or still pending, newest first."""
    out = Output()
    found: list[webhooks_pb2.Delivery] = []
    wanted = webhooks_pb2.DeliveryStatus.Value(f"DELIVERY_STATUS_{(status or 'unspecified').upper()}")
    if not is_empty(target):
        async with connect(target) as deployment:
            client = deployment.client
            session_id = name and (await client.get_session(name)).session_id
            found = await newest(out, client.list_deliveries(session_id=session_id, status=wanted), limit)
    if as_json:
        out.json({"deliveries": [readable(each) for each in found]})
    else:
        listings.write_deliveries(out, found)


async def redeliver(
    target: Target,
    delivery_id: Annotated[str, Argument(metavar="DELIVERY", help="Its id, as `deliveries` lists it.")],
    as_json: AsJson = False,
) -> None:
    """Send a delivery to its webhook again, under the same id."""
    async with connect(target) as deployment:
        delivery = await deployment.client.redeliver(delivery_id)
    if as_json:
        Output().json(readable(delivery))
    else:
        Output().notice(
            f"{delivery_id} goes to {delivery.webhook} again. `pilothouse deliveries` shows how it fares."
        )
