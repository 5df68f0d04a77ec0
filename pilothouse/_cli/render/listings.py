"""Prints stored things for a person: transcripts, events, sessions, queues, tools and deliveries."""

import datetime
from collections.abc import Callable, Iterable, Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._cli.render import describe
from pilothouse._cli.render.output import Output, brief, json_text
from pilothouse._log.events import awaited, enum_word, event_type, readable
from pilothouse._log.timers import trigger_name
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2, webhooks_pb2
from pilothouse.v1 import session_pb2 as api

Write = Callable[[str, str], None]
_INPUT_MARKS = {ev.INPUT_KIND_REQUEST: ">", ev.INPUT_KIND_STEER: "steer>", ev.INPUT_KIND_INJECT: "inject>"}
_INPUT_NOTES = {
    api.INPUT_STATE_ACCEPTED: " (not applied yet)",
    api.INPUT_STATE_DISCARDED: " (discarded)",
    api.INPUT_STATE_REPLACED: " (replaced by an edit)",
}
_ANSWER_NOTES = {
    api.ANSWER_STATE_STREAMING: "(still being written)",
    api.ANSWER_STATE_PARTIAL: "(stopped here)",
}


def write_entry(write: Write, entry: api.Entry) -> None:
    match entry.WhichOneof("item"):
        case "input":
            given = entry.input.input
            write(
                f"{_mark(given)} {describe.input_text(given)}{_INPUT_NOTES.get(entry.input.state, '')}",
                "bold",
            )
        case "answer":
            if entry.answer.text:
                write(entry.answer.text.rstrip("\n"), "")
            if entry.answer.state in _ANSWER_NOTES:
                write(_ANSWER_NOTES[entry.answer.state], "dim")
            if entry.answer.cut:
                write(describe.cut(entry.answer.cut), "yellow")
        case "call":
            write(describe.call(entry.call.call), "cyan")
            if (approval := entry.call.approval).decided_by:
                verb = "approved" if approval.outcome == ev.APPROVAL_OUTCOME_ALLOWED else "denied"
                write(f"  ({verb} by {describe.decider(approval)}{describe.edit(approval)})", "dim")
            if entry.call.child_session_id:
                write(f"  (in the child {entry.call.child_session_id})", "dim")
            if entry.call.HasField("result"):
                write(describe.result(entry.call.call.name, entry.call.result), "dim")
        case "hold" if entry.hold.status != ev.TURN_STATUS_SUSPENDED:
            write(describe.sentence(describe.ending(entry.hold)), "yellow")
        case "end":
            if entry.end.status != ev.TURN_STATUS_COMPLETED:
                write(describe.sentence(describe.ending(entry.end)), "yellow")
            write("", "")
        case "compaction":
            write(describe.compaction(entry.compaction), "dim")
        case "fallback":
            write(describe.fallback(entry.fallback), "yellow")
        case "goal_set":
            write(describe.goal_set(entry.goal_set), "bold")
        case "goal_end":
            write(describe.goal_status(entry.goal_end), "bold")
        case "timer_set":
            write(timer_set(entry.timer_set), "dim")
        case "timer_end":
            write(timer_cancelled(entry.timer_end), "dim")
        case "budget":
            write(f"Budget: {describe.limits(entry.budget) or 'that of the agent'}", "dim")
        case "copied":
            write(describe.sentence(f"{_origin(entry.copied)} up to here"), "dim")


def due(time: Timestamp) -> str:
    return f"{local_time(time):%Y-%m-%d %H:%M:%S %Z}"


def timer_set(timer: ev.TimerSet) -> str:
    trigger, text = timer.input.trigger, brief(describe.input_text(timer.input))
    return f"A {trigger_name(trigger)} is set for {due(trigger.due_time)}: {text}"


def timer_cancelled(end: ev.TimerEnd) -> str:
    return f"The timer for {due(end.due_time)} was cancelled" + (
        f": {brief(end.reason)}" if end.reason else "."
    )


def write_timers(out: Output, timers: Iterable[api.Timer]) -> None:
    rows = [
        (
            each.timer_id,
            each.session_id,
            due(each.due_time),
            "agent" if each.by_agent else "user" if each.from_user else "application",
            brief(each.text, 60),
        )
        for each in timers
    ]
    if rows:
        out.table(("TIMER", "SESSION", "DUE", "SET BY", "TEXT"), rows, unwrapped=2, fold=True)
    else:
        out.notice("No timer is waiting.")


def _mark(given: ev.Input) -> str:
    if given.HasField("trigger"):
        return f"{brief(trigger_name(given.trigger))}>"
    if given.HasField("approval"):
        return "approval>"
    if given.goal_round:
        return f"round {given.goal_round}>"
    return "compact>" if given.compacts else _INPUT_MARKS[given.kind]


