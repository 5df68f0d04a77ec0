"""Reads database_url. No message quotes it, since a URL that is not valid can have its password anywhere."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pilothouse._common.redaction import keep_secret
from pilothouse.errors import ConfigError

_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}
# SQLAlchemy's URLs may name a driver.
_SCHEME = re.compile(r"\Apostgres(?:ql)?(?:\+\w+)?://")
# What a URL for asyncpg may hold.
_LIBPQ_NAMES = {"ssl": "sslmode"}
_DRIVERS_OWN = ("context", "prepared_statement_cache_size", "statement_cache_size", "async_fallback")
_HOST = re.compile(r"[/@].*|[\w.-]*|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F.:]*(%[\w.-]+)?")
_SEARCH_PATH = re.compile(r"(?:\A|\s)(?:-c[\s+]*|--)search[_-]path=((?:\\.|\S)*)")
_SCHEMA = re.compile(r'"((?:[^"]|"")+)"|([^\s,"]+)')


@dataclass(frozen=True, repr=False)
class PostgresUrl:
    # libpq's connection parameters.
    parameters: dict[str, Any]
    # The search path, if one is given. It is not among the parameters, which a pooler would refuse or drop.
    schemas: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "PostgresUrl":
        parameters = _TIMEOUTS | _parameters(text.strip())
        keep_secret(parameters.get("password"), parameters.get("sslpassword"))
        wanted = parameters.get("target_session_attrs", "any")
        if wanted not in ("any", "primary", "read-write"):
            raise ConfigError("database_url must lead to the primary; use target_session_attrs=read-write")
        if wanted == "any" and "," in parameters.get("host", "") + parameters.get("hostaddr", ""):
            parameters["target_session_attrs"] = "primary"
        options = parameters.pop("options", "")
        if others := _SEARCH_PATH.sub("", options).strip():
            parameters["options"] = others
        path = re.sub(r"\\(.)", r"\1", ["", *_SEARCH_PATH.findall(options)][-1])
        schemas = (quoted.replace('""', '"') or plain.lower() for quoted, plain in _SCHEMA.findall(path))
        return cls(parameters, tuple(schemas))

    @property
    def has_password(self) -> bool:
        return any("password" in key or "secret" in key or key.endswith("_key") for key in self.parameters)

    def __str__(self) -> str:
        """For messages: the user, the hosts and the database."""
        given = self.parameters
        hosts = (given.get("host") or given.get("hostaddr", "")).split(",")
        ports = given.get("port", "").split(",")
        servers = ",".join(
            (f"[{host}]" if ":" in host else host.replace("/", "%2F")) + (port and f":{port}")
            for host, port in zip_longest(hosts, ports, fillvalue=ports[0])
        )
        user = given.get("user", "") + (":***" if "password" in given else "")
        return f"postgresql://{user}{'@' if user else ''}{servers}/{given.get('dbname', '')}"


def _parameters(text: str) -> dict[str, str]:
    """SQLAlchemy's form differs from libpq's: it repeats `host`, and leaves more characters unescaped."""
    text = _SCHEME.sub("postgresql://", text)
    for read in (_as_libpq, _as_sqlalchemy):
        try:
            parameters = read(text)
        except (psycopg.Error, sa.exc.ArgumentError, ValueError, TypeError):
            continue
        if _has_valid_servers(parameters):
            return parameters
    raise ConfigError(
        "database_url is not valid; write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE,"
        " with commas between several hosts, only libpq's parameters, and %40 for an @ in the password"
    )


def _as_libpq(text: str) -> dict[str, str]:
    parameters = {key: str(value) for key, value in conninfo_to_dict(text).items()}
    # A slash in a password makes libpq take the rest of it for the database's name.
    if _SCHEME.match(text) and re.match(r"postgresql://[^@/?]*:[^@/?]*/[^?]*@", text):
        raise ValueError
    return parameters


def _as_sqlalchemy(text: str) -> dict[str, str]:
    if not _SCHEME.match(text):
        raise ValueError
    url = sa.make_url(text).set(drivername="postgresql+psycopg")
    _, parameters = url.get_dialect()().create_connect_args(url)
    parameters = {
        _LIBPQ_NAMES.get(key, key): value for key, value in parameters.items() if key not in _DRIVERS_OWN
    }
    return _as_libpq(make_conninfo(**parameters))


def _has_valid_servers(parameters: dict[str, str]) -> bool:
    hosts, ports = (parameters.get(key, "").split(",") for key in ("host", "port"))
    servers = max(len(hosts), len(parameters.get("hostaddr", "").split(",")))
    return (
        bool(parameters)
        and len(ports) in (1, servers)
        and all(_HOST.fullmatch(host) for host in hosts)
        and all(not port or (port.isdecimal() and 0 < int(port) < 65536) for port in ports)
    )
