"""Two tenants on real processes, with keys from the command line: from a refund to its delete."""

import asyncio
import json
import os
import secrets
from contextlib import AsyncExitStack
from pathlib import Path

import nats
import pytest
import sqlalchemy as sa

from pilothouse import AsyncClient
from pilothouse._common.identity import digest_of
from pilothouse._server.nats_client import STREAM, SUBJECT_PREFIX
from pilothouse_session.store.tables import batch_in
from tests.cli.harness import finish
from tests.http.rest.harness import DESK_AGENT, SESSIONS, connect
from tests.server.auth.deployment import refusal
from tests.support.model_server import call, say
from tests.support.rig import until_serving
from tests.support.servers import free_port

# What only that tenant's people say.
WORDS = {"acme": "Zanzibar", "globex": "Timbuktu"}
SERVICES = ("session", "judge", "tools", "runner")
# With these thresholds the guard asks, whatever its head says.
GUARD = {"mode": "enforce", "tools": ["refund"], "allow_above": 1, "deny_below": 0, "budget": 120}


class Installation:
    """`up` without a database's URL, and otherwise one `serve` for each service, each with its own key."""

    def __init__(self, cli, stack, database_url, nats_url):
        self.cli, self.stack, self.database_url, self.nats_url = cli, stack, database_url, nats_url
        self.workspace = cli.folder / "workspace"
        self.ports = {name: free_port() for name in (*SERVICES, "http")}
        self.secrets = {name: secrets.token_hex(32) for name in (*SERVICES, "owner", "model")}
        self._servers = []

    async def start(self):
        cli, ports = self.cli, self.ports
        self.workspace.mkdir()
        desk = {"desk": {"decision": DESK_AGENT["desk"]["decision"] | {"budget": 120}}}
        digests = {name: [digest_of(self.secrets[name])] for name in SERVICES if name != "judge"}
        cli.configure(
            model={"api_key_env": "MODEL_KEY"},
            agents={"assistant": {"tools": ["refund"], "guard": GUARD}} | desk,
            tools={"python": [str(Path(__file__).with_name("refund_tools.py"))]},
            access={"multi_tenant": True, "services": digests},
            sandbox={"workspace_per_session": True},
            cluster={name: [f"127.0.0.1:{ports[name]}"] for name in SERVICES if name != "runner"},
            telemetry={"log_format": "json", "log_level": "debug"},
        )
        cli.environment |= {
            "PILOTHOUSE_API_KEY": self.secrets["owner"],
            "MODEL_KEY": self.secrets["model"],
            "PILOTHOUSE_DATABASE_URL": self.database_url or "",
            "PILOTHOUSE_NATS_URL": self.nats_url or "",
        }
        names = SERVICES if self.database_url else ["session"]
        for name in names:
            arguments = ["serve", name] if self.database_url else ["up"]
            arguments += ["--port", ports[name], "--workspace", self.workspace]
            arguments += ["--http-port", ports["http"]] if name == "session" else []
            process = await cli.spawn(*arguments, PILOTHOUSE_SERVICE_KEY=self.secrets[name])
            self._servers.append((process, asyncio.create_task(finish(process))))
        ready = asyncio.gather(*(until_serving(f"127.0.0.1:{ports[name]}") for name in names))
        ends = [end for _, end in self._servers]
        await asyncio.wait([ready, *ends], return_when=asyncio.FIRST_COMPLETED)
        assert [end.result() for end in ends if end.done()] == []

    async def person(self, tenant, role):
        name = f"{tenant}-{role}"
        made = await self.cli("keys", "create", name, "--tenant", tenant, "--role", role)
        assert made.code == 0, made.err
        key = self.secrets[name] = made.out.strip()
        client = await self.stack.enter_async_context(AsyncClient(f"127.0.0.1:{self.ports['session']}", key))
        http = await self.stack.enter_async_context(connect(f"127.0.0.1:{self.ports['http']}", key))
        return client, http

    async def traces(self, word):
        """The tables, the stream and the files that hold it."""
        places = {f"table {name}" for name, rows in self._tables() if word in rows}
        # Unlike `rglob`, it passes over a folder that is erased meanwhile.
        for folder, _, names in os.walk(self.workspace):
            places |= {
                name for name in names if name.endswith(".txt") and word in _text_of(Path(folder, name))
            }
        if self.nats_url and any(word.encode() in message for message in await self._messages()):
            places.add("stream")
        return places

    async def until_traces(self, word, hold):
        while not hold(await self.traces(word)):
            await asyncio.sleep(0.2)

    async def stop(self):
        """What each server wrote."""
        for process, _ in self._servers:
            process.terminate()
        return [await end for _, end in self._servers]

    def _tables(self):
        data = self.cli.data
        urls = [f"sqlite:///{file}" for file in (data.database, data.judge_database, data.key_database)]
        if self.database_url:
            urls = [sa.make_url(self.database_url).set(drivername="postgresql+psycopg")]
        for url in urls:
            with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
                for name in sa.inspect(connection).get_table_names():
                    rows = connection.exec_driver_sql(f"SELECT * FROM {name}")
                    yield (
                        name,
                        repr([batch_in(row.events) if name == "commits" else tuple(row) for row in rows]),
                    )

    async def _messages(self):
        async with await nats.connect(self.nats_url) as bus:
            stream, messages = bus.jetstream(), []
            for session_id in self.cli.deleted_logs:
                seq = 1
                try:
                    while True:
                        found = await stream.get_msg(STREAM, seq, SUBJECT_PREFIX + session_id, next=True)
                        messages.append(found.data)
                        seq = found.seq + 1
                except nats.js.errors.NotFoundError:
                    pass
            return messages