def _origin(copied: ev.SessionCopied) -> str:
    return f"{'imported' if copied.imported else 'forked'} from {brief(copied.source_session_id)}"


def event_line(event: ev.Event) -> str:
    kind = event.WhichOneof("body")
    body = readable(event)[event.DESCRIPTOR.fields_by_name[kind].json_name] if kind else {}
    if kind == "turn_start":
        body = {"turnId": event.turn_id, **body}
    time = local_time(event.time).time().isoformat("milliseconds")
    detail = brief(json_text(body), 200) if body else ""
    return f"{event.seq:>4}  {time}  {event_type(event):<17}  {detail}".rstrip()


def session_summary(session: api.Session) -> str:
    turn = f"{session.turn_id}, {describe.status(session.turn_status)}" if session.turn_id else "none"
    facts = {
        "Session": f"{session.session_id} {session.name}".strip(),
        "Agent": session.agent,
        "User": session.user,
        "Metadata": brief(session.metadata.decode(), 1000),
        "Phase": enum_word(api.Phase, session.phase),
        "Turn": turn,
        "Waits": brief(awaited(session.wait), 1000) if session.HasField("wait") else "",
        "Wakes": f"{local_time(session.wake_time):%Y-%m-%d %H:%M:%S}"
        if session.HasField("wake_time")
        else "",
        "Queued": ", ".join(session.queued_turn_ids) or "none",
        "Timers": f"{session.timers}, the first at {due(session.next_timer_time)}" if session.timers else "",
        "Tokens": f"{session.usage.input_tokens} in, {session.usage.output_tokens} out"
        + (", partly estimated" if session.usage.estimated else ""),
        "Spent": describe.spending(session.spent) if session.spent.steps else "",
        "Budget": describe.limits(session.budget),
        "Goal": f"{brief(session.goal.objective)} ({enum_word(ev.GoalStatus, session.goal.status)})"
        if session.goal.status
        else "",
        "Parent": session.parent.session_id,
        "Children": ", ".join(child.session_id for child in session.children),
        "Origin": _origin(session.copied) if session.HasField("copied") else "",
        "Watermark": str(session.last_seq),
    }
    return "\n".join(f"{label:<10} {fact}" for label, fact in facts.items() if fact)


def write_sessions(out: Output, sessions: Sequence[api.Session]) -> None:
    has_users = any(session.user for session in sessions)
    rows = [
        (
            brief(session.name, 200) or session.session_id,
            *[brief(session.user, 40)] * has_users,
            _status(session),
            f"{local_time(session.update_time):%m-%d %H:%M}",
            brief(session.match.text, 120) or brief(session.preview, 60),
        )
        for session in sessions
    ]
    headings = ("SESSION", *["USER"] * has_users, "STATUS", "UPDATED", "PREVIEW")
    out.table(headings, rows, unwrapped=len(headings) - 1)


def write_usage(out: Output, group_by: str, groups: Sequence[api.UsageRow]) -> None:
    if not groups:
        out.notice("No model request matches.")
        return

    def row(name: str, of: Sequence[api.UsageRow]) -> tuple[str | int, ...]:
        return (
            name,
            sum(each.requests for each in of),
            sum(each.usage.input_tokens for each in of),
            sum(each.usage.cached_tokens for each in of),
            sum(each.usage.output_tokens for each in of),
            describe.amount(sum(each.usage.cost for each in of)),
        )

    rows = [row(brief(group.key, 200) or "(none)", [group]) for group in groups]
    total = [row("Total", groups)] if len(groups) > 1 else []
    out.table((group_by.upper(), "REQUESTS", "INPUT", "CACHED", "OUTPUT", "COST"), rows + total, unwrapped=1)
    if any(group.usage.estimated for group in groups):
        out.notice("Some tokens are estimated, since a provider reported none.")


def _status(session: api.Session) -> str:
    status = describe.status(session.turn_status) if session.turn_id else "new"
    if session.HasField("wake_time") and session.turn_status == ev.TURN_STATUS_RUNNING:
        return f"{status}, wakes {local_time(session.wake_time):%m-%d %H:%M}"
    awaits = "a tool worker" if session.wait.tools else "a model"
    return f"{status}, waits for {awaits}" if session.HasField("wait") else status


def write_inputs(out: Output, inputs: Iterable[api.QueuedInput]) -> None:
    rows = [
        (str(each.input_seq), _kind(each.input), brief(describe.input_text(each.input))) for each in inputs
    ]
    _write(out, ("SEQ", "KIND", "TEXT"), rows, "Nothing is queued.")


