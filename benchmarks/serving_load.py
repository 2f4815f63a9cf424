"""Starts servers on loopback, and loads them from a client that uses little CPU time."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import uvloop

from benchmarks.harness import get_data_directory

START_TIMEOUT_SECONDS = 240


@dataclass(frozen=True)
class ServerProcess:
    port: int
    process: psutil.Process

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    @property
    def memory_mb(self) -> float:
        return sum(process.memory_full_info().pss for process in self.processes) / 1e6


@contextlib.contextmanager
def start_server(*command: object, **environment: str) -> Iterator[ServerProcess]:
    """Adds `--port`, and waits until /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | environment)
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not uvloop.run(_is_healthy(port)):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(arguments)} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.25)
            yield ServerProcess(port, psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


class HttpConnection:
    """HTTP/1.1 with keep-alive, for responses with a Content-Length."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def request(self, method: str, path: str, body: object = None) -> tuple[int, bytes]:
        reader, writer = self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        content = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\nContent-Type: application/json\r\n"
        )
        writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        response = await reader.readexactly(int(headers.partition(b"content-length:")[2].partition(b"\r")[0]))
        if b"connection: close" in headers:
            self.close()
        return int(headers[9:12]), response

    def close(self) -> None:
        if self.streams:
            self.streams[1].close()
            self.streams = None


async def _is_healthy(port: int) -> bool:
    with (
        contextlib.suppress(OSError, EOFError, ValueError),
        contextlib.closing(HttpConnection(port)) as connection,
    ):
        return (await connection.request("GET", "/health"))[0] == 200
    return False


def generate_distinct_texts() -> Iterator[str]:
    """Real captions of about a dozen arguments, each made unique by a number."""
    lines = (get_data_directory() / "ucm" / "pairs.jsonl").read_text().splitlines()
    captions = sorted({text for line in lines for text in json.loads(line)["text"]})
    for number in itertools.count():
        yield f"{captions[number * 7919 % len(captions)].rstrip(' .')} {number}"


@dataclass(frozen=True)
class LoadResult:
    per_second: float
    median_ms: float


def measure_load(port: int, path: str, bodies: Iterator[object], clients: int, seconds: float) -> LoadResult:
    """Each client sends its next request when the previous one completes. Every response must be a 200."""
    latencies: list[float] = []

    async def run_client() -> None:
        with contextlib.closing(HttpConnection(port)) as connection:
            while (sent := time.perf_counter()) < start + seconds:
                status, response = await connection.request("POST", path, next(bodies))
                if status != 200:
                    raise RuntimeError(f"{path} answered {status}: {response[:300]!r}")
                latencies.append(time.perf_counter() - sent)

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(clients)))

    start = time.perf_counter()
    uvloop.run(run_clients())
    return LoadResult(len(latencies) / (time.perf_counter() - start), 1000 * statistics.median(latencies))
