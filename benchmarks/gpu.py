"""Encoding and training on a GPU. Needs no Ray, MLflow, Lance, FAISS or network.

    python -m benchmarks.gpu [--model NAME]... [--features FILE.npz] [--device cpu --quick]

Each part runs in its own process, and a failed part does not stop the others. A preset's model that is not
cached is replaced by one of its size with random weights.
"""

from __future__ import annotations

import argparse
import io
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.gpu_training import compare_training
from xmr.core.errors import RunError, UserError
from xmr.encoders import images
from xmr.encoders.base import ComputeSettings, Encoder
from xmr.encoders.files import ModelFiles
from xmr.encoders.gpu.decoder_pool import DecoderPool
from xmr.encoders.gpu.encoder import create_gpu_encoder
from xmr.encoders.kinds import transformers_image, transformers_text
from xmr.encoders.presets import PRESETS
from xmr.encoders.pretrained import silence_transformers
from xmr.encoders.probes import CALIBRATION_TEXTS, create_check_inputs
from xmr.encoders.torch_network import create_torch_network

IMAGE_SIZES = ((256, 256), (640, 480), (1600, 1200))
DISTINCT_IMAGES = 32
PART_TIMEOUT_SECONDS = 240


def create_jpegs(size: tuple[int, int]) -> list[bytes]:
    """Crops of the probe photos. Noise gives the enlarged ones a camera's file size."""
    rng, contents = np.random.default_rng(0), []
    for photo in itertools.islice(itertools.cycle(create_check_inputs("image")[:4]), DISTINCT_IMAGES):
        left, top, right, bottom = rng.integers(80, size=4).tolist()
        pixels = np.asarray(photo.resize(size, box=(left, top, photo.width - right, photo.height - bottom)))
        noisy = (pixels + rng.integers(-6, 7, size=(*size[::-1], 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(buffer := io.BytesIO(), "JPEG", quality=85)
        contents.append(buffer.getvalue())
    return contents


def find_or_create_model(name: str) -> ModelFiles:
    import transformers

    try:
        return ModelFiles.find(name)
    except (RunError, UserError):
        if name not in [preset["image"] for preset in PRESETS.values()]:
            raise
    silence_transformers()
    torch.manual_seed(0)
    directory = Path(os.environ["XMR_HOME"], f"{Path(name).name}-random-weights")
    if "siglip" in name:  # the default configuration is the base size
        text_config = {"num_hidden_layers": 1, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 1}
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text_config))
        processor = transformers.SiglipImageProcessor(resample=2)
    else:
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        model = transformers.Dinov2Model(config)
        processor = transformers.BitImageProcessor(size={"shortest_edge": 256})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return ModelFiles.find(str(directory))


def measure_rate(process_items: Callable[[int], object], unit_count: int, seconds: float) -> float:
    """Items a second, in one call of about `seconds`, after two calls that warm up and estimate the rate."""
    count = unit_count
    for _ in range(3):
        start = time.perf_counter()
        process_items(count)
        rate = count / (time.perf_counter() - start)
        count = max(unit_count, int(rate * seconds) // unit_count * unit_count)
    return rate


def print_parity(actual: np.ndarray, expected: np.ndarray, precision: str) -> None:
    actual, expected = (v / np.linalg.norm(v.astype(float), axis=1)[:, None] for v in (actual, expected))
    cosines = (actual * expected).sum(axis=1)
    print(f"  {precision} against CPU float32: lowest cosine {cosines.min():.6f} of {len(cosines)}")


def benchmark_encoding(name: str, arguments: argparse.Namespace) -> None:
    files, device = find_or_create_model(name), arguments.device
    print(f"Encoding with {Path(files.model).name}")
    is_text_model = not files.read_config(transformers_image.CONFIG_FILE)
    if is_text_model:
        backbone = transformers_text.create_backbone(files, transformers_text.infer_options(files))
        items: list[Any] = [" ".join(pair) for pair in itertools.permutations(CALIBRATION_TEXTS, 2)]
    else:
        backbone = transformers_image.create_backbone(files, {})
        contents = create_jpegs(IMAGE_SIZES[1])
        items = list(map(images.decode, contents[: 2 if arguments.quick else None]))
    cpu_network = create_torch_network(backbone.build_module())
    dimension = cpu_network(backbone.create_batch(items[0])).shape[1]
    expected = Encoder(dimension, backbone.preprocess, cpu_network).encode(items)
    encoder: Any = create_gpu_encoder(backbone, dimension, ComputeSettings(device))
    if is_text_model:
        print_parity(encoder.encode(items), expected, encoder.precision)
        rate = measure_rate(lambda count: encoder.encode(items * (count // len(items))), len(items), 2)
        print(f"  {rate:,.0f} texts/s")
        return
    if arguments.quick:
        encoder = replace(encoder, batch_size=2)
    vectors = np.array([result.vector for result in encoder.encode_files(contents)])
    print_parity(vectors[: len(items)], expected, encoder.precision)
    compare_image_rates(backbone, encoder, arguments)


def compare_image_rates(backbone: Any, encoder: Any, arguments: argparse.Namespace) -> None:
    device, batch_size, seconds = arguments.device, encoder.batch_size, 0 if arguments.quick else 3
    dtype = getattr(torch, encoder.precision)
    module = backbone.build_module().eval().to(device, dtype)
    batch = torch.randn(batch_size, 3, *backbone.preprocess.size, device=device, dtype=dtype)
    batch = batch.contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run_network(count: int) -> None:
        [module(pixel_values=batch) for _ in range(count // batch_size)][-1].cpu()

    network_rate = measure_rate(run_network, batch_size, seconds)
    print(f"  the network alone, in batches of {batch_size} on the device: {network_rate:,.0f} images/s")
    float32_network = create_torch_network(backbone.build_module(), device)
    variants = {"one thread, float32": Encoder(encoder.dimension, backbone.preprocess, float32_network, 32)}
    for process_count in arguments.processes or [encoder.decoders.process_count]:
        decoders = DecoderPool(backbone.preprocess, process_count)
        variants[f"{process_count} decoder processes"] = replace(encoder, decoders=decoders)
    for size in IMAGE_SIZES[: 1 if arguments.quick else None]:
        contents = create_jpegs(size)
        kilobytes = np.mean(list(map(len, contents))) / 1000
        print(f"  {size[0]} x {size[1]} JPEGs of {kilobytes:.0f} kB, with thumbnails:")
        for label, variant in variants.items():

            def encode_files(
                count: int, variant: Encoder = variant, contents: list[bytes] = contents
            ) -> None:
                results = variant.encode_files(itertools.islice(itertools.cycle(contents), count))
                assert sum(result.vector is not None for result in results) == count

            is_pooled = hasattr(variant, "decoders")
            rate = measure_rate(
                encode_files, variant.batch_size * (4 if is_pooled else 1), seconds * is_pooled
            )
            print(f"    {label}: {rate:,.0f} images/s, {rate / network_rate:.0%} of the network's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", action="append", help="A transformers image or text model.")
    parser.add_argument("--processes", type=int, nargs="+", help="Decoder pool sizes to compare.")
    parser.add_argument("--features", type=Path, help="Ready features to train on; by default synthetic.")
    parser.add_argument("--methods", nargs="+", default=["dscgcn", "smcr"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["encoding", "training"])
    parser.add_argument("--quick", action="store_true", help="Tiny sizes, to test the benchmark itself.")
    arguments = parser.parse_args()
    parts: list[tuple[Callable[..., None], Any]] = []
    if arguments.only != "training":
        names = arguments.model or [PRESETS[preset]["image"] for preset in ("siglip2", "light")]
        parts += [(benchmark_encoding, name) for name in names]
    if arguments.only != "encoding":
        parts.append((compare_training, arguments.methods))
    device_name = "CPU" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device)
    print(f"{device_name}, {os.cpu_count()} cores, torch {torch.__version__}", flush=True)
    has_failed = False
    with tempfile.TemporaryDirectory() as workspace:
        os.environ.update(XMR_HOME=workspace, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
        for function, subject in parts:
            process = multiprocessing.get_context("spawn").Process(target=function, args=(subject, arguments))
            process.start()
            process.join(PART_TIMEOUT_SECONDS)
            if process.exitcode != 0:
                process.kill()
                has_failed = True
                print(f"{function.__name__} failed or timed out for {subject}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