def _kind(given: ev.Input) -> str:
    if given.HasField("trigger"):
        return brief(trigger_name(given.trigger))
    kind = (
        "round" if given.goal_round else "compact" if given.compacts else enum_word(ev.InputKind, given.kind)
    )
    return f"{kind} (from {brief(given.plugin)})" if given.plugin else kind


def write_children(out: Output, children: Sequence[api.Session]) -> None:
    rows = [
        (
            "  " * (len(child.parent.lineage) - len(children[0].parent.lineage)) + child.session_id,
            brief(child.agent),
            describe.status(child.turn_status),
            describe.spending(child.spent),
            brief(child.title, 60),
        )
        for child in children
    ]
    _write(out, ("SESSION", "AGENT", "STATUS", "SPENT", "TASK"), rows, "It has started no child.")


def write_tools(out: Output, inventory: inventory_pb2.ListAgentToolsResponse) -> None:
    rows = [
        (
            brief(tool.schema.name),
            brief(f"{enum_word(inventory_pb2.ToolOrigin, tool.origin).replace('_', '-')} {tool.server}"),
            _policy(tool),
            "yes" if tool.read_only else "no",
            brief(tool.schema.description, 60),
        )
        for tool in inventory.tools
    ]
    _write(out, ("TOOL", "FROM", "POLICY", "READ-ONLY", "DESCRIPTION"), rows, "This agent has no tools.")
    for tool in inventory.tools:
        notes = [f"has {', '.join(tool.hooks)}"] if tool.hooks else []
        notes += [f"takes calls to {', '.join(tool.aliases)}"] if tool.aliases else []
        if notes:
            out.line(f"{brief(tool.schema.name)} {brief(', and '.join(notes), 1000)}")
    served = {name for worker in inventory.workers for name in worker.tools}
    for tool in inventory.tools:
        if tool.origin == inventory_pb2.TOOL_ORIGIN_REMOTE and tool.schema.name not in served:
            state = "has never been declared by a worker" if tool.undeclared else "has no worker connected"
            out.line(f"{brief(tool.schema.name)} {state}; start one with serve_tools", "yellow")
    for worker in inventory.workers:
        tools = brief(", ".join(worker.tools), 1000)
        out.line(
            f"Worker {brief(worker.name)} serves {tools}, {describe.count(worker.max_calls, 'call')} at once"
        )
    if inventory.servers:
        out.line()
    for server in inventory.servers:
        hints = "trusted" if server.trusted else "not trusted"
        if server.connected:
            out.line(
                f"MCP server {brief(server.name)}: connected, {describe.count(server.tools, 'tool')}, {hints}"
            )
        else:
            out.line(f"MCP server {brief(server.name)}: not connected: {brief(server.error, 1000)}", "yellow")
        for problem in server.problems:
            out.line(f"  {brief(problem, 1000)}", "yellow")


def _policy(tool: inventory_pb2.ToolSummary) -> str:
    is_final = tool.policy_is_explicit and tool.policy != inventory_pb2.TOOL_POLICY_ALLOW
    word = enum_word(inventory_pb2.ToolPolicy, tool.policy)
    return "ask_if" if "ask_if" in tool.hooks and not is_final else word


def write_deliveries(out: Output, deliveries: Iterable[webhooks_pb2.Delivery]) -> None:
    rows = [
        (
            each.delivery_id,
            f"{local_time(each.create_time):%m-%d %H:%M}",
            brief(each.webhook),
            brief(each.type),
            each.session_id,
            _delivery_status(each),
        )
        for each in deliveries
    ]
    headings = ("DELIVERY", "CREATED", "WEBHOOK", "TYPE", "SESSION", "STATUS")
    _write(out, headings, rows, "There are no such deliveries. [webhooks.NAME] in the config asks for them.")


def _delivery_status(delivery: webhooks_pb2.Delivery) -> str:
    status = enum_word(webhooks_pb2.DeliveryStatus, delivery.status)
    if delivery.error or delivery.attempts > 1:
        status += f" after {describe.count(delivery.attempts, 'attempt')}"
    if delivery.HasField("next_attempt_time"):
        status += f", due {local_time(delivery.next_attempt_time):%m-%d %H:%M:%S}"
    return f"{status}: {brief(delivery.error)}" if delivery.error else status


def _write(out: Output, headings: Sequence[str], rows: Sequence[Sequence[str]], if_none: str) -> None:
    if rows:
        # The first column holds an id to copy, so it must be whole and on one line.
        out.table(headings, rows, unwrapped=1, fold=True)
    else:
        out.notice(if_none)


def local_time(time: Timestamp) -> datetime.datetime:
    return time.ToDatetime(datetime.UTC).astimezone()


def answerers(names: Iterable[str]) -> str:
    """What gave the judge's answers. A bare `untaught` would be taken for the reader."""
    return ", ".join("untaught (no reader)" if name == "untaught" else name for name in names)
