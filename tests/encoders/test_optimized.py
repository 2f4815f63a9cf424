import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers

from xmr.encoders import parity
from xmr.encoders.images import decode
from xmr.encoders.optimized import candidates, cpu_features
from xmr.encoders.optimized.quantize import quantize_weights
from xmr.encoders.registry import choose_encoders, describe_text_encoder, load_encoder

TOWERS = [("dinov2", "image"), ("siglip", "image"), ("siglip", "text"), ("bert", "text")]


def encode_in_float32(monkeypatch, items, modality, **choice):
    """The spec and its float32 vectors."""
    with monkeypatch.context() as patch:
        patch.setenv("XMR_ENCODER_PRECISION", "float32")
        spec = choose_encoders(**choice)[modality]
        encoder = load_encoder(spec, modality)
        assert encoder.precision == "float32"
        return spec, encoder.encode(items)


@pytest.fixture
def create_reference(get_tiny_model, sample_inputs, model_cache, monkeypatch):
    def encode_tower(name, modality):
        choice = {
            "image": get_tiny_model("dinov2"),
            "text": get_tiny_model("bert"),
            modality: get_tiny_model(name),
        }
        return encode_in_float32(monkeypatch, sample_inputs[modality], modality, **choice)

    return encode_tower


def compute_relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def read_selection(model_cache):
    [file] = model_cache.glob("*/verdict.json")
    return json.loads(file.read_text())


@pytest.mark.parametrize("max_value", [127, 63])
@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_int8_is_close_and_independent_of_the_batch(
    create_reference, sample_inputs, monkeypatch, name, modality, max_value
):
    supported_max_value = min(max_value, cpu_features.get_max_weight_value())
    monkeypatch.setattr(cpu_features, "get_max_weight_value", lambda: supported_max_value)
    monkeypatch.setattr(parity, "MEAN_ERROR_LIMIT", parity.MAX_ERROR_LIMIT)  # random weights: a small spread
    spec, expected = create_reference(name, modality)
    encoder = load_encoder(spec, modality, "cpu", threads=2)
    vectors = encoder.encode(sample_inputs[modality])
    assert (
        encoder.precision == "int8"
        and 0 < compute_relative_errors(vectors, expected).max() < 5 / supported_max_value
    )
    with ThreadPoolExecutor(4) as threads:
        unbatched = np.vstack(list(threads.map(lambda item: encoder.encode([item]), sample_inputs[modality])))
    assert compute_relative_errors(unbatched, vectors).max() < 1e-5


@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_a_failed_check_falls_back_to_an_exact_graph(
    create_reference, sample_inputs, model_cache, monkeypatch, name, modality
):
    monkeypatch.setattr(parity, "MEAN_ERROR_LIMIT", 1e-4)
    spec, expected = create_reference(name, modality)
    assert (
        compute_relative_errors(
            load_encoder(spec, modality, "cpu").encode(sample_inputs[modality]), expected
        ).max()
        < 1e-5
    )
    assert list(read_selection(model_cache)["trials"]) == ["onnx int8", "onnx mixed int8", "onnx float32"]
    assert read_selection(model_cache)["runtime"] == "onnx"


@pytest.mark.parametrize("change", [{"is_decoder": True}, {"hidden_act": "silu"}])
def test_a_variant_that_the_graph_gets_wrong_stays_with_torch(
    get_tiny_model, copy_tiny_model, sample_inputs, model_cache, monkeypatch, change
):
    directory = copy_tiny_model("bert", {"config.json": change})
    spec, expected = encode_in_float32(
        monkeypatch, sample_inputs["text"], "text", image=get_tiny_model("dinov2"), text=str(directory)
    )
    assert (
        compute_relative_errors(
            load_encoder(spec, "text", "cpu").encode(sample_inputs["text"]), expected
        ).max()
        < 1e-5
    )
    assert read_selection(model_cache)["runtime"] == "torch" and read_selection(model_cache)["trials"]


@pytest.mark.parametrize("is_supported", [True, False])
def test_other_image_models_use_bfloat16_only_where_the_cpu_has_it(
    create_reference, sample_inputs, monkeypatch, is_supported
):
    monkeypatch.setattr(cpu_features, "has_bfloat16", lambda: is_supported)
    spec, expected = create_reference("clip", "image")
    encoder = load_encoder(spec, "image", "cpu")
    vectors = encoder.encode(sample_inputs["image"])
    assert (
        encoder.precision == ("bfloat16" if is_supported else "float32")
        and compute_relative_errors(vectors, expected).max() < 0.03
    )
    assert compute_relative_errors(encoder.encode(sample_inputs["image"][:1]), vectors[:1]).max() < 1e-5


