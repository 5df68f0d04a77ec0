"""The certificates that an HTTP client trusts. Loading them is slow, so it happens once, and only for TLS."""

import functools
import ssl
from urllib.parse import urlsplit

import httpx


def ssl_context_for(url: str) -> ssl.SSLContext:
    """For a client that follows no redirects. With an `http` URL, it trusts no server."""
    return _context(urlsplit(url).scheme != "http")


@functools.cache
def _context(needs_tls: bool) -> ssl.SSLContext:
    return httpx.create_ssl_context() if needs_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
