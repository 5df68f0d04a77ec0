"""What each release stored opens whole, and goes on."""

import json
import re
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import nats
import psycopg
import pytest
from google.protobuf.json_format import ParseDict

from pilothouse import AsyncClient, StartupError
from pilothouse._launcher.services import migrate_all
from pilothouse._log.events import usage_in
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.transfer.export_format import event_line, read_event
from tests.compatibility.old_client import OldClient
from tests.compatibility.story import AWKWARD
from tests.judge.tickets import DESK, PARCEL
from tests.session.transfer.copies.calls import documents
from tests.support import audit
from tests.support.model_server import say
from tests.support.public_api import user_texts

# The encoder is quantised, and processors round differently.
_PROBABILITY_TOLERANCE = 0.05


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(part) for key, part in value.items()}
    return pytest.approx(value, abs=_PROBABILITY_TOLERANCE) if isinstance(value, float) else value


def recorded_logs(expected):
    return {
        reading["request"]["sessionId"]: list(ParseDict(reading["reply"], api.ReadEventsResponse()).events)
        for reading in expected["readings"]
        if reading["rpc"] == "SessionService/ReadEvents"
    }


async def test_a_client_of_the_release_gets_the_replies_that_the_release_gave(stage, release, expected):
    """Logs, transcripts, pending actions, repeated mutations, keys, deliveries and the judge's answers."""
    await stage.start_keepers()
    old = OldClient(release, stage.rig)

    for reading in expected["readings"]:
        rpc, request, reply = reading["rpc"], reading["request"], reading["reply"]
        got = await old.call(rpc, request, reading["key"])
        assert got == (roughly(reply) if rpc == "JudgeService/Decide" else reply), (rpc, request)

    stored, logs = audit.stored_logs(stage.rig.database), recorded_logs(expected)
    assert {session_id: stored[session_id] for session_id in logs} == logs


async def test_its_sessions_are_filtered_searched_and_counted(stage):
    await stage.rig.run("session")
    client = stage.client
    sessions = [session async for session in client.list_sessions()]

    for session in sessions:
        filters = {"agent": session.agent, "status": session.turn_status or None, "text": session.title}
        found = [each async for each in client.list_sessions(**filters)]
        assert session.session_id in [each.session_id for each in found], session.name
    assert [each.name async for each in client.list_sessions(status="failed")] == ["failed"]

    spent = Counter()
    for session in [*sessions, *[c for s in sessions async for c in client.list_children(s.session_id)]]:
        events = await client.events(session.session_id)
        copied_at = max((event.seq for event in events if event.HasField("session_copied")), default=0)
        copied = sum(used.input_tokens for event in events[:copied_at] if (used := usage_in(event)))
        spent[session.agent] += session.usage.input_tokens - copied
    assert {row.key: row.usage.input_tokens for row in await client.usage("agent")} == +spent != {}


async def test_every_unfinished_turn_goes_on_and_no_effect_is_repeated(stage, receiver):
    client, model = stage.client, stage.rig.model
    model.fallback = lambda _: say("Done.")
    await stage.start_keepers()
    sessions = {session.name: session async for session in client.list_sessions()}
    ids = {name: session.session_id for name, session in sessions.items()}
    await stage.start_workers()

    external, approval = await client.pending(ids["suspended"])
    await client.respond(ids["suspended"], approval.request_id, approved=True)
    await client.respond(ids["suspended"], external.request_id, result="In stock.")
    (of_child,) = await client.pending(ids["parent"])
    await client.respond(ids["parent"], of_child.request_id, approved=True)
    (unknown,) = await client.pending(ids["unknown"])
    await client.reconcile(ids["unknown"], unknown.request_id, result="shipped", reason="It arrived.")
    for name in ("interrupted", "failed"):
        await client.resume(ids[name], sessions[name].turn_id)

    for name in ("suspended", "parent", "unknown", "interrupted", "failed", "drained"):
        for turn_id in (sessions[name].turn_id, *sessions[name].queued_turn_ids):
            turn = await client.wait(ids[name], turn_id, until_final=True, timeout=60)
            assert (name, turn.status, turn.answer[-5:]) == (name, ev.TURN_STATUS_COMPLETED, "Done.")
    assert sorted(stage.effects) == ["pay 5", "pay 9"]
    told = "\n".join(text for request in model.requests for text in user_texts(request))
    for waiting in ("And then this.", "Keep it short.", "It goes to the harbour master."):
        assert waiting in told

    for name in ("finished", "forked"):
        assert (await client.run("More.", session_id=ids[name])).answer == "Done."
        assert "Two ropes were bought." in user_texts(model.requests[-1])[0]
    # The decision agent had asked for the order's number.
    assert (await client.run("1234567890", session_id=ids["decided"])).answer == "1234567890 has 2 items."
    # Its version was stored before actions were confirmed.
    assert "Shall I go ahead?" in (await client.run("Refund it", session_id=ids["decided"])).answer
    assert (await client.run("yes", session_id=ids["decided"])).answer == "Refunded 1234567890."

    (delivery,) = [each async for each in client.list_deliveries()]
    await client.redeliver(delivery.delivery_id)
    assert (await receiver.next()).verified()["data"]["sessionId"] == ids["failed"]


