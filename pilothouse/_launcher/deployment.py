"""Keeps a process from running an application's turns without the application's code.

On PostgreSQL any process may take any turn, and no lock keeps a stray one out. So the store remembers the
config that it was last served with, and what that program passed in Python.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

from pydantic import BaseModel

from pilothouse._launcher.stores import Role
from pilothouse._server.database import Database
from pilothouse.config import Config
from pilothouse.errors import ConfigError, StartupError
from pilothouse.plugin import Plugin
from pilothouse.provider import Provider
from pilothouse.tools import Tool
from pilothouse_session.store import MIGRATIONS
from pilothouse_session.store import deployment as store
from pilothouse_session.store.identity import has_sessions

# Takes an agent and a tool.
Offers = Callable[[str, str], bool]
Code = tuple[Sequence[Tool], Sequence[Plugin], Mapping[str, Provider]]

_NAMED_AT_MOST = 4
# For a database that is still starting.
_PATIENCE_SECONDS = {"command": 0, "program": 30, "server": math.inf}
_OTHER_CONFIG = (
    "This command has another config than the one that the database was last served with. "
    "Its own sets the budgets and webhooks of what it does."
)


class Deployment(BaseModel):
    # The digest of the config file. Empty if there is none.
    config: str = ""
    # The kind and name of each thing that a program passed.
    code: list[tuple[str, str]] = []
    # False while only commands have run turns, each with whatever config it had.
    is_served: bool = True

    @classmethod
    def of_config(cls, config: Config) -> "Deployment":
        return cls(config="".join(config._sources.values()))

    @classmethod
    def of_program(
        cls,
        config: Config,
        tools: Sequence[Tool],
        plugins: Sequence[Plugin],
        providers: Mapping[str, Provider],
    ) -> "Deployment":
        code = [
            *(
                ("agent", name)
                for name, agent in config.agents.items()
                if agent.is_from_code and not agent.python
            ),
            *(("tool", tool.name) for tool in tools),
            *(("plugin", type(plugin).__name__) for plugin in plugins),
            *(("model", name) for name in providers),
        ]
        if not (code or config.path) and config.model_fields_set:
            code.append(("object", "Config"))
        return cls(config=cls.of_config(config).config, code=code)

    def lacking(self, config: Config, offers: Offers) -> str:
        """What a process with only that config would be without. Empty if nothing."""
        plugins = {
            each.target.rpartition(":")[2] for agent in config.agents.values() for each in agent.plugins
        }
        has = {
            "agent": lambda name: name in config.agents and config.agents[name].is_from_code,
            "tool": lambda name: any(offers(agent, name) for agent in config.agents),
            "plugin": plugins.__contains__,
        }
        lacking = [f"the {kind} {name}" for kind, name in self.code if not (kind in has and has[kind](name))]
        if self.config and not config.path:
            lacking.append("its config file")
        return ", ".join(lacking[:_NAMED_AT_MOST]) + (" and more" if lacking[_NAMED_AT_MOST:] else "")


async def join(url: str, role: Role, config: Config, code: Code, offers: Offers, *, runs_turns: bool) -> str:
    """Raises ConfigError if this process must not run the store's turns. Returns any notice for a command."""
    async with _opened(url, _PATIENCE_SECONDS[role]) as database:
        text = await database.read(store.read)
        stored = Deployment.model_validate_json(text) if text else None
        own = Deployment.of_program(config, *code) if role == "program" else Deployment.of_config(config)
        if not runs_turns:
            return _OTHER_CONFIG if stored and stored.is_served and stored.config != own.config else ""
        if role == "command":
            if stored is not None or await database.read(has_sessions):
                _admit_command(stored, own, config, offers, database)
                return ""
            own.is_served = False
        # A program with any code of its own is taken for the application's next version.
        elif stored and stored.is_served and not own.code and (lacking := stored.lacking(config, offers)):
            raise ConfigError(
                f"this process would run the turns in {database.name} without {lacking}, which the "
                "application there has; give it the same, use another database, or if they are gone for "
                "good run `pilothouse migrate --forget-application`"
            )
        if own != stored:
            await database.write(store.write, own.model_dump_json())
        return ""


def _admit_command(
    stored: Deployment | None, own: Deployment, config: Config, offers: Offers, database: Database
) -> None:
    """A command runs turns only where it is sure to run them as the deployment would."""
    if stored is None:
        cause = "may lack what the services there have"
    elif not stored.is_served:
        return
    elif lacking := stored.lacking(config, offers):
        cause = f"lacks {lacking}"
    elif stored.config != own.config:
        cause = "has another config than the one that was last served"
    else:
        return
    raise ConfigError(
        f"no process in this folder is serving {database.name}, and this command {cause}, so it runs no "
        "turn there; start your application or `pilothouse up` here and repeat, or pass --server"
    )


async def forget(url: str) -> None:
    async with _opened(url, 0) as database:
        await database.write(store.write, "")


@asynccontextmanager
async def _opened(url: str, patience: float) -> AsyncIterator[Database]:
    database, deadline = Database(url), time.monotonic() + patience
    try:
        while not await database.migrate(MIGRATIONS):
            if time.monotonic() >= deadline:
                raise StartupError(
                    f"cannot reach {database.name}: {database.last_failure}; start it, or check the URL"
                )
            await asyncio.sleep(0.5)
        yield database
    finally:
        await database.close()
