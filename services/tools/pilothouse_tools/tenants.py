"""Whose session a call is for, where its files are, and the instructions and skills among them."""

import functools
import hashlib
import logging
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache

from pilothouse._common.identity import DEFAULT_TENANT, tenant_file_name
from pilothouse._common.ids import is_session_id
from pilothouse._common.limits import KIB
from pilothouse._common.redaction import loggable, redact
from pilothouse._common.tasks import on_daemon_thread
from pilothouse._log.events import detached
from pilothouse._server.links import SessionLinks
from pilothouse.config import Config
from pilothouse.config._agents import USUAL_INSTRUCTIONS, ContextConfig
from pilothouse.errors import ConfigError, Refused, invalid, unavailable
from pilothouse.tools import ToolError
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_INTERNAL
from pilothouse.v1.tools_pb2 import ReadWorkspace, WorkspaceContext
from pilothouse_tools.backends.builtin.workspace import ImportedCode, Workspace
from pilothouse_tools.backends.skills import find_skills
from pilothouse_tools.limits import Limits

log = logging.getLogger(__name__)

_KNOWN_SESSIONS = 10_000
_MAX_INSTRUCTION_BYTES = 64 * KIB
_PROBLEM_BYTES = 400


class Tenants:
    """Confirms whose session a request is for. The runner's word is not enough."""

    def __init__(self, config: Config, session: SessionLinks) -> None:
        self._multi_tenant = config.access.multi_tenant
        self._session = session
        self._owners: LRUCache[str, wk.Owner] = LRUCache(_KNOWN_SESSIONS)
        self._callees = {callee for agent in config.agents.values() for callee in agent.callees}

    async def confirm(self, session_id: str, tenant: str, agent: str, *, is_plain: bool) -> wk.Owner:
        """Raises Refused unless the runner has named the session's own tenant and agent.

        `is_plain` is its word that the session has no parent, user or metadata. That spares a round trip, and
        gets the runner no more than any such session has.
        """
        if not is_session_id(session_id):
            raise invalid("the call names no session", "run one version of all the services")
        if not self._multi_tenant and tenant != DEFAULT_TENANT:
            raise invalid(
                "the call is for a tenant, but the tools service's config lacks multi_tenant",
                "give every service the same config",
            )
        if is_plain and not (self._multi_tenant or agent in self._callees):
            return wk.Owner(tenant=tenant, agent=agent)
        owner = await self._owner(session_id)
        if (owner.tenant, owner.agent) != (tenant, agent):
            raise invalid("the session has another tenant or agent", "name those of its assignment")
        return owner

    def forget(self, session_id: str) -> None:
        self._owners.pop(session_id, None)

    async def _owner(self, session_id: str) -> wk.Owner:
        if (owner := self._owners.get(session_id)) is None:
            request = wk.WorkerRequest(session_id=session_id, read_owner=wk.ReadOwner())
            owner = self._owners[session_id] = detached((await self._session.call(request)).owner)
        return owner


