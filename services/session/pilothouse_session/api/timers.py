"""Lists the timers that wait."""

import re

from pilothouse._common.limits import page_size
from pilothouse._server.database import Database
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core.refusals import bad_page_token, unknown_session
from pilothouse_session.store import reads, timers

_TOKEN = re.compile(r"([0-9]{1,18})\.(ses_[0-9a-f]+)\.([0-9]{1,10})")


async def list_timers(
    database: Database, tenant: str, request: api.ListTimersRequest
) -> api.ListTimersResponse:
    after: timers.Place = (-1, "", 0)
    if request.page_token:
        if not (token := _TOKEN.fullmatch(request.page_token)):
            raise bad_page_token()
        after = (int(token[1]), token[2], int(token[3]))
    if request.session_id and not await database.read(reads.find, tenant, "id", request.session_id):
        raise unknown_session(request.session_id)
    found, last = await database.read(
        timers.page, tenant, request.session_id, request.user, after, page_size(request.page_size)
    )
    return api.ListTimersResponse(timers=found, next_page_token=".".join(map(str, last or ())))
