"""Decodes and resizes images in child processes, since threads would contend for the GIL.

Each process has its own socket, and its pixels are received directly into the batch. `multiprocessing`
would send all results through one pipe, and would import the caller's main module again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from xmr.core.errors import RunError, UserError
from xmr.encoders import images
from xmr.encoders.base import EncodedFile
from xmr.encoders.pixels import PixelTransform

HEADER_BYTES = 8
CRASH_ERROR = "The image crashed its decoder."


class DecoderPool:
    """Processes start on first use, and exit when the pool is garbage-collected or its own process ends."""

    def __init__(self, transform: PixelTransform, process_count: int) -> None:
        self.transform, self.process_count = transform, process_count
        self._threads = ThreadPoolExecutor(process_count, "xmr-decoder")
        self._thread_state = threading.local()  # each thread owns one process

    def submit(self, contents: Sequence[bytes], pixels: np.ndarray) -> Future[list[EncodedFile]]:
        """Fill one row of `pixels` for each of `contents`. The results have no vectors yet."""
        return self._threads.submit(self._decode_files, contents, pixels)

    def _decode_files(self, contents: Sequence[bytes], pixels: np.ndarray) -> list[EncodedFile]:
        with contextlib.suppress(ConnectionError):
            return self._send_request(contents, pixels)
        # The process died. Retry each of `contents` separately, to find the file that caused it, if any.
        results = []
        for index, content in enumerate(contents):
            try:
                results += self._send_request([content], pixels[index : index + 1])
            except ConnectionError:
                pixels[index] = 0
                results.append(EncodedFile(None, None, CRASH_ERROR))
        return results

    def _send_request(self, contents: Sequence[bytes], pixels: np.ndarray) -> list[EncodedFile]:
        process = vars(self._thread_state).pop("process", None) or DecoderProcess(self.transform)
        _send_message(process.connection, contents)
        results: list[EncodedFile] = _receive_message(process.connection)
        _receive_into(process.connection, pixels)
        self._thread_state.process = process  # not reached if it died
        return results


class DecoderProcess:
    def __init__(self, transform: PixelTransform) -> None:
        self.connection, child_connection = socket.socketpair()
        self.connection.settimeout(None)  # overrides any `socket.setdefaulttimeout`
        with child_connection:
            process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as module; module.serve_requests()"],
                stdin=child_connection.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C interrupts only the parent
            )
        weakref.finalize(self, _stop_process, process, self.connection)
        try:
            _send_message(self.connection, transform)
            _receive_message(self.connection)
        except ConnectionError as error:
            raise RunError(
                f"An image decoder process exited at startup with code {process.wait()}."
            ) from error


def serve_requests() -> None:
    """The main function of a decoder process. Its standard input is the socket."""
    connection = socket.socket(fileno=sys.stdin.fileno())
    with contextlib.suppress(ConnectionError):  # the parent has exited
        transform: PixelTransform = _receive_message(connection)
        _send_message(connection, "ready")
        while contents := _receive_message(connection):
            pixels = np.zeros((len(contents), *transform.size[::-1], 3), dtype=np.uint8)
            results = []
            for row, content in zip(pixels, contents, strict=True):
                try:
                    image = images.decode(content)
                except UserError as error:
                    results.append(EncodedFile(None, None, str(error)))
                else:
                    row[:] = transform.resize_to_array(image)
                    results.append(EncodedFile(None, images.create_thumbnail(image)))
            _send_message(connection, results)
            connection.sendall(pixels.data)


def _stop_process(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    process.kill()
    process.wait()
    connection.close()


def _send_message(connection: socket.socket, message: Any) -> None:
    payload = pickle.dumps(message)
    connection.sendall(len(payload).to_bytes(HEADER_BYTES))
    connection.sendall(payload)


def _receive_message(connection: socket.socket) -> Any:
    _receive_into(connection, header := bytearray(HEADER_BYTES))
    _receive_into(connection, payload := bytearray(int.from_bytes(header)))
    return pickle.loads(payload)


def _receive_into(connection: socket.socket, buffer: Any) -> None:
    view = memoryview(buffer).cast("B")
    while view:
        if not (byte_count := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        view = view[byte_count:]