class Folders:
    """Where each tenant's, user's and session's files are. Tenants and sessions must have been checked."""

    def __init__(self, config: Config, root: Path, data_folder: Path) -> None:
        self._root = root = root.resolve()
        self._per_tenant = config.access.multi_tenant
        self._per_session = config.sandbox.workspace_per_session
        is_shared = not (self._per_tenant or self._per_session)
        if named := config.sandbox.sessions_folder:
            self._sessions = (config.folder / Path(named).expanduser()).resolve()
        else:
            # No tenant's name starts with a dot.
            self._sessions = data_folder / "sessions" if is_shared else root / ".sessions"
        # A call sees only its own part of these.
        self.hidden = [self._sessions] if is_shared else [self._sessions, root]
        top = self._sessions.relative_to(root).parts[:1] if self._sessions.is_relative_to(root) else (".",)
        if root.is_relative_to(self._sessions) or (self._per_tenant and not top[0].startswith(".")):
            raise ConfigError(
                f"sandbox.sessions_folder is {self._sessions}, which overlaps a workspace; "
                f"use a folder apart, such as {root / '.sessions'}"
            )
        # A tenant's folder there would be a package, imported if a library asks for its name.
        if self._per_tenant and not self._per_session and root in ImportedCode(config).places:
            raise ConfigError(
                f"multi_tenant would put tenants' files in {root}, where Pilothouse imports code from; "
                "pass a --workspace that holds nothing else"
            )

    def workspace(self, tenant: str, session_id: str, user: str = "") -> Path:
        """Makes it if need be. Raises Refused."""
        try:
            if self._per_session:
                return _make_folder(self._session_folder(tenant, session_id) / "workspace")
            if user:
                return _make_folder(self._user_folder(tenant, user))
            return _make_folder(self._root / tenant_file_name(tenant)) if self._per_tenant else self._root
        except ToolError as error:
            # Not a call's result: an earlier attempt at that call may be running on another replica.
            raise Refused(REFUSAL_REASON_INTERNAL, str(error).rstrip("."), "mend it, then resume") from None

    def temporary(self, tenant: str, session_id: str) -> Path:
        """Makes it if need be."""
        return _make_folder(self._session_folder(tenant, session_id) / "tmp")

    def erase(self, tenant: str, session_id: str) -> None:
        """Blocks."""
        _remove(self._session_folder(tenant, session_id))

    def erase_user(self, tenant: str, user: str) -> None:
        """Blocks."""
        _remove(self._user_folder(tenant, user))

    def _user_folder(self, tenant: str, user: str) -> Path:
        """Beside the sessions' folders, which no workspace shows and Python imports nothing from.

        The digest keeps users apart, whatever the disk makes of case. The rest is for whoever looks there.
        """
        readable = "-".join(re.findall(r"[a-z0-9]+", user.lower()))[:40] or "user"
        digest = hashlib.sha256(user.encode()).hexdigest()[:32]
        return self._sessions / tenant_file_name(tenant) / "users" / f"{readable}-{digest}"

    def _session_folder(self, tenant: str, session_id: str) -> Path:
        return self._sessions / tenant_file_name(tenant) / session_id


def _make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ToolError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    if folder.is_symlink():
        raise ToolError(f"{folder} is a symbolic link, not a folder.")
    return folder


def _remove(folder: Path) -> None:
    """Not rmtree, which a deep enough tree takes past the recursion limit."""
    if folder.exists() and _run("rm", "-rf", "--", folder):
        # Some programs, such as Go, leave folders that their owner may not write.
        _run("chmod", "-R", "u+rwX", "--", folder)
        if _run("rm", "-rf", "--", folder):
            raise unavailable(f"cannot remove {folder}", "check its permissions; it is tried again")


def _run(*command: str | Path) -> int:
    quiet = subprocess.DEVNULL
    return subprocess.call(command, stdin=quiet, stdout=quiet, stderr=quiet, env={})


class WorkspaceReader:
    """Reads what an agent takes from its workspace: instructions and skills."""

    def __init__(
        self, config: Config, folders: Folders, tenants: Tenants, limits: Limits, protected: Sequence[Path]
    ) -> None:
        self._config = config
        self._folders = folders
        self._tenants = tenants
        self._limits = limits
        self._protected = [path.resolve() for path in protected]

    async def read(self, agent: str, request: ReadWorkspace) -> WorkspaceContext:
        tenant = request.tenant or DEFAULT_TENANT
        owner = await self._tenants.confirm(request.session_id, tenant, agent, is_plain=True)
        # Never a user's own, where whoever chats with the agent could rewrite its instructions.
        root = self._folders.workspace(tenant, owner.parent.root_session_id or request.session_id)
        config = self._config.agents[agent].context
        exempt = self._config.tools.not_credentials
        async with self._limits.tenant_slot(tenant):
            found = await on_daemon_thread(
                lambda: read_context(Workspace(root, self._protected, exempt), config), "read-workspace"
            )
        for problem in found.problems:
            _warn_once(root, problem)
        return found


def read_context(workspace: Workspace, config: ContextConfig) -> WorkspaceContext:
    """Blocks."""
    sections, problems = [], []
    for path in config.instructions:
        if path in USUAL_INSTRUCTIONS and not workspace.has(path):
            continue
        try:
            if text := workspace.read_text(path, _MAX_INSTRUCTION_BYTES, config.encoding).strip():
                sections.append(f"# The workspace's instructions, from {path}\n\n{text}")
        except ToolError as error:
            problems.append(str(error))
    catalog = find_skills(workspace, config)
    found = WorkspaceContext(
        instructions=redact("\n\n".join(sections)),
        problems=[loggable(problem, _PROBLEM_BYTES) for problem in (*problems, *catalog.problems)],
    )
    for skill in catalog.skills.values():
        found.skills.add(name=skill.name, description=redact(skill.description))
    return found


@functools.lru_cache(maxsize=1024)
def _warn_once(root: Path, problem: str) -> None:
    log.warning("not loaded from %s: %r", root, problem)
