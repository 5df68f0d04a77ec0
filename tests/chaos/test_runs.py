"""The harness itself, on a real cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from chaos.checker.coverage import REQUIRED_WITH
from chaos.faults import KINDS, deal
from chaos.scenario import Settings
from chaos.servers import left_behind

ROOT = Path(__file__).parents[2]
SHORT_RUN = [
    "pause-runner-with-call",
    "pause-runner-in-answer",
    "kill-tools-after-effect",
    "kill-worker-after-effect",
    "pause-worker-in-check",
    "kill-session",
    "drain-runner",
    "cut-session",
    "crash-database",
    "kill-bus",
    "kill-pooler",
    "provider-500",
]

pytestmark = pytest.mark.timeout(900)


def chaos(*arguments):
    options = ["--lease", 3, "--users", 12, "--patience", 240, *arguments]
    command = [sys.executable, "-m", "tests.chaos.forking", *map(str, options)]
    # The services get this path too, and only a process with the same path can be forked.
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.terminate()
    print(output)
    assert output, "the run could not go on; its reason is on stderr"
    return process.returncode, json.loads(output.splitlines()[-1])


def test_a_short_seeded_run_is_clean():
    code, summary = chaos("--seed", 1, "--turns", 120, "--faults", len(SHORT_RUN), "--kinds", *SHORT_RUN)

    assert (summary["violations"], summary["not_exercised"], code) == ({}, [], 0)
    assert summary["turns"] >= 120
    assert summary["fault_kinds"] == dict.fromkeys(SHORT_RUN, 1)


def test_without_fencing_a_woken_runner_acts_and_the_checker_says_so():
    kinds = ["pause-runner-with-call", "pause-runner-in-answer"]

    code, summary = chaos("--no-fencing", "--no-pooler", "--turns", 12, "--faults", 3, "--kinds", *kinds)

    assert summary["violations"]["only_the_lease_holder_writes"] >= 1
    assert (summary["passed"], code) == (False, 1)


def test_a_crashing_tool_bad_schemas_and_an_outage_harm_no_other_turn():
    kinds = ["provider-outage", "crashing-tool", "bad-schemas"]

    _, summary = chaos("--turns", 12, "--faults", 3, "--outage", 15, "--kinds", *kinds)

    assert summary["violations"] == {}
    assert [name for kind in (*kinds, "pooler") for name in REQUIRED_WITH[kind] if not summary[name]] == []
    assert (summary["crash_loops"], summary["schemas_refused"] + summary["schemas_failed"]) == (1, 9)


def test_a_full_run_has_every_kind_of_fault_and_the_long_ones_once():
    dealt = deal(Settings(1, 2000, 100, list(KINDS), 32, 2, 120, True, 120, True))

    assert set(dealt) == set(KINDS)
    assert [kind for kind in sorted(KINDS) if dealt.count(kind) == 1] == ["bad-schemas", "provider-outage"]


async def test_the_poolers_other_client_finds_whatever_is_left_on_its_connection(postgres):
    async with await psycopg.AsyncConnection.connect(postgres, autocommit=True) as connection:
        assert await left_behind(connection) == set()
        await connection.execute(
            "SET lock_timeout = 5; PREPARE one AS SELECT 1; SELECT pg_advisory_lock(4711); LISTEN news"
        )

        assert len(await left_behind(connection)) == 4


def test_only_what_runs_inside_the_services_imports_more_than_the_stubs():
    modules = [
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for file in (ROOT / "chaos").rglob("*.py")
        if file.parent.name != "inside"
    ]
    program = f"import sys, {', '.join(modules)}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()

    assert {"chaos.checker.effects", "pilothouse.v1.events_pb2"} <= set(loaded)
    product = {name for name in loaded if name.startswith(("pilothouse", "chaos.inside"))}
    stubs = {name for name in product if name.endswith(("_pb2", "_pb2_grpc"))}
    assert product - stubs == {"pilothouse", "pilothouse.v1"}
