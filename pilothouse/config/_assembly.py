"""Puts the agents that are declared in Python into a config, with their subagents and their models."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pilothouse._log.events import SKILL_TOOL
from pilothouse.config._agents import CODE_KEY, AgentConfig
from pilothouse.config._code import AgentCode
from pilothouse.config._declarations import CALLEE_KEYS, Declaration, declaration_of, deps_callback
from pilothouse.config._hosted import HOSTED_PROTOCOL, UNLISTED_TOOLS
from pilothouse.config._imports import import_object
from pilothouse.config._models import FOUND_MODEL, ModelConfig
from pilothouse.config._vendors import named_model
from pilothouse.errors import ConfigError

# Each is what `declaration_of` takes.
Agents = Iterable[object] | Mapping[str, object]

# A config adds to these, so that it never drops a safeguard that the code has.
_ADDED = ("ask", "deny", "plugins")
# A part of one of these means nothing alone.
_WHOLE = ("request_schema", "answer_schema", "decision")
# Of a hosted agent's model: what its framework may know of it, and what only its framework decides.
_KNOWN_KEYS = ("context_window", "images", "retries")
_ADDRESS_KEYS = ("base_url", "api_key_env", "headers", "headers_env")


def by_name(agents: Agents) -> dict[str, Declaration]:
    """Raises ConfigError."""
    if isinstance(agents, str) or not isinstance(agents, Iterable):
        raise ConfigError("agents is not a list; write agents=[...], even for one")
    named: dict[str, Declaration] = {}
    try:
        for name, each in agents.items() if isinstance(agents, Mapping) else ((None, a) for a in agents):
            declared = declaration_of(each) if name is None else _declared(name, each)
            name = declared.name if name is None else name
            if not (isinstance(name, str) and name):
                raise ValueError(f'{name!r} cannot name an agent; write agents={{"support": agent}}')
            if named.setdefault(name, declared) != declared:
                raise ValueError(f"two agents are called {name}; rename one")
    except ValueError as error:
        raise ConfigError(f"agents: {error}") from None
    return named


def assemble(
    given: dict[str, Any], passed: Mapping[str, Declaration], folder: Path
) -> tuple[dict[str, Any], list[str]]:
    """The input of a `Config` with each agent as plain keys, and the names of the models that were added.

    `passed` are the program's own agents. They come first, and stand in for what `python` names. Raises
    ValueError. What has the wrong shape is left for the validation that follows.
    """
    configured, models = given.get("agents", {}), given.get("models", {})
    if not (isinstance(configured, dict) and isinstance(models, dict)):
        return given, []
    declared = dict(passed)
    tables: dict[str, Any] = {name: configured.get(name, {}) for name in (*passed, *configured)}
    for name, entry in tables.items():
        if not isinstance(entry, dict | AgentConfig):
            if not isinstance(entry, str | int | float | list):
                declared.setdefault(name, _declared(f"agents.{name}", entry))
                tables[name] = {}
        elif name not in declared and (target := _unloaded_target(entry)):
            key = f"agents.{name}.python"
            declared[name] = _declared(key, import_object(target, folder, key))
    _add_callees(declared)
    names = {each: name for name, each in reversed(declared.items())}
    remote = _plain(given.get("tools", {}))
    remote = remote.get("remote") if isinstance(remote, dict) else None
    added = _Models({name: _named(name, entry) for name, entry in models.items()})
    for name, each in declared.items():
        if isinstance(table := _table_of(tables.get(name, {})), dict):
            keys, code = _own_keys(each, names), replace(each.code, sources=(each, *each.code.sources))
            if code.workflow:
                keys.setdefault("subagents", [other for other in {**tables, **declared} if other != name])
            if each.model and "model" not in table:
                keys["model"] = added.name_for(name, each.model, code.provider)
            if code.hosted:
                code = _hosted_code(name, code, table, added, folder)
                if code.own_models:
                    keys.setdefault("model", next(iter(code.own_models.values())))
            tables[name] = _merged(name, keys, code, table, remote if isinstance(remote, list) else [])
    added.check_tables_of_hosted()
    _lend_to_callees(declared, names, tables)
    for entry in tables.values():
        added.add_named(entry.get("model") if isinstance(entry, dict) else getattr(entry, "model", ""))
    changed = ({"agents": tables} if declared else {}) | ({"models": added.all} if added.names else {})
    return given | changed, added.names


def _declared(key: str, given: object) -> Declaration:
    try:
        return declaration_of(given)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _unloaded_target(entry: dict[str, Any] | AgentConfig) -> str:
    if isinstance(entry, AgentConfig):
        return "" if entry.is_from_code else entry.python
    return target if isinstance(target := entry.get("python"), str) else ""


def _table_of(entry: object) -> object:
    """The keys that the config itself sets."""
    if isinstance(entry, AgentConfig):
        return dict(entry.code.table) if entry.is_from_code else _plain(entry)
    return entry


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return {key: getattr(value, key) for key in value.model_fields_set}
    return value


def _add_callees(declared: dict[str, Declaration]) -> None:
    """Each under its own name, unless it has a place already."""
    waiting = list(declared.values())
    for caller in waiting:
        for callee in _callees(caller):
            if callee not in waiting:
                if declared.setdefault(callee.name, callee) != callee:
                    raise ValueError(
                        f"two agents are called {callee.name}, and {caller.name} calls one; rename one"
                    )
                waiting.append(callee)


def _callees(caller: Declaration) -> list[Declaration]:
    return [each for listed in caller.callees.values() for each in listed if not isinstance(each, str)]


def _own_keys(declared: Declaration, names: Mapping[Declaration, str]) -> dict[str, Any]:
    return dict(declared.keys) | {
        key: [each if isinstance(each, str) else names[each] for each in listed]
        for key, listed in declared.callees.items()
    }


def _hosted_code(
    name: str, code: AgentCode, table: dict[str, Any], models: "_Models", folder: Path
) -> AgentCode:
    adapter = code.hosted
    assert adapter is not None
    if adapter.answer_schema is not None and "answer_schema" in table:
        raise ValueError(f"agents.{name}.answer_schema clashes with the agent's typed output; remove one")
    if (target := table.get("deps")) and isinstance(target, str):
        function = import_object(target, folder, f"agents.{name}.deps")
        try:
            code = replace(code, deps=deps_callback(function))
        except ValueError as error:
            raise ValueError(f"agents.{name}.{error}") from None
    own = {model: models.add_hosted(name, model, each.config) for model, each in adapter.models.items()}
    return replace(code, own_models=own)


def _merged(
    name: str, keys: dict[str, Any], code: AgentCode, table: dict[str, Any], remote: list[object]
) -> dict[str, Any]:
    """The table's keys replace the agent's, one by one."""
    if code.output_type and "answer_schema" in table:
        raise ValueError(f"agents.{name}.answer_schema clashes with the agent's output_type; remove one")
    for key, value in table.items():
        if key in _ADDED and isinstance(value, list):
            keys[key] = [*keys.get(key, ()), *value]
        else:
            keys[key] = value if key in _WHOLE else _overlaid(keys.get(key), value)
    own = code.tools
    if isinstance(listed := keys.get("tools", []), list):
        if "tools" in table:
            own = [tool for tool in own if any(fnmatchcase(tool.name, str(each)) for each in listed)]
        # The config has a worker run these.
        elsewhere = [tool.name for tool in own if tool.name in remote]
        own = [tool for tool in own if tool.name not in elsewhere]
        taken = [tool.name for tool in own]
        keys["tools"] = [each for each in (*listed, *elsewhere) if each not in taken]
    keys[CODE_KEY] = replace(
        code,
        tools=own,
        remote_tools=[tool for tool in code.tools if tool.name in remote],
        instructions=None if "instructions" in table else code.instructions,
        provider=None if "model" in table else code.provider,
        table=table,
    )
    return keys


def _overlaid(own: object, given: object) -> object:
    base, over = _plain(own), _plain(given)
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return given
    return base | {key: _overlaid(base.get(key), value) for key, value in over.items()}


def _lend_to_callees(
    declared: Mapping[str, Declaration], names: Mapping[Declaration, str], tables: dict[str, Any]
) -> None:
    """A child has only the tools that its parent has or lends, and one that is given whole needs its own.

    So does any that a workflow asks, since its code chooses them, and not a model.
    """

    def lent_to(name: str) -> list[str]:
        if name not in declared or not isinstance(keys := tables[name], dict):
            return []
        called = [each for key in CALLEE_KEYS if isinstance(keys.get(key), list) for each in keys[key]]
        given = tables if declared[name].code.workflow else [names[each] for each in _callees(declared[name])]
        return [callee for callee in given if callee in called]

    def needed_below(name: str) -> list[str]:
        below = lent_to(name)
        for callee in below:
            below += [each for each in lent_to(callee) if each not in below]
        return list(dict.fromkeys(tool for callee in below for tool in _tools_of(tables[callee])))

    lends = {
        name: ["*"] if each.code.workflow else needed_below(name)
        for name, each in declared.items()
        if lent_to(name) and "lends" not in tables[name]
    }
    for name, lent in lends.items():
        tables[name]["lends"] = lent


def _tools_of(keys: dict[str, Any]) -> list[str]:
    try:
        agent = AgentConfig.model_validate(keys)
    except ValueError:
        # The whole config's validation reports it, with the agent's name.
        return []
    skills = [SKILL_TOOL] if agent.context.skills else []
    own = agent.code.tool_names
    if agent.code.hosted and agent.code.hosted.has_unlisted_tools:
        own.append(UNLISTED_TOOLS)
    return [*own, *agent.tools_and_handlers, *agent.calling_tools, *agent.lends, *skills]


def _named(name: str, entry: object) -> object:
    """A hosted agent may pick a model as it runs, which then has the name of its table."""
    is_hosted = isinstance(entry, dict) and entry.get("protocol") == HOSTED_PROTOCOL
    return {"model": name} | entry if is_hosted and isinstance(entry, dict) else entry


def _is_for_hosted(entry: object) -> bool:
    keys = _plain(entry)
    return isinstance(keys, dict) and ("model" not in keys or keys.get("protocol") == HOSTED_PROTOCOL)


class _Models:
    """The config's models, and after them those that agents bring."""

    def __init__(self, configured: Mapping[str, object]) -> None:
        self.all = dict(configured)
        self.names: list[str] = []
        self._sources: dict[str, object] = {}

    def name_for(self, agent: str, model: ModelConfig, provider: object) -> str:
        """Its name at its provider, unless another model has that."""
        source, name = provider or model, model.model
        while name == FOUND_MODEL or (name in self.all and self._sources.get(name) != source):
            name = f"{agent}/{name}"
        self._sources[name] = source
        self._add(name, model)
        return name

    def add_hosted(self, agent: str, name: str, own: ModelConfig) -> str:
        """A table of that name that names no model of its own gives this one its price and its limits."""
        model = name
        while name == FOUND_MODEL or not _is_for_hosted(self.all.get(name, {})):
            name = f"{agent}/{name}"
        given = _plain(self.all.get(name, {}))
        assert isinstance(given, dict)
        if unused := [key for key in _ADDRESS_KEYS if key in given]:
            raise ValueError(
                f"models.{name}.{unused[0]} has no effect on a hosted agent's own model; set it in its "
                f"framework, or define a whole model under another name and give that as agents.{agent}.model"
            )
        known = {key: getattr(own, key) for key in _KNOWN_KEYS if key in own.model_fields_set}
        self.all[name] = known | given | {"model": model, "protocol": HOSTED_PROTOCOL}
        self.names.append(name)
        return name

    def check_tables_of_hosted(self) -> None:
        """One that names no model, and that no hosted agent has taken, most likely has a misspelt name."""
        tables = {name: entry for name, entry in self.all.items() if isinstance(entry, dict)}
        own = [name for name in self.names if tables.get(name, {}).get("protocol") == HOSTED_PROTOCOL]
        if own and (stray := next((name for name, keys in tables.items() if "model" not in keys), None)):
            raise ValueError(
                f"models.{stray} has no model key, and no hosted agent has a model of that name; "
                f"add the key, or name the table after one of: {', '.join(dict.fromkeys(own))}"
            )

    def add_named(self, name: object) -> None:
        if isinstance(name, str) and name not in self.all and (model := named_model(name)):
            self._add(name, model)

    def _add(self, name: str, model: ModelConfig) -> None:
        if name not in self.all:
            self.all[name] = model
            self.names.append(name)
