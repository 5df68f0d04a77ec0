"""A proxy, of HTTP and SOCKS 5, that takes every connection to one local server, whatever its host."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import trustme


@dataclass
class Tunnel:
    address: str
    # Lets a client trust the certificates of the hosts that it stands in for.
    authority_file: str
    hosts: list[str] = field(default_factory=list)

    @property
    def variables(self):
        return {"HTTPS_PROXY": f"http://{self.address}", "SSL_CERT_FILE": self.authority_file}


@asynccontextmanager
async def tunnel_to(url, folder):
    authority, tasks = trustme.CA(), set()
    authority.cert_pem.write_to_path(folder / "authority.pem")

    async def serve(reader, writer):
        tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            host, port = await _handshake(reader, writer)
            tunnel.hosts.append(host)
            if port == 443:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                authority.issue_cert(host).configure_cert(context)
                await writer.start_tls(context)
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
            await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        tunnel = Tunnel(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", str(folder / "authority.pem"))
        yield tunnel
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)


async def _handshake(reader, writer):
    if await reader.readexactly(1) != b"\x05":
        host, _, port = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().rpartition(":")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return host, int(port)
    await reader.readexactly((await reader.readexactly(1))[0])
    writer.write(b"\x05\x00")
    assert await reader.readexactly(4) == b"\x05\x01\x00\x03", "the host is not given by its name"
    host = await reader.readexactly((await reader.readexactly(1))[0])
    port = int.from_bytes(await reader.readexactly(2))
    writer.write(b"\x05\x00\x00\x01" + bytes(6))
    return host.decode(), port


async def _copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
