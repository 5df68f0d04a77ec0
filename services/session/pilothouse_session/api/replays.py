"""ReplayService. replays.proto says what each RPC promises."""

import re

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import current_principal
from pilothouse._common.ids import is_replay_id, is_session_id
from pilothouse._common.limits import KIB, MAX_COMPARISON_BYTES, MAX_COMPARISONS_AT_ONCE, page_size
from pilothouse._server.database import Database
from pilothouse._server.grpc_server import Context
from pilothouse._server.request_checks import check_fields
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import replays_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE, REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse.v1.replays_pb2_grpc import ReplayServiceServicer
from pilothouse_session.core.refusals import bad_page_token
from pilothouse_session.store import replays

# A page of the list has this much of each comparison.
_MAX_SUMMARY_BYTES = 16 * KIB
# So that no sum of them overflows.
_MAX_COST = 1e100


class ReplayApi(ReplayServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def SaveComparisons(
        self, request: pb.SaveComparisonsRequest, _: Context
    ) -> pb.SaveComparisonsResponse:
        check_fields(request)
        _check_id(request.replay_id)
        if len(request.comparisons) > MAX_COMPARISONS_AT_ONCE:
            raise Refused(
                REFUSAL_REASON_TOO_LARGE,
                f"there are {len(request.comparisons)} comparisons",
                f"send at most {MAX_COMPARISONS_AT_ONCE} at once",
            )
        for comparison in request.comparisons:
            _check(comparison)
        saved = await self._database.write(replays.save, current_principal().tenant, request, now_ms())
        return pb.SaveComparisonsResponse(saved=saved)

    async def ListReplays(self, request: pb.ListReplaysRequest, _: Context) -> pb.ListReplaysResponse:
        if request.page_token and not is_replay_id(request.page_token):
            raise bad_page_token()
        size, tenant = page_size(request.page_size), current_principal().tenant
        found = await self._database.read(replays.newest, tenant, request.page_token, size + 1)
        return pb.ListReplaysResponse(
            replays=found[:size], next_page_token=found[size - 1].replay_id if len(found) > size else ""
        )

    async def ListComparisons(
        self, request: pb.ListComparisonsRequest, _: Context
    ) -> pb.ListComparisonsResponse:
        size, tenant = page_size(request.page_size), current_principal().tenant
        after = _position(request.page_token)
        _check_id(request.replay_id)
        totals = await self._database.read(replays.totals, tenant, [request.replay_id])
        found = await self._database.read(replays.summaries, tenant, request, after, size + 1)
        response = pb.ListComparisonsResponse(replay=totals[0] if totals else None, comparisons=found[:size])
        if len(found) > size:
            response.next_page_token = f"{found[size - 1].verdict}.{found[size - 1].session_id}"
        return response

    async def GetComparison(self, request: pb.GetComparisonRequest, _: Context) -> pb.GetComparisonResponse:
        tenant, replay_id, session_id = current_principal().tenant, request.replay_id, request.session_id
        if is_replay_id(replay_id) and is_session_id(session_id):
            found = await self._database.read(replays.comparison, tenant, replay_id, session_id)
            if found is not None:
                return pb.GetComparisonResponse(comparison=found)
        raise Refused(
            REFUSAL_REASON_UNKNOWN_SESSION,
            "that replay has no such session, or one of the two has been deleted",
            "list the replay's comparisons, and use the session of one",
        )

    async def DeleteReplay(self, request: pb.DeleteReplayRequest, _: Context) -> pb.DeleteReplayResponse:
        _check_id(request.replay_id)
        await self._database.free(replays.delete, current_principal().tenant, request.replay_id)
        return pb.DeleteReplayResponse()


def _check_id(replay_id: str) -> None:
    if not is_replay_id(replay_id):
        raise invalid("the replay's id is malformed", "give rep_, then 26 hexadecimal digits")


def _check(comparison: pb.SessionComparison) -> None:
    if not all(map(is_session_id, (comparison.session_id, *comparison.child_session_ids))):
        raise invalid("a comparison's session id is malformed", "give the ids of the recorded sessions")
    if not comparison.verdict or comparison.verdict not in pb.ReplayVerdict.values():
        raise invalid("a comparison has no verdict", "give it one")
    if not all(0 <= each.cost < _MAX_COST for each in (comparison.old_spent, comparison.new_spent)):
        raise invalid("a comparison's cost is out of range", "give a finite number, 0 or more")
    texts = comparison.title + comparison.agent + comparison.error
    is_long = len(texts.encode()) + len(comparison.changes) > _MAX_SUMMARY_BYTES
    if is_long or comparison.ByteSize() > MAX_COMPARISON_BYTES:
        raise Refused(
            REFUSAL_REASON_TOO_LARGE,
            f"the comparison of {comparison.session_id} is too large",
            f"keep it within {MAX_COMPARISON_BYTES} bytes, and its title and error short",
        )


def _position(token: str) -> tuple[int, str]:
    if not token:
        return 0, ""
    verdict, _, session_id = token.partition(".")
    if not (re.fullmatch("[1-9]", verdict) and is_session_id(session_id)):
        raise bad_page_token()
    return int(verdict), session_id
