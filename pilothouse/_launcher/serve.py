"""Runs one service of a cluster."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal, assert_never

from pilothouse._common.data_folder import API_KEY_VARIABLE, SERVICE_KEY_VARIABLE, DataFolder
from pilothouse._common.identity import digest_of
from pilothouse._launcher import services
from pilothouse._launcher.discovery import resolve_config
from pilothouse._launcher.hosting import Host, Listening, Ports
from pilothouse._launcher.stores import find_store
from pilothouse._launcher.support import with_support
from pilothouse._launcher.watching import warning_of_changes
from pilothouse._server.grpc_server import Keys, Service
from pilothouse.config import Config, find_config
from pilothouse.config._secrets import keep_secrets_of
from pilothouse.errors import ConfigError

ServiceName = Literal["session", "runner", "judge", "tools"]


@asynccontextmanager
async def serve(
    name: ServiceName,
    config: Config | Path | str | None = None,
    *,
    database_url: str | None = None,
    data_dir: Path | str | None = None,
    workspace: Path | str | None = None,
    ports: Ports | None = None,
) -> AsyncIterator[Listening]:
    """Entering waits for the database, with health already answering. Peers may come later."""
    config = with_support(given := find_config(config))
    folder = DataFolder(data_dir)
    user_key = folder.key(API_KEY_VARIABLE) if name in ("session", "judge") else ""
    keys = Keys(user=user_key, service=_service_key(name, config, folder))
    keep_secrets_of(config)
    async with AsyncExitStack() as stack:
        database = find_store(config, folder, database_url).url if user_key else None
        nats_url = services.nats_url(config)
        if name == "session" and not database:
            stack.enter_context(folder.exclusively())
        if name == "judge" and not database:
            folder.create()
        key_database = (database or folder.key_database) if user_key else None
        host = Host(
            stack, keys, ports or Ports(), config=config, key_database=key_database, is_scaled=name == "judge"
        )
        service: Service
        judge_app = None
        match name:
            case "session":
                if not database:
                    folder.announce(host.listening.address)
                service = services.session(
                    config, database or folder.database, nats_url, reclaim=False, key=keys.service
                )
            case "runner":
                resolved = await resolve_config(config, {}, may_fall_back=False)
                # It would take turns that another runner could run, and fail them.
                for agent in config.agents:
                    resolved.require_model(agent)
                service = services.runner(resolved.config, keys.service)
            case "tools":
                service = services.tools(config, keys.service, folder, workspace)
            case "judge":
                judge = services.judge(config, database or folder.judge_database, nats_url)
                service, judge_app = judge, judge.http_app
            case _:
                assert_never(name)
        await host.open([service], gateway=config if name == "session" else None, judge_app=judge_app)
        stack.push_async_callback(service.stop)
        await service.start()
        async with warning_of_changes(given, "restart it to apply the change"):
            yield host.listening


def _service_key(name: ServiceName, config: Config, folder: DataFolder) -> str:
    if not config.access.services:
        return folder.key(SERVICE_KEY_VARIABLE)
    if name == "judge":
        # It calls no other service.
        return ""
    key = folder.find_key(SERVICE_KEY_VARIABLE) or ""
    if digest_of(key) not in config.access.services[name]:
        raise ConfigError(
            f"{SERVICE_KEY_VARIABLE} is not a key that [access.services] lists for {name}; "
            f"set it to one, or make one with `pilothouse keys service {name}`"
        )
    return key
