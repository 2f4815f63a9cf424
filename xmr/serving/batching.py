"""Dynamic batching with no delay: a batch is the inputs that arrived while the previous batch ran.

`serve.batch` runs one function for all inputs, so a model swap could mix versions in a batch, and one
invalid input fails the whole batch. It also needs Ray, and the application runs in any ASGI server.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MAX_BATCH_SIZE = 16  # small enough that every thread gets a batch

type BatchFunction = Callable[[list[Any]], Sequence[Any]]


class PendingCall(NamedTuple):
    function: BatchFunction
    input: Any
    future: asyncio.Future[Any]


class DynamicBatcher:
    """Inputs share a batch only if their `function` compares equal, so model versions never mix."""

    def __init__(
        self,
        on_batch: Callable[[int], None] = lambda _: None,
        thread_count: int = 1,
        max_batch_size: int = MAX_BATCH_SIZE,
    ) -> None:
        self._on_batch = on_batch
        self._max_batch_size = max_batch_size
        self._queue: queue.SimpleQueue[PendingCall] = queue.SimpleQueue()
        for _ in range(thread_count):
            threading.Thread(target=self._run_forever, name="xmr-batcher", daemon=True).start()

    def submit[Input, Output](
        self, function: Callable[[list[Input]], Sequence[Output]], input_: Input
    ) -> asyncio.Future[Output]:
        future = asyncio.get_running_loop().create_future()
        self._queue.put(PendingCall(function, input_, future))
        return future

    def _run_forever(self) -> None:
        while True:
            self._run_next_batch()  # in its own frame, so that an idle thread references no old model

    def _run_next_batch(self) -> None:
        calls = [self._queue.get()]
        with contextlib.suppress(queue.Empty):
            while len(calls) < self._max_batch_size:
                calls.append(self._queue.get_nowait())
        batches = defaultdict(list)
        for call in calls:
            if not call.future.cancelled():
                batches[call.function].append(call)
        for function, batch in batches.items():
            self._on_batch(len(batch))
            outputs = _compute_outputs(function, [call.input for call in batch])
            batch[0].future.get_loop().call_soon_threadsafe(_resolve_futures, batch, outputs)


def _compute_outputs(function: BatchFunction, inputs: list[Any]) -> Sequence[Any]:
    """If the batch raises, retry each of `inputs` separately. An input's exception is its output."""
    try:
        return function(inputs)
    except Exception as error:
        return [error] if len(inputs) == 1 else [_compute_outputs(function, [one])[0] for one in inputs]


def _resolve_futures(batch: list[PendingCall], outputs: Sequence[Any]) -> None:
    for call, output in zip(batch, outputs, strict=True):
        if not call.future.done():
            (call.future.set_exception if isinstance(output, Exception) else call.future.set_result)(output)
