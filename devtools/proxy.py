"""A proxy that makes a store on this machine look far away or overloaded, and counts what passes.

    with s3_server() as s3, proxy_to(s3.endpoint, delay=0.03) as proxy:
        uri = S3(proxy.endpoint).uri("photos")
        proxy.refuse_for(8)

It passes bytes on unchanged, so signatures hold, and it works for any store that speaks plain HTTP. It runs
in a thread, so a benchmark measures its clients in other processes.
"""

import asyncio
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

_PIECE = 2**18
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")
_RANGE = re.compile(rb"\r\n(?:x-ms-)?range: *bytes=([^\r]*)")
_ACCESS_KEY = re.compile(rb" Credential=([^/]*)/")
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Too many requests.</Message></Error>"


class Request(NamedTuple):
    """A request as it was sent, such as `("GET", "/bucket/a.jpg", "0-99")`."""

    method: str
    target: str
    range: str | None


class Proxy:
    """A running proxy. Its attributes may be changed at any time.

    Attributes:
        endpoint: The URL that clients use in place of the server's.
        delay: The seconds that each request waits before it is passed on.
        refuses: A function of a `Request`, which picks those that are answered with 503.
        requests: Every request so far, the refused ones too.
        refused: How many were answered with 503.
        bytes_down, bytes_up: What the server has sent, and what it has got.
        most_at_once: The most requests that have waited out their delay at the same time.
        access_keys: Those that requests to S3 were signed with.
    """

    def __init__(self, endpoint: str, server: str, delay: float) -> None:
        self.endpoint = endpoint
        self.delay = delay
        self.refuses: Callable[[Request], bool] = lambda request: False
        self._server = urlsplit(server)
        self._refusing_until = 0.0
        self._waiting = 0
        self.reset_counts()

    def reset_counts(self) -> None:
        self.requests: list[Request] = []
        self.refused = 0
        self.bytes_down = 0
        self.bytes_up = 0
        self.most_at_once = 0
        self.access_keys: set[str] = set()

    def refuse_for(self, seconds: float) -> None:
        """Answers every request with 503, from now on for so long."""
        self._refusing_until = time.monotonic() + seconds

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        # Either side may hang up at any time, and the proxy may end.
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(
                self._server.hostname, self._server.port, limit=_PIECE
            )
            answering = asyncio.create_task(self._pass_answers(from_server, to_client))
            try:
                while True:
                    await self._pass_request(from_client, to_client, to_server)
            finally:
                answering.cancel()
                _hang_up(to_server)
        _hang_up(to_client)

    async def _pass_answers(self, from_server: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while piece := await from_server.read(_PIECE):
                self.bytes_down += len(piece)
                to_client.write(piece)
                await to_client.drain()
        _hang_up(to_client)

    async def _pass_request(
        self,
        from_client: asyncio.StreamReader,
        to_client: asyncio.StreamWriter,
        to_server: asyncio.StreamWriter,
    ) -> None:
        head = await from_client.readuntil(b"\r\n\r\n")
        headers = head.lower()
        method, target, _ = head.decode("latin-1").split(" ", 2)
        wanted = _RANGE.search(headers)
        request = Request(method, target, wanted and wanted[1].decode())
        self.requests.append(request)
        if signed := _ACCESS_KEY.search(head):
            self.access_keys.add(signed[1].decode())
        await self._wait()
        if time.monotonic() < self._refusing_until or self.refuses(request):
            self.refused += 1
            await _refuse(request, headers, from_client, to_client)
            return
        self.bytes_up += len(head)
        to_server.write(head)
        async for piece in _body(headers, from_client):
            self.bytes_up += len(piece)
            to_server.write(piece)
            await to_server.drain()

    async def _wait(self) -> None:
        self._waiting += 1
        self.most_at_once = max(self.most_at_once, self._waiting)
        await asyncio.sleep(self.delay)
        self._waiting -= 1


def _hang_up(writer: asyncio.StreamWriter) -> None:
    """Closing alone would not tell the other side, if a forked process holds a copy of the socket."""
    with suppress(OSError):
        writer.write_eof()
    writer.close()


async def _body(headers: bytes, reader: asyncio.StreamReader):
    """A request's body as it was sent, in pieces."""
    if b"\r\ntransfer-encoding: chunked" in headers:
        while size := int((line := await reader.readuntil(b"\r\n")).partition(b";")[0], 16):
            yield line + await reader.readexactly(size + 2)
        while line != b"\r\n":  # The last chunk, and any trailers.
            yield line
            line = await reader.readuntil(b"\r\n")
        yield line
    elif stated := _LENGTH.search(headers):
        length = int(stated[1])
        for start in range(0, length, _PIECE):
            yield await reader.readexactly(min(_PIECE, length - start))


async def _refuse(
    request: Request, headers: bytes, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
) -> None:
    if b"\r\nexpect: 100-continue" in headers:
        to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    async for _ in _body(headers, from_client):
        pass
    to_client.write(b"HTTP/1.1 503 Service Unavailable\r\n")
    if (
        request.method == "HEAD"
    ):  # With a Content-Type, Azure's library would parse the missing body, and abort.
        to_client.write(b"Content-Length: 0\r\n\r\n")
    else:
        to_client.write(b"Content-Type: application/xml\r\nContent-Length: %d\r\n\r\n" % len(_SLOW_DOWN))
        to_client.write(_SLOW_DOWN)


@contextmanager
def proxy_to(server: str, *, delay: float = 0.0, host: str = "127.0.0.1") -> Iterator[Proxy]:
    """Runs a proxy for the server at a URL such as `http://127.0.0.1:8333`, on a free port of `host`."""
    listener = socket.create_server((host, 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    proxy = Proxy(f"http://{host}:{listener.getsockname()[1]}", server, delay)
    loop = asyncio.new_event_loop()
    ended = asyncio.Event()

    async def serve() -> None:
        async with await asyncio.start_server(proxy._serve, sock=listener, backlog=1024):
            await ended.wait()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    thread = threading.Thread(target=run, name="proxy", daemon=True)
    thread.start()
    try:
        yield proxy
    finally:
        loop.call_soon_threadsafe(ended.set)
        thread.join()
