"""The table of commands, and `main`, which turns any error into one line and an exit code."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from pilothouse._cli import exits
from pilothouse._cli.commands import (
    agent,
    check,
    gates,
    init,
    inspect,
    judge,
    keys,
    notes,
    replay,
    schedules,
    servers,
    sessions,
    timers,
    turns,
    users,
    worker,
)
from pilothouse._cli.exits import Exit
from pilothouse._cli.process import Command, bind
from pilothouse._cli.render.output import Output
from pilothouse.errors import PilothouseError

_SERVE, _CHANGE, _ACCESS = "Serve", "Change a session", "Control access"


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _hide_flag_types(parameters: Iterable[object]) -> None:
    """Typer would show `--json <bool>`, as if the flag took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


def _group(panels: Mapping[str, Mapping[str, Command]], about: str) -> typer.Typer:
    """`panels` holds the commands by name, under the headings of --help."""
    group = typer.Typer(cls=_Group, add_completion=False, help=about)
    for panel, commands in panels.items():
        for name, command in commands.items():
            register = group.command(name, cls=_Command, rich_help_panel=panel or None)
            register(bind(command, serving=panel == _SERVE))
    return group


def _named(*commands: Command) -> dict[str, Command]:
    return {command.__name__: command for command in commands}


app = _group(
    {
        "Start a project": _named(init.init),
        "Talk to an agent": _named(turns.run, turns.chat),
        _SERVE: _named(servers.up, servers.serve, worker.worker, servers.migrate),
        "Deploy": _named(check.check, replay.replay),
        "Back up and restore": _named(servers.backup, servers.restore),
        "Continue a turn": _named(
            turns.approve, turns.deny, turns.respond, turns.reconcile, turns.resume, turns.start
        ),
        _CHANGE: {
            **_named(sessions.submit, sessions.steer, sessions.inject, sessions.interrupt, sessions.cancel),
            **_named(turns.compact, sessions.budget, sessions.delete),
        },
        "Copy a session": {"fork": sessions.fork, "export": sessions.export, "import": sessions.import_},
        "Look at sessions": {
            **_named(
                inspect.sessions, inspect.waiting, inspect.transcript, inspect.pending, inspect.children
            ),
            **_named(inspect.explain, inspect.snapshot, inspect.log, inspect.watch),
            "await": inspect.wait,
            "usage": users.usage,
        },
        "Tools and webhooks": _named(inspect.tools, inspect.deliveries, inspect.redeliver),
        _ACCESS: _named(keys.whoami),
    },
    "Run AI agents as durable, steerable sessions.",
)
_queue = _group(
    {"": {"list": sessions.list_inputs, "edit": sessions.edit_input, "remove": sessions.remove_input}},
    "List, edit or remove a session's queued inputs.",
)
_goal = _group(
    {"": {"set": sessions.set_goal, "show": sessions.show_goal, "clear": sessions.clear_goal}},
    "Set, show or clear the goal that a session works toward.",
)
_schedules = _group(
    {
        "": {"list": schedules.list_schedules}
        | _named(schedules.show, schedules.create, schedules.update, schedules.pause, schedules.resume)
        | _named(schedules.run, schedules.delete)
    },
    "List, create, change, pause and run schedules.",
)
_timers = _group(
    {"": {"list": timers.list_timers, "cancel": timers.cancel}},
    "List or cancel the requests that wait for their time. `submit --after` sets one.",
)
_keys = _group(
    {"": {"create": keys.create, "list": keys.list_keys, "revoke": keys.revoke, "service": keys.service}},
    "Create, list and revoke keys.",
)
_users = _group(
    {"": _named(users.token, users.delete)}, "Make a token for one of your users, or delete them."
)
_notes = _group(
    {
        "": {
            "list": notes.list_notes,
            **_named(notes.search, notes.add, notes.correct, notes.delete, notes.versions),
        }
    },
    "List, search, correct or delete the notes that agents keep about your users.",
)
_judge = _group(
    {
        "Ask": {"ask": judge.ask, "eval": judge.evaluate, "guard": gates.guard, "load": judge.load},
        "Teach": _named(judge.teach, judge.learn, gates.question),
        "Choose a head": _named(judge.heads, judge.promote, judge.rollback),
        "Learn from use": _named(gates.report, gates.decisions, gates.feedback),
    },
    "Ask the judge, teach it, and choose which of its trained heads serve.\n\n"
    "Without --server, these start only the judge, so they work while another command or `up` has the data "
    "folder. For a cluster, pass the judge's address as --server.",
)
_agent = _group(
    {
        "Make a version": _named(agent.teach, agent.learn),
        "Choose a version": _named(agent.versions, agent.share, agent.rollback),
        "See how it does": _named(agent.report, agent.review, agent.compare),
    },
    "Teach a decision agent, roll out its versions, and monitor them.\n\n"
    "For a cluster, pass the judge's address as --server.",
)
app.add_typer(_queue, name="queue", rich_help_panel=_CHANGE)
app.add_typer(_goal, name="goal", rich_help_panel=_CHANGE)
app.add_typer(_schedules, name="schedules", rich_help_panel="Run on a schedule")
app.add_typer(_timers, name="timers", rich_help_panel=_CHANGE)
app.add_typer(_keys, name="keys", rich_help_panel=_ACCESS)
app.add_typer(_users, name="users", rich_help_panel=_ACCESS)
app.add_typer(_notes, name="notes", rich_help_panel="Manage what agents remember")
app.add_typer(_judge, name="judge", rich_help_panel="Ask and teach the judge")
app.add_typer(_agent, name="agent", rich_help_panel="Manage a decision agent")


def _print_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        Output().line(f"pilothouse {importlib.metadata.version('pilothouse')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports make many objects and little garbage.
    gc.set_threshold(100_000)
    # httpx imports its own command line, with click, rich and pygments, unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # If a standard stream is closed, fill its place, or the event loop's descriptor would take its number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:]
    found, name = _find_command(arguments)
    command = typer.main.get_command(found)
    try:
        code = command.main(arguments, name, standalone_mode=False, help_option_names=["-h", "--help"])
    except typer.TyperException as error:
        cause = " ".join(error.format_message().split()).rstrip(".?")
        Output().error(f"{cause}; see `{name} --help`")
        code = Exit.BAD_USAGE
    except PilothouseError as error:
        Output().error(str(error))
        code = exits.for_error(error)
    except UnicodeEncodeError as error:
        Output().error(f"{error.object[:80]!a} is not valid UTF-8; give it as UTF-8 text")
        code = Exit.BAD_USAGE
    except OSError as error:
        Output().error(
            f"cannot use {error.filename or 'the output'}: {error.strerror}; put that right, and repeat"
        )
        code = Exit.FAILED
    # Or Python would search all that was imported for garbage as it exits.
    atexit.register(gc.freeze)
    sys.exit(int(code))


def _find_command(arguments: list[str]) -> tuple[typer.Typer, str]:
    """Takes the command's name off `arguments`, and returns an app of that command alone, and its name.

    Typer would otherwise build every command, and load pydantic to parse the group's options.
    """
    found, name = app, "pilothouse"
    while arguments:
        groups = {group.name: group.typer_instance for group in found.registered_groups}
        if group := groups.get(arguments[0]):
            found, name = group, f"{name} {arguments.pop(0)}"
            continue
        for command in found.registered_commands:
            if command.name == arguments[0]:
                alone = typer.Typer(add_completion=False)
                alone.registered_commands.append(command)
                return alone, f"{name} {arguments.pop(0)}"
        return found, name
    arguments.append("--help")
    return found, name
