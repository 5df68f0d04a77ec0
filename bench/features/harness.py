"""How long pytest takes over a refund that is approved, on `pilothouse.testing`."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from bench.report.markdown import table

_TESTS = '''
import pytest
from pilothouse import Agent, tool
from pilothouse.testing import call

@tool
def refund(amount: int) -> str:
    """Pays money back."""
    return "Paid."

@pytest.mark.parametrize("amount", range(50))
def test_refund(harness, amount):
    h = harness(Agent("support", tools=[refund]), [call("refund", amount=amount), "Done."])
    h.run("Refund me.")
    assert h.approve().answer == "Done."
    h.assert_called_once("refund", amount=amount)
'''


def _pytest(target: str) -> tuple[float, list[float]]:
    """The milliseconds of the whole command, and of each test with its fixtures."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "pilothouse", target]
    subprocess.run([*command, "--junitxml=times.xml"], check=True, stdout=subprocess.DEVNULL)
    whole = time.perf_counter() - started
    cases = ElementTree.parse("times.xml").iter("testcase")
    return 1000 * whole, [1000 * float(case.attrib["time"]) for case in cases]


async def measure() -> str:
    Path("test_refund.py").write_text(_TESTS)
    _, (_, *later) = _pytest("test_refund.py")
    alone = [_pytest("test_refund.py::test_refund[0]") for _ in range(5)]
    figures = (later, [first for _, [first] in alone], [whole for whole, _ in alone])
    headings = ["p50 ms, a test", "The first in its process", "`pytest` with one test"]
    return table(headings, [list(map(statistics.median, figures))])
