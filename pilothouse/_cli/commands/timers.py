"""The commands that list and cancel timers. `submit --after` sets one."""

from contextlib import aclosing
from typing import Annotated

from typer import Argument, Option

from pilothouse._cli.connection import connect, existing_session, is_empty
from pilothouse._cli.options import AsJson, IdempotencyKey, OnlyUser, Reason, SessionName, Target
from pilothouse._cli.render import listings
from pilothouse._cli.render.output import Output
from pilothouse._log.events import readable
from pilothouse.v1 import session_pb2 as api


async def list_timers(
    target: Target,
    name: Annotated[
        str, Argument(metavar="SESSION", help="A session's name or id.", show_default="every session")
    ] = "",
    user: OnlyUser = None,
    limit: Annotated[int, Option(metavar="N", min=1, help="The most to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List the timers that wait, the soonest first."""
    out = Output()
    found: list[api.Timer] = []
    if name or not is_empty(target):
        async with connect(target) as deployment:
            client = deployment.client
            session_id = (await client.get_session(name)).session_id if name else None
            async with aclosing(client.list_timers(session_id, user=user)) as timers:
                async for timer in timers:
                    if len(found) == limit:
                        out.notice(f"These are the {limit} soonest. Raise --limit to see more.")
                        break
                    found.append(timer)
    if as_json:
        out.json(readable(api.ListTimersResponse(timers=found)))
    else:
        listings.write_timers(out, found)


async def cancel(
    target: Target,
    name: SessionName,
    timer_id: Annotated[str, Argument(metavar="TIMER", help="Its id, as `timers list` shows it.")],
    reason: Reason = "",
    key: IdempotencyKey = "",
) -> None:
    """Cancel a timer, so that its turn never runs."""
    async with existing_session(target, name) as session:
        await session.client.cancel_timer(session.id, timer_id, reason=reason, idempotency_key=key)
    Output().notice("Cancelled.")
