"""Tiny models with random weights, saved as users' local directories are."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from xmr.encoders.probes import CALIBRATION_TEXTS, CHECK_TEXTS
from xmr.encoders.registry import choose_encoders

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
TEXT = SIZES | {"vocab_size": 200, "max_position_embeddings": 24, "bos_token_id": 2, "eos_token_id": 3}


def save_tokenizer(directory):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *sorted(set(" ".join(CHECK_TEXTS + CALIBRATION_TEXTS).split())),
    ]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(directory)


def build_model(name):
    import transformers as hf

    square = {"height": 32, "width": 32}
    cropping = {"size": {"shortest_edge": 36}, "crop_size": square}
    towers = {"text_config": TEXT, "vision_config": VISION}
    match name:
        case "bert":
            return hf.BertModel(hf.BertConfig(**TEXT)), None
        case "gpt2":
            return hf.GPT2Model(hf.GPT2Config(**TEXT)), None
        case "dinov2":
            return hf.Dinov2Model(hf.Dinov2Config(**VISION | {"image_size": 56})), hf.BitImageProcessor(
                **cropping
            )
        case "siglip":
            return hf.SiglipModel(hf.SiglipConfig(**towers)), hf.SiglipImageProcessor(size=square)
        case "clip":
            return hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=16)), hf.CLIPImageProcessor(**cropping)
        case "vit":  # a classifier, whose checkpoint has no pooling layer
            return hf.ViTForImageClassification(hf.ViTConfig(**VISION)), hf.ViTImageProcessor(size=square)
        case "mae":  # masks random patches, in evaluation mode too
            return hf.ViTMAEModel(hf.ViTMAEConfig(**VISION)), hf.ViTImageProcessor(size=square)
        case "resnet":
            config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 1])
            return hf.ResNetModel(config), hf.ConvNextImageProcessor(size={"shortest_edge": 32})


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """`get_tiny_model("bert")` returns the directory of such a model."""
    root = tmp_path_factory.mktemp("models")

    def get_directory(name):
        import torch

        directory = root / name
        if not directory.exists():
            torch.manual_seed(0)
            model, processor = build_model(name)
            for weights in model.parameters():  # as built, biases are 0 and scales 1, which hides mistakes
                weights.data += 0.05 * torch.randn_like(weights)
            model.save_pretrained(directory)
            if processor:
                processor.save_pretrained(directory)
            if name in ("bert", "gpt2", "siglip", "clip"):
                save_tokenizer(directory)
        return str(directory)

    return get_directory


@pytest.fixture
def copy_tiny_model(get_tiny_model, tmp_path):
    """Returns the directory of a copy, with `changes` merged into its JSON files."""

    def copy_model(name, changes=None):
        directory = shutil.copytree(get_tiny_model(name), tmp_path / name)
        for file_name, fields in (changes or {}).items():
            file = directory / file_name
            file.write_text(json.dumps(json.loads(file.read_text()) | fields))
        return directory

    return copy_model


@pytest.fixture
def describe_image_encoder():
    return lambda name: choose_encoders("paper", image=str(name), training_texts=lambda: ["word"]).image


@pytest.fixture
def model_cache(tmp_path, monkeypatch):
    """An empty cache of converted encoders."""
    monkeypatch.setenv("XMR_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("XMR_ENCODER_PRECISION", raising=False)
    return tmp_path / "cache" / "encoders"


@pytest.fixture
def float32_only(monkeypatch, tmp_path_factory):
    """Disables the optimized backends. Tests share the cached check results."""
    monkeypatch.setenv("XMR_CACHE", str(tmp_path_factory.getbasetemp() / "encoder-checks"))
    monkeypatch.setenv("XMR_ENCODER_PRECISION", "float32")


@pytest.fixture(scope="session")
def sample_inputs():
    rng = np.random.default_rng(0)
    patterns = [Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)) for _ in range(4)]
    sizes = [(64, 48), (45, 90), (32, 32), (100, 100)]
    return {
        "image": [pattern.resize(size) for pattern, size in zip(patterns, sizes, strict=True)],
        "text": ["green apple", "a child flying a kite", "brown dog", "violin", "the dog " * 40],
    }
