"""Answers ListSessions and GetUsage."""

import asyncio
import re
from collections.abc import Callable, Sequence
from datetime import date, timedelta

from pilothouse._common.clock import now_ms
from pilothouse._common.ids import is_session_id
from pilothouse._common.limits import PAGE_BYTES, page_size
from pilothouse._common.text import clip, storable
from pilothouse._server.database import Database
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import search_terms
from pilothouse_session.core.refusals import bad_page_token
from pilothouse_session.core.search_fold import text_in
from pilothouse_session.jobs.search_indexer import SearchIndexer
from pilothouse_session.store import listing, reads, search_index, usage
from pilothouse_session.store.listing import Condition, Filters, HasMetadata, Place
from pilothouse_session.store.search_index import HasPhrase, Match
from pilothouse_session.store.tables import USAGE_SUMS, events_in
from pilothouse_session.v1.state_pb2 import State

_MAX_METADATA_KEYS = 20
_MAX_USAGE_ROWS = 4000
_LAST_DAY = (date.max - date(1970, 1, 1)).days

_Filtered = api.ListSessionsRequest | api.GetUsageRequest


class Search:
    def __init__(self, database: Database, indexer: SearchIndexer) -> None:
        self._database = database
        self._indexer = indexer

    async def sessions(
        self,
        tenant: str,
        parent_id: str,
        request: api.ListSessionsRequest,
        describe: Callable[[State], api.Session],
        *,
        include_internal: bool,
    ) -> api.ListSessionsResponse:
        size, after = page_size(request.page_size), _parse_place(request.page_token)
        _check_listing(request)
        phrases = [HasPhrase(each, include_internal) for each in search_terms.query_phrases(request.text)]
        digests = search_terms.metadata_digests(tenant, request.metadata)
        if len(digests) > _MAX_METADATA_KEYS:
            raise invalid(f"the metadata has {len(digests)} keys", f"filter by at most {_MAX_METADATA_KEYS}")
        response = api.ListSessionsResponse()
        if phrases:
            await self._indexer.catch_up(tenant)
        elif request.text.strip():
            # No conversation has a word that is all punctuation.
            return response
        filters = Filters(
            tenant, parent_id, request.user, request.agent, request.status, *_range(request), now_ms()
        )
        conditions: list[Condition] = [*map(HasMetadata, digests), *phrases]
        found = await self._database.read(listing.find, filters, conditions, after, size + 1)
        used = 0
        for count, (place, state) in enumerate(found[:size], 1):
            if state:
                response.sessions.append(session := describe(state))
                used += session.ByteSize()
            if count < len(found) and (count == size or used >= PAGE_BYTES):
                response.next_page_token = f"{place.time_ms}.{place.session_id}"
                break
        if phrases:
            await self._add_matches(response.sessions, phrases[0])
        return response

    async def _add_matches(self, sessions: Sequence[api.Session], sought: HasPhrase) -> None:
        matches = await self._database.read(sought.first_matches, [each.session_id for each in sessions])
        places = [(session_id, match.last_seq) for session_id, match in matches.items() if match.last_seq]
        commits = await self._database.read(search_index.commits_at, places)
        for session in sessions:
            if match := matches.get(session.session_id):
                stored = commits.get(session.session_id)
                text = await self._text_of(session.session_id, match, stored) if stored else session.name
                shown = search_terms.excerpt(search_terms.piece_of(text, match.piece), sought.phrase)
                session.match.seq, session.match.text = match.seq, storable(shown)
                await asyncio.sleep(0)

    async def _text_of(self, session_id: str, match: Match, commit: bytes) -> str:
        last = next((event for event in events_in([commit]) if event.seq == match.last_seq), ev.Event())
        if not last.step_end.partial:
            return text_in(last)
        events = await reads.events_after(self._database, session_id, match.seq - 1)
        return "".join(event.assistant_chunk.text for event in events if event.seq < match.last_seq)

    async def usage(self, tenant: str, request: api.GetUsageRequest) -> api.GetUsageResponse:
        group_by = request.group_by or "day"
        if group_by not in usage.GROUPS:
            raise invalid(f"group_by is {clip(group_by, 40)!r}", f"use one of: {', '.join(usage.GROUPS)}")
        _check_agent(request)
        size, after = (
            min(request.page_size or 50, _MAX_USAGE_ROWS),
            _parse_group(request.page_token, group_by),
        )
        since_ms, until_ms = _range(request)
        until_ms = usage.END_OF_TIME if until_ms is None else until_ms
        query = usage.Query(tenant, group_by, since_ms or 0, until_ms, request.user, request.agent)
        await self._indexer.catch_up(tenant)
        groups = await self._database.read(usage.groups, query, after, size + 1)
        response = api.GetUsageResponse(
            rows=[_usage_row(group.key, group.sums) for group in groups[:size]],
            total=_usage_row("", await self._database.read(usage.total, query)),
        )
        if len(groups) > size:
            last = groups[size - 1]
            response.next_page_token = f"{-last.rank:.0f}.{str(last.key).encode().hex()}".lstrip("-")
        return response


