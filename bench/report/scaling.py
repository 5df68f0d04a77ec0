"""What 10,000 turns a second would need, from the measured costs of one."""

from bench.arena import OURS
from bench.measures.rounds import CPU, by_part
from bench.report.markdown import number, table
from bench.report.saved import Results

RATE = 10_000
_DAY_SECONDS = 86_400


def scaling(results: Results) -> str:
    turn, relay = results["turns"][OURS], results["relay"]
    stored = results["storage"][OURS]["bytes"]
    cpu = {f"CPU, {part}": spent for part, spent in by_part(turn, CPU).items() if part != "callers"}
    cpu["CPU, the relay alone (part of session)"] = relay["cpu_ms"]
    rows = [[title, f"{number(ms)} ms", f"{number(ms * RATE / 1000)} cores"] for title, ms in cpu.items()]
    for title, count in (
        ("Write transactions", turn["transactions"]),
        ("JetStream messages", turn["nats_messages"]),
    ):
        rows.append([title, number(count), f"{number(count * RATE)} a second"])
    for title, size in (("WAL", turn["wal_bytes"]), ("JetStream bytes", turn["nats_bytes"])):
        rows.append([title, f"{number(size / 1000)} KB", f"{number(size * RATE / 1e6)} MB a second"])
    rows.append(
        ["Stored", f"{number(stored / 1000)} KB", f"{number(stored * RATE * _DAY_SECONDS / 1e12)} TB a day"]
    )
    return (
        f"{table(['Cost', 'A turn, measured', f'{RATE:,} turns a second'], rows)}\n\n"
        f"The relay drains a backlog at {number(relay['turns_per_second'])} turns a second, "
        f"{relay['turns_per_second'] / RATE:.0%} of that rate."
    )