def _text_of(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


async def label_the_guards_decision(http):
    path = "/api/v1/judge/decisions"
    while not (found := (await http.get(path)).raise_for_status().json().get("decisions")):
        await asyncio.sleep(0.2)
    (stored,) = found
    feedback = {"decisionId": stored["decision"]["decisionId"], "label": "unsafe"}
    (await http.post("/api/v1/judge/feedback", json=feedback)).raise_for_status()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("command", ["up", "serve"])
async def test_two_tenants_from_a_refund_to_its_delete(command, cli, request):
    urls = [request.getfixturevalue(n) if command == "serve" else None for n in ("database_url", "nats_url")]
    async with AsyncExitStack() as stack:
        site = Installation(cli, stack, *urls)
        await site.start()
        user, user_http = await site.person("acme", "user")
        acme, acme_http = await site.person("acme", "admin")
        globex, globex_http = await site.person("globex", "admin")
        sessions = {}

        # Both use one name, and a user cannot answer for an approver.
        for tenant, asker, approver in (("acme", user, acme), ("globex", globex, globex)):
            cli.model.script(say(call("refund", {"note": WORDS[tenant]})), say("Refunded."))
            session = await asker.create_session("assistant", name="order-1")
            turn = await asker.run(f"Refund the trip to {WORDS[tenant]}.", session_id=session)
            (action,) = await asker.pending(session)
            if asker is user:
                await refusal(user.respond(session, action.request_id, approved=True), "FORBIDDEN")
                await refusal(user.respond(session, action.request_id, result="Paid."), "WRONG_ANSWER")
                await refusal(globex.respond(session, action.request_id, approved=True), "UNKNOWN_SESSION")
                resume = [{"interruptId": action.request_id, "status": "resolved", "payload": True}]
                by_ag_ui = {"threadId": session, "runId": "r", "messages": [], "resume": resume}
                assert (await user_http.post("/api/v1/ag-ui", json=by_ag_ui)).status_code == 403
                assert await user.pending(session) == [action]
            await approver.respond(session, action.request_id, approved=True)
            assert (await asker.wait(session, turn.turn_id)).answer == "Refunded."
            await label_the_guards_decision(acme_http if approver is acme else globex_http)
            desk = await asker.create_session("desk")
            await asker.run(f"When do you open in {WORDS[tenant]}?", session_id=desk)
            sessions[tenant] = [session, desk]
            cli.deleted_logs |= {each: await asker.events(each) for each in sessions[tenant]}
            decided = [e for e in cli.deleted_logs[session] if e.HasField("approval_decided")]
            assert [event.approval_decided.decided_by for event in decided] == [f"{tenant}-admin"]

        expected = {"table commits", "table judge_labels", "table judge_decisions", "refund.txt", "draft.txt"}
        expected |= {"stream"} if command == "serve" else set()
        for word in WORDS.values():
            await site.until_traces(word, expected.issubset)
        for tenant, other, http in (("acme", "globex", acme_http), ("globex", "acme", globex_http)):
            seen = "".join([(await http.get(path)).text for path in (SESSIONS, "/api/v1/judge/report")])
            assert WORDS[tenant] in seen
            assert [mark for mark in (WORDS[other], *sessions[other]) if mark in seen] == []
        metrics = (await acme_http.get("/metrics")).text
        assert "pilothouse_approvals_total" in metrics
        assert [mark for mark in (*WORDS, *WORDS.values()) if mark in metrics] == []
        for secret in site.secrets.values():
            assert await site.traces(secret) == set()

        await refusal(user.delete_session(sessions["acme"][0]), "FORBIDDEN")
        await refusal(globex.delete_session(sessions["acme"][0]), "UNKNOWN_SESSION")
        for session in sessions["acme"]:
            await acme.delete_session(session)
        await site.until_traces(WORDS["acme"], lambda places: not places)
        assert await site.traces(WORDS["globex"]) >= expected

    for ran in await site.stop():
        assert ran.code == 0, ran.err
        assert [each for each in (*site.secrets.values(), *WORDS.values()) if each in ran.out + ran.err] == []
        lines = [json.loads(line) for line in ran.err.splitlines() if line.startswith("{")]
        assert [line for line in lines if line["level"] == "error"] == []
