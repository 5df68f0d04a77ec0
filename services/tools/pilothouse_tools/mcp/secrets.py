"""Keeps what a server is given to prove itself out of results and logs."""

import os
import re

from pilothouse.config import Config
from pilothouse.redaction import keep_secret, keep_url_secret

_SECRET_NAME = re.compile(r"key|token|secret|passw|credential|auth(?!or(?!iz))|cookie", re.IGNORECASE)


def keep_server_secrets(config: Config) -> None:
    for server in config.mcp.values():
        keep_url_secret(server.url)
        # What bash is given too is meant to be seen.
        passed = {
            name: os.environ.get(name, "") for name in server.pass_env if name not in config.tools.pass_env
        }
        values = [os.environ.get(name, "") for name in server.header_variables]
        values += [
            value
            for name, value in (passed | server.env | server.headers).items()
            if _SECRET_NAME.search(name)
        ]
        # The last word is the key itself, in a value such as `Bearer KEY`.
        keep_secret(*values, *(value.split()[-1] for value in values if value.strip()))
        keep_secret(*re.findall(r"(?i)[?&]\w*(?:key|token|secret)=([^&#]+)", server.url or ""))
