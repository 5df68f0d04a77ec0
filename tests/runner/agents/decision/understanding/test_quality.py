"""A floor under the support agent's choices, through whole sessions. It uses no held-out row."""

from pathlib import Path

import pytest

from bench.actions import sessions
from bench.actions.sessions import Outcome, Row, overlap, read_rows, run
from pilothouse import Config
from pilothouse._launcher.support.actions import ACTION_SPACE
from pilothouse.v1 import events_pb2 as pb

ACT, ASK, FALLBACK = pb.ACTION_OUTCOME_ACT, pb.ACTION_OUTCOME_ASK, pb.ACTION_OUTCOME_FALLBACK


@pytest.mark.timeout(900)
async def test_the_development_rows_stay_above_the_floor():
    rows = read_rows(Path(sessions.__file__).with_name("development.jsonl"))
    outcomes = (await run(Config(), "support", rows)).outcomes
    assert sum(outcome.is_right for outcome in outcomes) >= 0.92 * len(rows)
    assert sum(outcome.is_complete for outcome in outcomes) >= 0.88 * len(rows)
    assert sum(outcome.mutates_wrongly for outcome in outcomes) < 0.01 * len(rows)
    # Only the likes of "bye" and "agent".
    assert overlap(ACTION_SPACE, [row for row in rows if len(row.text.split()) > 2]) == 0


@pytest.mark.parametrize(
    ("actions", "declined", "choices", "scores"),
    [
        ([], "", [(FALLBACK, "transfer_human")], (True, True, False)),
        (["transfer_human"], "", [(FALLBACK, "transfer_human")], (False, False, False)),
        ([], "transfer_human", [(FALLBACK, "transfer_human")], (False, False, False)),
        ([], "initiate_refund", [(FALLBACK, "transfer_human")], (True, False, False)),
        ([], "initiate_refund", [(ASK, "initiate_refund")], (False, False, True)),
        (["query_order", "initiate_refund"], "", [(ACT, "initiate_refund")], (True, False, False)),
        (["query_order"], "", [(ACT, "query_order"), (ACT, "modify_address")], (False, False, True)),
    ],
)
def test_how_a_row_is_scored(actions, declined, choices, scores):
    made = [pb.ActionChoice(outcome=outcome, action=action) for outcome, action in choices]
    outcome = Outcome(Row("", "", actions, declined), made, 0)
    assert (outcome.is_right, outcome.is_complete, outcome.mutates_wrongly) == scores
