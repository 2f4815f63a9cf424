import io

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from xmr import tracking
from xmr.core import workspace
from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.core.errors import UserError
from xmr.encoders.base import Encoder
from xmr.model.bundle import write_bundle
from xmr.model.model import Linear, ModalityProjector, Model

SWAP_AXES = ModalityProjector(tower=[Linear.from_arrays(np.eye(3, dtype=np.float32)[[1, 0, 2]])])


@pytest.fixture
def load_pyfunc(home, monkeypatch):
    """Registers a model whose text tower swaps the first two axes, and loads it as MLflow's users do."""

    def load(kind):
        spec = EncoderSpec(kind=kind, dimension=3)
        model = Model(label_names=[], image=ModalityProjector(), text=SWAP_AXES)
        directory = workspace.get_bundle_directory("shop", "key")
        write_bundle(directory, model, EncoderPair(image=spec, text=spec), {})
        tracking.set_champion(str(tracking.register_version("shop", directory, "0" * 32)))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", workspace.get_tracking_uri())
        return mlflow.pyfunc.load_model("models:/shop@champion")

    return load


def test_texts_and_images_are_embedded_in_row_order(load_pyfunc, monkeypatch):
    def load_encoder(spec, modality):
        def preprocess(item):
            return {"x": np.array(item.getpixel((0, 0)) if modality == "image" else [len(item), 0, 0])}

        return Encoder(3, preprocess, lambda inputs: inputs["x"])

    monkeypatch.setattr("xmr.encoders.registry.load_encoder", load_encoder)
    model = load_pyfunc("timm")
    Image.new("RGB", (8, 8), "blue").save(png := io.BytesIO(), "PNG")
    rows = pd.DataFrame({"text": ["a", None, "b"], "image": [None, png.getvalue(), None]})
    np.testing.assert_allclose(model.predict(rows), [[0, 1, 0], [0, 0, 1], [0, 1, 0]])
    np.testing.assert_allclose(model.predict({"text": ["a", "b"]}), [[0, 1, 0]] * 2)
    np.testing.assert_allclose(model.predict({"image": [png.getvalue()] * 2}), [[0, 0, 1]] * 2)
    assert model.metadata.get_input_schema().input_names() == ["image", "text"]
    for inputs, params, message in (
        ({"text": ["a"], "image": [png.getvalue()]}, {}, "exactly one"),
        ({"image": [b"not an image"]}, {}, "image"),
        ({"text": ["a"]}, {"space": "other"}, "space='other'"),
    ):
        with pytest.raises(UserError, match=message):
            model.predict(pd.DataFrame(inputs), params)


def test_a_model_of_ready_features_takes_vectors(load_pyfunc):
    model = load_pyfunc("ready")
    np.testing.assert_allclose(model.predict(pd.DataFrame({"text": [[3.0, 4.0, 0.0]]})), [[0.8, 0.6, 0]])
    with pytest.raises(UserError, match="3 finite numbers"):
        model.predict(pd.DataFrame({"image": [[1.0]]}))