def _check_listing(request: api.ListSessionsRequest) -> None:
    _check_agent(request)
    if request.status not in ev.TurnStatus.values():
        raise invalid(f"the status {request.status} is unknown", "use one of TurnStatus")
    if len(request.text) > search_terms.MAX_QUERY_LENGTH:
        raise invalid(
            f"the text has {len(request.text)} characters",
            f"search for at most {search_terms.MAX_QUERY_LENGTH}",
        )


def _check_agent(request: _Filtered) -> None:
    """Any other name is allowed, since sessions and usage outlive their agent's place in the config."""
    if "\0" in request.agent:
        raise invalid("the agent's name has a NUL character", "give its name in the config")


def _range(request: _Filtered) -> tuple[int | None, int | None]:
    """Rounded up, since stored times are whole milliseconds."""
    since_ms, until_ms = (
        min(max(0, time.seconds * 1000 - -time.nanos // 1_000_000), usage.END_OF_TIME) if is_set else None
        for time, is_set in (
            (request.since, request.HasField("since")),
            (request.until, request.HasField("until")),
        )
    )
    return since_ms, until_ms


def _parse_place(token: str) -> Place | None:
    return Place(*parse_time_token(token)) if token else None


def parse_time_token(token: str) -> tuple[int, str]:
    """A time and a session's id."""
    time_ms, _, session_id = token.partition(".")
    if not (re.fullmatch("[0-9]{1,18}", time_ms) and is_session_id(session_id)):
        raise bad_page_token()
    return int(time_ms), session_id


def _parse_group(token: str, group_by: str) -> usage.Group | None:
    if not token:
        return None
    try:
        tokens, encoded = token.split(".")
        key = bytes.fromhex(encoded).decode()
        is_day = re.fullmatch("[0-9]{1,9}", key)
        if re.fullmatch("[0-9]{1,40}", tokens) and "\0" not in key and (is_day or group_by != "day"):
            return usage.Group(int(key) if group_by == "day" else key, -float(tokens), ())
    except ValueError:
        pass
    raise bad_page_token()


def _usage_row(key: str | int, sums: Sequence[float]) -> api.UsageRow:
    if isinstance(key, int):
        key = (date(1970, 1, 1) + timedelta(min(key, _LAST_DAY))).isoformat()
    amounts = dict(zip(USAGE_SUMS, sums, strict=True))
    used = ev.Usage(cost=amounts.pop("cost"), estimated=bool(amounts.pop("estimated")))
    requests = int(amounts.pop("requests"))
    for name, amount in amounts.items():
        setattr(used, name, min(int(amount), 2**64 - 1))
    return api.UsageRow(key=key, usage=used, requests=requests)
