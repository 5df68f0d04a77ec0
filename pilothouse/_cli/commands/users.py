"""The commands about an application's users, and what they have used."""

from typing import Annotated, Literal

from typer import Argument, Option

from pilothouse._cli.connection import connect, is_empty
from pilothouse._cli.options import AsJson, OnlyAgent, OnlyUser, Target, Until, parse_time
from pilothouse._cli.render import describe, listings
from pilothouse._cli.render.output import Output, brief
from pilothouse._log.events import readable
from pilothouse.v1 import session_pb2 as api

User = Annotated[str, Argument(metavar="USER", help="Your application's name for the user.")]


async def token(
    target: Target,
    user: User,
    expires_in: Annotated[int, Option(metavar="SECONDS", min=1, help="How long it lasts.")] = 900,
    agents: Annotated[
        list[str] | None,
        Option("--agent", metavar="NAME", help="An agent that it may start. Repeat the option for more."),
    ] = None,
) -> None:
    """Print a short-lived credential that reaches only this user's sessions."""
    async with connect(target) as deployment:
        Output().line(await deployment.client.user_token(user, expires_in, agents=agents or ()))


async def delete(target: Target, user: User, as_json: AsJson = False) -> None:
    """Delete a user's sessions, notes, files and labels, and revoke their tokens, without asking.

    Their running turns are cancelled, and any head that learned from them is taught again.
    """
    async with connect(target) as deployment:
        sessions = await deployment.client.delete_user(user)
    if as_json:
        Output().json({"sessions": sessions})
        return
    later = "at the next `up` or `run`" if deployment.runtime else "in the background"
    Output().notice(
        f"Deleted {describe.count(sessions, 'session')} of {brief(user, 200)}. "
        f"Their files and labels are erased {later}."
    )


async def usage(
    target: Target,
    by: Annotated[Literal["day", "user", "agent", "model"], Option(help="What to group by.")] = "day",
    since: Annotated[
        str,
        Option(
            metavar="WHEN",
            help="Only from then on: an age such as 12h or 7d, or an ISO date.",
            show_default=False,
        ),
    ] = "",
    until: Until = "",
    user: OnlyUser = None,
    agent: OnlyAgent = "",
    as_json: AsJson = False,
) -> None:
    """Add up the tokens and the cost of model requests. Days are in UTC."""
    start, end = parse_time(since), parse_time(until, "--until")
    rows: list[api.UsageRow] = []
    if not is_empty(target):
        async with connect(target) as deployment:
            rows = await deployment.client.usage(by, since=start, until=end, user=user, agent=agent)
    if as_json:
        Output().json(readable(api.GetUsageResponse(rows=rows)))
    else:
        listings.write_usage(Output(), by, rows)
