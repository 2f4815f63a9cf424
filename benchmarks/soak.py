"""Two replicas under a bounded mixed load: searches, bad uploads, item writes, a promotion and a prune."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator

import uvloop

from benchmarks.harness import XMR, Row, get_data_directory
from benchmarks.search_models import register_model, train_on_features
from benchmarks.serving_load import HttpConnection, ServerProcess, generate_distinct_texts, start_server
from xmr.pipelines.champion import promote_version
from xmr.pipelines.prune import prune_workspace

CLIENT_COUNT = 16
IDS_PER_CLIENT = 20  # each client reuses its ids, so that the gallery's size is bounded


class SoakTest:
    def __init__(self, service: ServerProcess, request_count: int) -> None:
        self.service, self.request_count = service, request_count
        self.sent_count = 0
        self.texts = generate_distinct_texts()
        self.failures: Counter[str] = Counter()
        self.versions: Counter[int] = Counter()
        self.written_texts: dict[str, str | None] = {}  # each id's last acknowledged text
        self.memory_mb: dict[int, float] = {}  # by tenths of the run
        directory = get_data_directory()
        self.image = base64.b64encode((directory / "ucm" / "images" / "harbor00.jpg").read_bytes()).decode()
        self.invalid_images = [
            base64.b64encode(f.read_bytes()).decode() for f in sorted((directory / "odd_images").glob("bad*"))
        ]

    async def send_request(self, connection: HttpConnection, expected: set[int], *request: object) -> dict:
        try:
            status, response = await connection.request(*request)
        except (OSError, EOFError) as error:
            connection.close()
            status, response = 0, repr(error).encode()
        if status not in expected:
            self.failures[f"{request[0]} {status} {response[:100]!r}"] += 1
        return json.loads(response) if status == 200 else {}

    async def run_client(self, client_number: int) -> None:
        with contextlib.closing(HttpConnection(self.service.port)) as connection:
            while (number := self.sent_count) < self.request_count:
                self.sent_count += 1
                if number == self.request_count // 4:
                    await asyncio.to_thread(promote_version, "soak/2")
                if number == self.request_count // 3:
                    await asyncio.to_thread(prune_workspace)
                if (number + 1) % (self.request_count // 10) == 0:
                    self.memory_mb[10 * (number + 1) // self.request_count] = self.service.memory_mb
                await self.send_next_request(
                    connection, number, f"{client_number}-{number // 100 % IDS_PER_CLIENT}"
                )

    async def send_next_request(self, connection: HttpConnection, number: int, id_: str) -> None:
        text = next(self.texts)
        if number % 100 == 0:
            if await self.send_request(
                connection, {200}, "PUT", f"/items/{id_}", {"image": self.image, "text": text}
            ):
                self.written_texts[id_] = text
        elif number % 300 == 1 and self.written_texts.get(id_ := self.find_latest_id(id_)):
            if await self.send_request(connection, {200}, "DELETE", f"/items/{id_}"):
                self.written_texts[id_] = None
        elif number % 20 == 2:
            upload = {"image": self.invalid_images[number // 20 % len(self.invalid_images)]}
            await self.send_request(connection, {400, 413, 422}, "POST", "/search", upload)
        else:
            query = {"image": self.image} if number % 100 == 3 else {"text": text}
            if response := await self.send_request(connection, {200}, "POST", "/search", query):
                self.versions[response["version"]] += 1

    def find_latest_id(self, id_: str) -> str:
        """The newest id of the same client: no other writes to it, so its order of writes is known."""
        prefix = id_.partition("-")[0] + "-"
        return next((each for each in reversed(self.written_texts) if each.startswith(prefix)), "")

    async def run(self) -> None:
        await asyncio.gather(*map(self.run_client, range(CLIENT_COUNT)))
        with contextlib.closing(HttpConnection(self.service.port)) as connection:
            for id_, text in self.written_texts.items():
                item = await self.send_request(connection, {200 if text else 404}, "GET", f"/items/{id_}")
                if item.get("text") != text:
                    self.failures["an acknowledged write was lost"] += 1


def run(quick: bool) -> Iterator[Row]:
    dataset, model = train_on_features("ucm", epochs=2)
    for _ in range(2):
        register_model("soak", model, dataset, "light")
    promote_version("soak/1")
    with start_server(*XMR, "serve", "soak", "--replicas", 2) as service:
        soak, start = SoakTest(service, 3000 if quick else 12_000), time.perf_counter()
        uvloop.run(soak.run())
        seconds = time.perf_counter() - start
    if not soak.versions[2]:
        soak.failures["the new champion never responded"] += 1
    yield Row(
        f"Failures in {soak.request_count:,} mixed requests on two replicas",
        "",
        soak.failures.total(),
        lower_is_better=True,
        target=0,
        note="; ".join(soak.failures)
        or f"{seconds:.0f} s, {len(soak.written_texts)} ids, {soak.versions[2]:,} responses by version 2",
    )
    # The minimum of three readings, since one can catch a large upload in flight.
    middle, end = (min(soak.memory_mb[tenth] for tenth in tenths) for tenths in ((4, 5, 6), (8, 9, 10)))
    yield Row(
        "Memory growth from the middle of the run to its end",
        "%",
        100 * (end / middle - 1),
        lower_is_better=True,
        target=2,
        peak_mb=max(soak.memory_mb.values()),
        note="MB after each tenth: " + " ".join(f"{each:.0f}" for each in soak.memory_mb.values()),
    )