def test_workers_that_start_together_convert_once(create_reference, model_cache, monkeypatch):
    spec, _ = create_reference("bert", "text")
    calls, convert = [], candidates.find_fastest_backend
    monkeypatch.setattr(
        candidates, "find_fastest_backend", lambda *arguments: calls.append(1) or convert(*arguments)
    )

    def start_worker(_=None):
        return load_encoder(spec, "text", "cpu").precision

    with ThreadPoolExecutor(4) as workers:
        assert list(workers.map(start_worker, range(4))) == ["int8"] * 4 and len(calls) == 1
    next(model_cache.glob("*/model.onnx")).write_bytes(b"truncated")
    assert start_worker() == "int8" and len(calls) == 2
    monkeypatch.setattr(cpu_features, "get_features", lambda: ("another CPU",))
    start_worker()
    assert len(calls) == 3


def test_a_cache_that_is_not_writable_is_tolerated(create_reference, tmp_path, monkeypatch):
    spec, _ = create_reference("bert", "text")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XMR_CACHE", str(tmp_path / "file" / "below"))
    assert load_encoder(spec, "text", "cpu").precision == "int8"


def test_outlier_channels_cost_little_precision():
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(96, 32)), rng.normal(size=(200, 96))
    x[:, [5, 70]] *= 300
    quantized = quantize_weights(weight, x, 127)
    smooth = x * quantized.smoothing
    step = np.abs(smooth).max(axis=1, keepdims=True) / 127
    actual = (
        step * np.rint(smooth / step) @ (quantized.values * quantized.scales)
        + x[:, quantized.outliers] @ weight[quantized.outliers]
    )
    assert quantized.outliers.tolist() == [5, 70]
    assert np.abs(actual - x @ weight).mean() < 0.1  # plain int8 gives about 4


@pytest.mark.parametrize("preset", ["light", "siglip2"])
def test_the_presets_keep_their_vectors_on_real_data(data, monkeypatch, preset):
    files = [sorted(data.glob(pattern))[0] for pattern in ("ucm/**/*.jpg", "coco/**/*.jpg")]
    real_inputs = {
        "image": [decode(file.read_bytes()) for file in files],
        "text": ["Giraffe", "boats in a harbor"],
    }
    for modality, items in real_inputs.items():
        spec = choose_encoders(preset)[modality]
        optimized = load_encoder(spec, modality, "cpu")
        with monkeypatch.context() as patch:
            patch.setenv("XMR_ENCODER_PRECISION", "float32")
            expected = load_encoder(spec, modality, "cpu").encode(items)
        limit = 0.1 if cpu_features.get_max_weight_value() == 127 else 0.15  # 7-bit weights without VNNI
        assert compute_relative_errors(optimized.encode(items), expected).max() < limit


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_optimized_encoder_starts_without_torch(copy_tiny_model, model_cache, dtype):
    directory = copy_tiny_model("bert")
    transformers.AutoModel.from_pretrained(directory, dtype=dtype).save_pretrained(directory)
    spec = describe_text_encoder(str(directory))
    program = (
        "import sys; from xmr.encoders.registry import describe_text_encoder, load_encoder;"
        "from xmr.encoders.text_diagnostics import diagnose_texts;"
        "spec = describe_text_encoder(sys.argv[1]); diagnose_texts(spec, ['a kite']);"
        "load_encoder(spec, 'text', 'cpu').encode(['a kite']);"
        "print(sorted({'torch', 'transformers', 'onnx'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, spec.model]).strip() == b"[]"


def test_a_directory_saved_by_transformers_5_is_optimized(
    copy_tiny_model, describe_image_encoder, model_cache
):
    directory = copy_tiny_model("siglip")
    transformers.SiglipProcessor(
        transformers.AutoImageProcessor.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    ).save_pretrained(directory)
    (directory / "preprocessor_config.json").unlink()
    assert describe_image_encoder(directory).options == {"preprocessing": "processor_config.json"}
    assert read_selection(model_cache)["runtime"] == "onnx"


def test_the_presets_specs_are_stable(data):
    """They are the keys of users' feature caches."""
    siglip, light = choose_encoders("siglip2"), choose_encoders("light")
    assert {spec.kind for spec in (siglip.image, siglip.text, light.text)} == {"transformers"}
    assert siglip.image.options == {}
    fields = ("max_tokens", "pad", "lowercase", "pooling", "normalize")
    assert siglip.text.options == dict(zip(fields, (64, True, True, "model", False), strict=True))
    assert light.text.options == dict(zip(fields, (256, False, False, "mean", True), strict=True))
