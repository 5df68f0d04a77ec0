"""The command that says whether a config is safe to deploy."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pilothouse._cli.exits import Exit
from pilothouse._cli.options import AsJson, Setup
from pilothouse._cli.render.output import Output, brief
from pilothouse._common.data_folder import DataFolder
from pilothouse._common.identity import DEFAULT_TENANT

if TYPE_CHECKING:
    from pilothouse._launcher.deploy_check import Breakage, BrokenSchedule, Report


Modules = Annotated[
    list[str] | None,
    Option(
        "--python",
        metavar="MODULE",
        help="A module or file with agents and tools that your program passes to `embedded` or "
        "`serve_tools`, or one agent as `NAME=app.py:agent`. Repeat it for several.",
        show_default=False,
    ),
]


async def check(setup: Setup, modules: Modules = None, as_json: AsJson = False) -> Exit:
    """Validate a config, and name each unfinished turn and schedule that it would break.

    It exits 1 if there is one, and 2 if the config cannot be loaded. It runs no turn and changes nothing,
    so Pilothouse may be running.
    """
    from pilothouse._launcher.deploy_check import check_deploy, load_program
    from pilothouse._launcher.stores import find_store

    config, tools = load_program(setup.config, modules or ())
    store = find_store(config, DataFolder(setup.data_dir), setup.database_url, for_sessions=True)
    if store.notice:
        Output().notice(store.notice, "yellow")
    report = await check_deploy(config, store, setup.workspace, tools)
    if as_json:
        Output().json(dataclasses.asdict(report))
    else:
        _write(Output(), report)
    return Exit.FAILED if report.broken or report.broken_schedules else Exit.OK


def _write(out: Output, report: "Report") -> None:
    for each in broken_in(report):
        out.line(heading(each), "red")
        out.line(f"  {brief(each.cause, 1000)}; {brief(each.way_out, 1000)}")
    for gap in report.not_checked:
        out.line(f"Not checked: {brief(gap, 1000)}.", "yellow")
    broken = len({(each.turn_id, each.call_id if each.status == "parked" else "") for each in report.broken})
    turns = f"{report.checked} unfinished {'turn' if report.checked == 1 else 'turns'}"
    harmed = [f"{broken} of {turns}"] if broken else []
    if count := len(report.broken_schedules):
        harmed.append(f"{count} {'schedule' if count == 1 else 'schedules'}")
    if harmed:
        out.line(f"The config is valid, but would break {' and '.join(harmed)}.")
    else:
        out.line(
            f"The config is valid, and breaks none of {turns}." if report.checked else "The config is valid."
        )


def broken_in(report: "Report") -> list["Breakage | BrokenSchedule"]:
    return [*report.broken, *report.broken_schedules]


def heading(breakage: "Breakage | BrokenSchedule") -> str:
    from pilothouse._launcher.deploy_check import BrokenSchedule

    tenant = f" of tenant {breakage.tenant}" if breakage.tenant != DEFAULT_TENANT else ""
    if isinstance(breakage, BrokenSchedule):
        return f"Schedule {breakage.name}{tenant}:"
    name = f" ({brief(breakage.session_name)})" if breakage.session_name else ""
    call = f", call to {brief(breakage.tool)}" if breakage.tool else ""
    return f"Session {breakage.session_id}{name}{tenant}, {breakage.turn_id} ({breakage.status}){call}:"