async def test_the_labels_teach_another_head_and_the_old_one_comes_back(stage):
    await stage.start_keepers()
    (before,) = await stage.judge_client.heads(DESK)

    lesson = await stage.judge_client.learn(DESK, force=True)

    assert lesson.version != before.serving
    assert (await stage.judge_client.decide(PARCEL, {"desk": DESK}))["desk"]["choice"] == "south"
    assert (await stage.judge_client.rollback(DESK)).serving == before.serving


@pytest.mark.parametrize("store", ["postgres"])
async def test_events_that_were_not_published_yet_are_published(stage, expected):
    # The relay makes the stream before its first message.
    async with await nats.connect(stage.rig.nats_url) as bus:
        published = await bus.subscribe("pilothouse.events.>")
        await bus.flush()
        await stage.rig.run("session")
        await published.next_msg(timeout=60)

    for name in ("unknown", "drained"):
        session_id = (await stage.client.get_session(name)).session_id
        log = recorded_logs(expected)[session_id]
        assert await audit.relayed_events(stage.rig.nats_url, session_id, len(log)) == log


@pytest.mark.parametrize("store", ["sqlite"])
async def test_the_data_folder_opens_embedded(stage):
    rig = stage.rig
    rig.model.fallback = lambda _: say("Done.")
    places = {"data_dir": rig.data.path, "workspace": rig.workspace}

    async with AsyncClient.embedded(rig.config_file, tools=stage.all_tools(), **places) as client:
        drained = await client.get_session("drained")
        assert (await client.wait(drained.session_id, drained.turn_id)).status == ev.TURN_STATUS_COMPLETED


async def test_the_export_imports_whole_and_goes_on(stage, release):
    await stage.rig.run("session")
    await stage.start_workers()
    stage.rig.model.fallback = lambda _: say("Done.")

    session_id = await stage.client.import_session(release.export, name="imported")

    _, *lines = documents(release.export.read_text("utf-8"))
    events = await stage.client.events(session_id)
    assert [json.loads(event_line(event)) for event in events[: len(lines)]] == [
        line | {"sessionId": session_id} for line in lines
    ]
    assert AWKWARD in [entry.input.input.text for entry in await stage.client.transcript(session_id)]
    assert (await stage.client.run("More.", session_id=session_id)).answer == "Done."


def test_every_field_of_every_event_in_an_export_still_reads(release):
    lines = release.every_event.read_text("utf-8").splitlines()

    assert [json.loads(event_line(read_event(line))) for line in lines] == list(map(json.loads, lines))


MACHINE_PATH = re.compile(rb"/(?:tmp|home|root|Users|var)/[\w./-]+")


def test_a_recording_holds_no_path_of_the_machine_that_made_it(release):
    for file in filter(Path.is_file, release.folder.rglob("*")):
        assert not MACHINE_PATH.findall(file.read_bytes()), file


async def test_nor_do_its_compressed_events(stage, rig):
    stored = [event.SerializeToString() for log in audit.stored_logs(rig.database).values() for event in log]

    assert stored and not MACHINE_PATH.findall(b"".join(stored))


@pytest.mark.parametrize(
    ("file", "table"),
    [("database", "session_schema"), ("judge_database", "judge_schema"), ("key_database", "access_schema")],
)
async def test_tables_of_a_later_version_are_refused_in_one_line(stage, monkeypatch, file, table):
    rig = stage.rig
    monkeypatch.setenv("PILOTHOUSE_DATABASE_URL", rig.database_url or "")
    opened = (
        psycopg.connect(rig.database_url) if rig.database_url else sqlite3.connect(getattr(rig.data, file))
    )
    with closing(opened) as connection:
        connection.execute(f"UPDATE {table} SET version_num = 'later'")
        connection.commit()

    with pytest.raises(StartupError, match=r"\A[^\n]* was written by a later version; upgrade Pilothouse\Z"):
        await migrate_all(rig.config_file, rig.data.path)
