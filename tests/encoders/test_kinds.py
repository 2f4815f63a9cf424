"""Each kind of encoder in float32, against its library used in the ordinary way."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.core.errors import UserError
from xmr.encoders.registry import choose_encoders, describe_text_encoder, load_encoder

pytestmark = pytest.mark.usefixtures("float32_only")


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(
        actual, expected.detach().numpy(), atol=tolerance * float(expected.detach().abs().max())
    )


@pytest.mark.parametrize("name", ["dinov2", "siglip", "clip", "vit", "resnet"])
def test_image_models_give_their_pooled_output(get_tiny_model, sample_inputs, name, describe_image_encoder):
    pixels = transformers.AutoImageProcessor.from_pretrained(get_tiny_model(name))(
        sample_inputs["image"], return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(get_tiny_model(name))
    output = getattr(model, "get_image_features", model)(**pixels)
    expected = output.last_hidden_state[:, 0] if name == "vit" else output.pooler_output.flatten(1)
    # Pillow and torchvision round a resized pixel differently.
    assert_close(
        load_encoder(describe_image_encoder(get_tiny_model(name)), "image").encode(sample_inputs["image"]),
        expected,
        2e-2,
    )


@pytest.mark.parametrize("name", ["bert", "gpt2", "siglip", "clip"])
def test_text_models_match_a_padded_batch(get_tiny_model, sample_inputs, name):
    tokens = transformers.AutoTokenizer.from_pretrained(get_tiny_model(name))(
        sample_inputs["text"], padding="max_length", truncation=True, max_length=24, return_tensors="pt"
    )
    model, ids, mask = (
        transformers.AutoModel.from_pretrained(get_tiny_model(name)),
        tokens.input_ids,
        tokens.attention_mask,
    )
    if name in ("siglip", "clip"):
        expected = model.get_text_features(ids, None if name == "siglip" else mask).pooler_output
    else:
        states = model(ids, attention_mask=mask).last_hidden_state
        expected = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    spec = choose_encoders(image=get_tiny_model("dinov2"), text=get_tiny_model(name)).text
    assert_close(load_encoder(spec, "text").encode(sample_inputs["text"]), expected)


def test_only_two_towers_of_one_model_are_aligned(get_tiny_model):
    assert choose_encoders(image=get_tiny_model("siglip"), text=get_tiny_model("siglip")).aligned
    assert not choose_encoders(
        image=get_tiny_model("siglip"), text=get_tiny_model("bert")
    ).aligned  # equally wide


def test_unusual_texts_give_finite_vectors(get_tiny_model):
    encoder = load_encoder(
        choose_encoders(image=get_tiny_model("siglip"), text=get_tiny_model("siglip")).text, "text"
    )
    vectors = encoder.encode(["Green APPLE", "green apple", "", "\ud83d", "\0", "x" * 10**7])
    assert np.isfinite(vectors).all() and np.allclose(vectors[0], vectors[1], atol=1e-5)
    assert encoder.encode([]).shape == (0, 64)


def test_a_timm_directory(tmp_path, sample_inputs, describe_image_encoder):
    import timm

    model = timm.create_model("test_resnet").eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(torch.stack([transform(image) for image in sample_inputs["image"]]))
    spec = describe_image_encoder(str(tmp_path))
    assert spec.kind == "timm"
    assert_close(
        load_encoder(spec, "image").encode(sample_inputs["image"]),
        model.forward_head(features, pre_logits=True),
    )


def test_vgg19_gives_fc7_from_a_local_file(tmp_path, sample_inputs, describe_image_encoder):
    from torchvision.models import VGG19_Weights, vgg19

    model, outputs = vgg19(init_weights=False).eval(), []
    for layer in model.features:  # the default initialization would lose the signal
        if hasattr(layer, "weight"):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(model.state_dict(), file := tmp_path / "vgg19.pth")
    model.classifier[4].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    model(VGG19_Weights.IMAGENET1K_V1.transforms()(sample_inputs["image"][0])[None])
    spec = describe_image_encoder(f"vgg19:{file}")
    assert spec.dimension == 4096
    assert_close(load_encoder(spec, "image").encode(sample_inputs["image"][:1]), outputs[0])
    file.unlink()  # half a gigabyte


@pytest.mark.parametrize("content", [b"", b"<html>", None])
def test_another_file_is_not_taken_for_vgg19(tmp_path, content, describe_image_encoder):
    file = tmp_path / "weights.pth"
    torch.save({"other": torch.zeros(1)}, file) if content is None else file.write_bytes(content)
    with pytest.raises(UserError, match="not the state dict"):
        describe_image_encoder(f"vgg19:{file}")


def test_a_bag_of_words_counts_the_most_common_training_words(get_tiny_model):
    texts = ["Red fox, red!", "a red CAFÉ", "café 猫狗", "fox 猫"]
    pair = choose_encoders(image=get_tiny_model("dinov2"), text="words:4", training_texts=lambda: iter(texts))
    stored = EncoderPair.model_validate_json(pair.model_dump_json()).text
    assert stored.options["vocabulary"] == ["café", "fox", "red", "猫"]
    vectors = load_encoder(stored, "text").encode(["red red Cafe\u0301 黑猫", "unknown"])
    assert vectors.tolist() == [[1, 0, 2, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("benchmark", "size"), [("nuswide", 1000), ("mirflickr", 1386), ("coco", 2000), (None, 1000)]
)
def test_the_vocabulary_has_the_papers_size(get_tiny_model, benchmark, size):
    words = [f"w{number}" for number in range(3000)]
    assert (
        choose_encoders("paper", get_tiny_model("dinov2"), None, lambda: words, benchmark).text.dimension
        == size
    )


def test_a_changed_or_missing_directory_is_refused(get_tiny_model, tmp_path, describe_image_encoder):
    directory = shutil.copytree(get_tiny_model("dinov2"), tmp_path / "model")
    spec = describe_image_encoder(str(directory))
    (directory / "preprocessor_config.json").write_text("{}")
    with pytest.raises(UserError, match="has changed"):
        load_encoder(spec, "image")
    shutil.rmtree(directory)
    with pytest.raises(UserError, match="is missing"):
        load_encoder(spec, "image")


def test_a_model_with_weights_missing_is_refused(get_tiny_model, tmp_path, describe_image_encoder):
    directory = shutil.copytree(get_tiny_model("dinov2"), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    deeper = {key: value for key, value in config.items() if not key.startswith(("out_", "stage_"))}
    (directory / "config.json").write_text(json.dumps(deeper | {"num_hidden_layers": 3}))
    with pytest.raises(UserError, match="lacks weights"):
        describe_image_encoder(str(directory))


def test_wrong_choices_name_their_cause(get_tiny_model, tmp_path):
    for choice, cause in [
        ({"preset": "best"}, "Choose from siglip2, light, paper"),
        ({"image": get_tiny_model("bert")}, "not an image model"),
        ({"image": get_tiny_model("dinov2"), "text": get_tiny_model("dinov2")}, "not a text model"),
        ({"image": str(tmp_path)}, "no config.json"),
        ({"image": str(tmp_path / "absent")}, "does not exist"),
        ({"image": "vgg19:absent.pth"}, "does not exist"),
        ({"image": get_tiny_model("dinov2"), "text": "words"}, "no words"),
    ]:
        with pytest.raises(UserError, match=cause):
            choose_encoders(**choice)
    for kind, cause in [("ready", "by id or by features"), ("newer", "Upgrade xmr")]:
        with pytest.raises(UserError, match=cause):
            load_encoder(EncoderSpec(kind=kind, dimension=3), "text")


def test_a_model_that_is_not_deterministic_is_refused(get_tiny_model, describe_image_encoder, monkeypatch):
    for precision in ("float32", "auto"):
        monkeypatch.setenv("XMR_ENCODER_PRECISION", precision)
        with pytest.raises(UserError, match="not deterministic"):
            describe_image_encoder(get_tiny_model("mae"))


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
@pytest.mark.parametrize("rotation", [0, 90])
def test_long_images_are_not_cropped_except_by_old_specs(
    get_tiny_model, describe_image_encoder, name, rotation
):
    banners = [Image.new("RGB", (100, 400), color) for color in ("red", "blue")]
    for banner in banners:
        banner.paste("white", (0, 80, 100, 320))
    banners = [banner.rotate(rotation, expand=True) for banner in banners]
    spec = describe_image_encoder(get_tiny_model(name))
    assert not np.allclose(*load_encoder(spec, "image").encode(banners), atol=1e-2)
    old_spec = spec.model_copy(update={"options": {}})
    assert np.allclose(*load_encoder(old_spec, "image").encode(banners), atol=1e-5)


def test_a_crop_larger_than_the_resized_image_is_left_to_the_library(copy_tiny_model, describe_image_encoder):
    directory = copy_tiny_model("dinov2", {"preprocessor_config.json": {"size": {"shortest_edge": 24}}})
    assert describe_image_encoder(directory).options["preprocessing"] == "library"


def test_tokenizer_settings_outside_tokenizer_json_are_applied(copy_tiny_model):
    directory = copy_tiny_model("bert", {"tokenizer_config.json": {"truncation_side": "left"}})
    encoder = load_encoder(describe_text_encoder(str(directory)), "text")
    assert np.allclose(
        *encoder.encode([start + "the dog " * 20 for start in ("violin ", "bicycle ")]), atol=1e-5
    )


def save_sentence_transformer(
    source, directory, pooling="mean", dense=False, include_prompt=True, **settings
):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    layers = [modules.Transformer(source), modules.Pooling(64, pooling, include_prompt)]
    layers += [modules.Dense(64, 20)] if dense else []
    SentenceTransformer(modules=[*layers, modules.Normalize()], **settings).save(
        directory, create_model_card=False
    )
    return SentenceTransformer(directory)


PROMPT = {"prompts": {"query": "two people "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    ("settings", "expected_kind"),
    [
        ({}, "transformers"),
        ({"pooling": "cls"}, "transformers"),
        (PROMPT, "transformers"),
        (PROMPT | {"include_prompt": False}, "sentence-transformers"),
        ({"pooling": "max"}, "sentence-transformers"),
        ({"pooling": "weightedmean"}, "sentence-transformers"),
        ({"dense": True}, "sentence-transformers"),
        ({"truncate_dim": 16}, "sentence-transformers"),
    ],
)
def test_sentence_transformers_match_their_library(
    get_tiny_model, tmp_path, sample_inputs, settings, expected_kind
):
    reference = save_sentence_transformer(get_tiny_model("bert"), str(tmp_path), **settings)
    spec = describe_text_encoder(str(tmp_path))
    assert spec.kind == expected_kind
    expected = reference.encode(sample_inputs["text"], convert_to_tensor=True)
    assert_close(load_encoder(spec, "text").encode(sample_inputs["text"]), expected)


def test_a_dense_layer_is_part_of_the_revision_and_is_not_optimized_away(
    get_tiny_model, tmp_path, model_cache
):
    reference = save_sentence_transformer(get_tiny_model("bert"), str(tmp_path / "model"), dense=True)
    spec = describe_text_encoder(str(tmp_path / "model"))
    expected = reference.encode(["violin"], convert_to_tensor=True)
    assert_close(load_encoder(spec, "text").encode(["violin"]), expected)
    (tmp_path / "model/2_Dense/model.safetensors").write_bytes(b"changed")
    with pytest.raises(UserError, match="has changed"):
        load_encoder(spec, "text")


def test_a_spec_of_version_0_1_0_keeps_its_mean_pooling(get_tiny_model, tmp_path, sample_inputs):
    save_sentence_transformer(get_tiny_model("bert"), str(tmp_path), pooling="max", dense=True, **PROMPT)
    files = sorted(
        [*tmp_path.glob("*.json"), tmp_path / "model.safetensors", tmp_path / "1_Pooling/config.json"]
    )
    digest = hashlib.sha256(
        b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
    ).hexdigest()
    plain_spec = describe_text_encoder(get_tiny_model("bert"))
    old_spec = plain_spec.model_copy(update={"model": str(tmp_path), "revision": f"sha256:{digest}"})
    actual, expected = (
        load_encoder(spec, "text").encode(sample_inputs["text"]) for spec in (old_spec, plain_spec)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("file_name", "content", "cause"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "no dense vector"),
        ("modules.json", [{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}], "custom.Module"),
    ],
)
def test_an_unsupported_sentence_transformers_model_is_refused(
    get_tiny_model, tmp_path_factory, file_name, content, cause
):
    directory = tmp_path_factory.mktemp("st")
    save_sentence_transformer(get_tiny_model("bert"), str(directory))
    (directory / file_name).write_text(json.dumps(content))
    with pytest.raises(UserError, match=cause):
        describe_text_encoder(str(directory))


def test_static_embeddings_match_their_library(get_tiny_model, tmp_path, sample_inputs):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    tokenizer = transformers.AutoTokenizer.from_pretrained(get_tiny_model("bert"))
    reference = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)])
    reference.save(str(tmp_path), create_model_card=False)
    actual = load_encoder(describe_text_encoder(str(tmp_path)), "text").encode(sample_inputs["text"])
    assert_close(actual, reference.encode(sample_inputs["text"], convert_to_tensor=True))


def test_a_sentence_transformers_clip_matches_its_library(copy_tiny_model, tmp_path, sample_inputs):
    from sentence_transformers import SentenceTransformer

    directory = copy_tiny_model("clip", {"tokenizer_config.json": {"model_max_length": 24}})
    reference = SentenceTransformer(str(directory))
    reference.save(str(tmp_path), create_model_card=False)
    pair = choose_encoders(image=str(tmp_path), text=str(tmp_path))
    assert pair.aligned
    for modality, items in sample_inputs.items():
        expected = reference.encode(items, convert_to_tensor=True)
        assert_close(load_encoder(pair[modality], modality).encode(items), expected)


@pytest.mark.parametrize("resize_mode", ["shortest", "squash", "longest"])
def test_open_clip_matches_its_library(tmp_path, sample_inputs, resize_mode):
    import open_clip
    from safetensors.torch import save_file

    model_config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 16, "width": 16, "heads": 2, "layers": 1},
    }
    config = {
        "model_cfg": model_config,
        "preprocess_cfg": {"resize_mode": resize_mode, "mean": [0.2, 0.4, 0.6]},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    save_file(open_clip.CLIP(**model_config).state_dict(), tmp_path / "open_clip_model.safetensors")
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{tmp_path}")
    tokenizer = open_clip.get_tokenizer(f"local-dir:{tmp_path}")
    expected = {
        "image": model.eval().encode_image(
            torch.stack([transform(image) for image in sample_inputs["image"]])
        ),
        "text": model.encode_text(tokenizer(sample_inputs["text"])),
    }
    pair = choose_encoders(image=str(tmp_path), text=str(tmp_path))
    assert pair.aligned and pair.image.kind == "open_clip"
    for modality, items in sample_inputs.items():
        assert_close(load_encoder(pair[modality], modality).encode(items), expected[modality])
