"""The GPU encoder's logic, run on the CPU or with fake CUDA tensors. `benchmarks/gpu.py` uses a real GPU."""

import gc
import io
import itertools
import os
import signal
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensorMode

from xmr.encoders import base, images
from xmr.encoders.backbone import Backbone
from xmr.encoders.base import ComputeSettings
from xmr.encoders.files import ModelFiles
from xmr.encoders.gpu import decoder_pool
from xmr.encoders.gpu.encoder import NormalizingModule, create_gpu_encoder
from xmr.encoders.kinds import transformers_image, transformers_text
from xmr.encoders.pixels import PixelTransform, SquareResize
from xmr.encoders.registry import describe_text_encoder, load_encoder
from xmr.encoders.torch_network import ModelAdapter, create_forward

pytestmark = pytest.mark.usefixtures("float32_only")

HALF_PRECISION = ComputeSettings("cpu", allow_optimized=True)
TRANSFORM = PixelTransform(SquareResize(8, None, 2), (8, 8), [0.0] * 3, [1.0] * 3, {})


@pytest.fixture(autouse=True)
def limit_decoder_processes(monkeypatch):
    monkeypatch.setenv("XMR_DECODER_PROCESSES", "2")


def create_png(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(5, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((40, 50)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def create_mean_color_encoder(compute_vectors=lambda colors: colors):
    def build_module():
        return ModelAdapter(
            torch.nn.Identity(), lambda _, pixel_values: compute_vectors(pixel_values.mean((2, 3)))
        )

    return create_gpu_encoder(Backbone(None, "image", build_module, lambda: TRANSFORM), 3, HALF_PRECISION)


def list_decoder_processes():
    return [child for child in psutil.Process().children() if "decoder_pool" in " ".join(child.cmdline())]


def test_the_pipeline_matches_the_cpu_encoder(get_tiny_model, describe_image_encoder):
    spec = describe_image_encoder(get_tiny_model("dinov2"))
    backbone = transformers_image.create_backbone(ModelFiles.from_spec(spec), spec.options)
    encoder = replace(create_gpu_encoder(backbone, spec.dimension, HALF_PRECISION), batch_size=20)
    contents = [create_png(seed) for seed in range(45)]
    contents[0], contents[21], contents[44] = b"", b"<html>", contents[44][:60]
    expected_results = list(load_encoder(spec, "image", "cpu").encode_files(contents))
    assert encoder.precision == "float16"
    assert [index for index, result in enumerate(expected_results) if result.error] == [0, 21, 44]
    assert expected_results[1].thumbnail == images.create_thumbnail(images.decode(contents[1]))
    for count in (0, 3, 45):  # the first two stay in this process
        for actual, expected in zip(
            encoder.encode_files(contents[:count]), expected_results[:count], strict=True
        ):
            assert actual[1:] == expected[1:]
            if not expected.error:
                np.testing.assert_allclose(actual.vector, expected.vector, atol=0.02)
    assert list_decoder_processes()
    del encoder
    gc.collect()
    assert not psutil.wait_procs(list_decoder_processes(), timeout=60)[1]


def test_texts_match_the_cpu_encoder(get_tiny_model, sample_inputs):
    spec = describe_text_encoder(get_tiny_model("bert"))
    backbone = transformers_text.create_backbone(ModelFiles.from_spec(spec), spec.options)
    encoder = create_gpu_encoder(backbone, spec.dimension, HALF_PRECISION)
    expected = load_encoder(spec, "text", "cpu").encode(sample_inputs["text"])
    assert encoder.precision == "float16"
    np.testing.assert_allclose(encoder.encode(sample_inputs["text"]), expected, atol=0.02)


@pytest.mark.parametrize(
    "compute_vectors",
    [lambda colors: colors * 1e6, lambda colors: colors + 2000 - 2000, torch.linalg.pinv],
    ids=["overflow", "rounding", "no float16 kernel"],
)
def test_a_failed_parity_check_selects_float32(compute_vectors):
    assert create_mean_color_encoder(compute_vectors).precision == "float32"


def test_a_row_that_overflows_is_recomputed_in_float32():
    encoder = create_mean_color_encoder(lambda colors: colors * 260 * 260)  # only white exceeds 65,504
    vectors = encoder.encode([Image.new("RGB", (8, 8), color) for color in ("#333", "white")])
    assert encoder.precision == "float16"
    np.testing.assert_allclose(vectors[:, 0], [0.2 * 260**2, 260**2], rtol=2e-3)


def test_the_pipeline_reads_a_bounded_number_of_files_ahead():
    counter, content = itertools.count(), create_png(0)
    results = replace(create_mean_color_encoder(), batch_size=16).encode_files(content for _ in counter)
    assert not next(results).error and next(counter) <= 8 * 16
    results.close()


def test_only_the_file_that_crashes_its_decoder_is_rejected(monkeypatch):
    contents, send_message = [create_png(seed) for seed in range(4)], decoder_pool._send_message
    other_processes = set(list_decoder_processes())

    def send_or_crash(connection, message):
        if isinstance(message, list) and contents[2] in message:
            for process in set(list_decoder_processes()) - other_processes:
                os.kill(process.pid, signal.SIGKILL)
        send_message(connection, message)

    monkeypatch.setattr(decoder_pool, "_send_message", send_or_crash)
    pixels = np.ones((4, 8, 8, 3), dtype=np.uint8)
    results = decoder_pool.DecoderPool(TRANSFORM, 1).submit(contents, pixels).result(120)
    assert [result.error for result in results] == ["", "", decoder_pool.CRASH_ERROR, ""]
    np.testing.assert_array_equal(pixels[3], TRANSFORM.resize_to_array(images.decode(contents[3])))


def test_uint8_pixels_are_normalized_on_the_cuda_device():
    def record_input(_, pixel_values):
        seen.append((pixel_values.device.type, pixel_values.dtype, tuple(pixel_values.shape)))
        return pixel_values.mean((2, 3))

    seen = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        module = NormalizingModule(ModelAdapter(torch.nn.Identity(), record_input), TRANSFORM)
        vectors = create_forward(module, "cuda", "float16")(
            {"pixels": np.zeros((5, 8, 8, 3), dtype=np.uint8)}
        )
    assert seen == [("cuda", torch.float16, (5, 3, 8, 8))]
    assert (vectors.device.type, vectors.dtype) == ("cuda", torch.float32)


@pytest.mark.parametrize(
    ("mode", "gpu_ids", "expected"), [("driver", [], "cuda"), ("worker", [], "cpu"), ("worker", [0], "cuda")]
)
def test_a_ray_worker_uses_only_a_gpu_that_it_reserved(monkeypatch, mode, gpu_ids, expected):
    ray = SimpleNamespace(
        WORKER_MODE="worker",
        is_initialized=lambda: True,
        get_runtime_context=lambda: SimpleNamespace(worker=SimpleNamespace(mode=mode)),
        get_gpu_ids=lambda: gpu_ids,
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(base, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert ComputeSettings().device == expected
