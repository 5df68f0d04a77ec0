"""The judge's commands and ports, and the examples in its docs."""

import json
import re
import shlex

import httpx

from tests.cli.harness import finish, read_until
from tests.judge.tickets import DESK, FEW, PARCEL, ROWS
from tests.support.user_code import documented

GUIDE = "guides/judge.md"


def save(cli, rows):
    (cli.folder / "desk.json").write_text(json.dumps(DESK))
    (cli.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


async def test_the_teaching_guide_runs_against_a_judge_that_is_alone(cli):
    cli.config_file.unlink()
    (cli.folder / "team.json").write_text(documented(GUIDE, "json", "criteria"))
    (cli.folder / "tickets.csv").write_text(documented(GUIDE, "csv", "state,label"))
    (cli.folder / "fresh.csv").write_text("state,label\nI want my money back,billing\n")
    server = await cli.spawn("serve", "judge", "--port", 0, "--http-port", 0)
    address, http_address = re.findall(r"127\.0\.0\.1:\d+", await read_until(server.stdout, "service-key\n"))

    ran = {}
    for line in documented(GUIDE, "sh", "tickets.csv").splitlines():
        _, *arguments = shlex.split(line, comments=True)
        ran[arguments[1]] = await cli(*arguments, "--server", address)
        assert ran[arguments[1]].code == 0, ran[arguments[1]].err

    assert "Promoted v1" in ran["teach"].out
    assert "Training..." in ran["teach"].err
    assert ran["ask"].documents[0]["choice"] == "shipping"
    assert all(word in ran["eval"].out for word in ("100.0%", "MACRO-F1", "ECE", "BRIER", "COVERAGE", "#|"))
    assert (cli.folder / "reliability.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"Serving v1.*\n.*TAUGHT BY.*\n\* +v1 +people", ran["heads"].out)
    assert "served by untaught" in ran["rollback"].out
    assert "served by v1" in ran["promote"].out
    async with httpx.AsyncClient(base_url=f"http://{http_address}", trust_env=False) as http:
        assert (await http.get("/readyz")).status_code == 200
        assert (await http.get("/v1/models")).status_code == 401
    server.terminate()
    assert (await finish(server)).code == 0


async def test_teaching_works_beside_up_whose_http_port_then_serves_the_head(cli):
    save(cli, ROWS)
    server = await cli.spawn("up", "--port", 0, "--judge-http-port", 0, PILOTHOUSE_API_KEY="key")
    banner = await read_until(server.stdout, "PILOTHOUSE_API_KEY")
    address, http_address = re.findall(r"(?:gRPC|Judge HTTP) +(\S+)", banner)

    taught = await cli("judge", "teach", "--question", "desk.json", "rows.jsonl")

    assert re.search(
        r"HEAD +ACCURACY +MACRO-F1 +ECE.*\nv1 +\d.*\nuntaught \(no reader\) +\d.*\nPromoted v1", taught.out
    )
    remote = ("--question", "desk.json", "--server", address)
    (listed,) = (await cli("judge", "heads", "--json", *remote, PILOTHOUSE_API_KEY="key")).documents
    assert (listed["serving"], listed["labels"]) == ("v1", len(ROWS))
    (asked,) = (await cli("judge", "ask", "-", *remote, stdin=PARCEL, PILOTHOUSE_API_KEY="key")).documents
    async with httpx.AsyncClient(trust_env=False, headers={"Authorization": "Bearer key"}) as http:
        body = {"state": PARCEL, "questions": {"desk": DESK}}
        response = await http.post(f"http://{http_address}/v1/systemone", json=body)
    assert response.json()["answers"] == {"desk": asked}
    assert asked["choice"] == "south"


async def test_a_bad_row_is_one_line_that_names_it(cli):
    save(cli, [*FEW, {"state": "Hello.", "label": "east"}])
    ran = await cli("judge", "teach", "--question", "desk.json", "rows.jsonl")
    ran.assert_refused(2, "line 5 of rows.jsonl", "'east'", "north, south")
