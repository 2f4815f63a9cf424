import pytest

from xmr.core.encoder_spec import EncoderSpec
from xmr.encoders.registry import describe_text_encoder
from xmr.encoders.text_diagnostics import diagnose_texts


@pytest.fixture
def spec(get_tiny_model, float32_only):
    """It reads 22 words, beside two special tokens."""
    return describe_text_encoder(get_tiny_model("bert"))


def test_ordinary_texts_give_no_warning(spec):
    assert (
        diagnose_texts(spec, ["green apple", "green apple", "a child flying a kite ☂", "", "dog " * 22]) == []
    )
    assert diagnose_texts(spec, []) == diagnose_texts(EncoderSpec(kind="ready", dimension=1), ["a"]) == []


def test_an_unknown_script_is_reported_with_an_alternative(spec):
    [warning] = diagnose_texts(spec, ["ชายหาดทรายขาว", "a ป่าไม้หนาทึบ a", "green apple"])
    assert "cannot read 2 of 3 texts" in warning and "siglip2" in warning


def test_truncated_texts_are_counted_and_only_distinct_ones_collide(spec):
    repeated = ["tree " * 30] * 2
    assert diagnose_texts(spec, repeated) == ["2 of 2 texts are cut at the encoder's limit of 24 tokens."]
    [warning] = diagnose_texts(spec, [*repeated, "dog " * 22 + "violin", "dog " * 22 + "bicycle", "dog"])
    assert warning.startswith("4 of 5 texts are cut") and "2 of them have become the same" in warning


def test_the_sample_is_bounded_and_covers_all_rows(spec):
    [warning] = diagnose_texts(spec, ["green apple"] * 50_000 + ["ชายหาด"] * 50_000)
    assert "of 1,000 sampled texts" in warning
    assert 400 < int(warning.partition("cannot read ")[2].split()[0]) < 600


def test_a_bag_of_words_reports_texts_outside_its_vocabulary():
    spec = EncoderSpec(kind="words", dimension=1, options={"vocabulary": ["fox"]})
    assert "cannot read 1 of 2 texts" in diagnose_texts(spec, ["Red FOX", "grey wolf"])[0]
