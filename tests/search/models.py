"""Small registered models, fitted in closed form so that tests of search need no training."""

import csv
import io
import itertools
import uuid

import numpy as np
from PIL import Image, ImageDraw

from xmr import tracking
from xmr.core import workspace
from xmr.model.bundle import write_bundle
from xmr.model.model import LabelHead, Linear, ModalityProjector, Model
from xmr.model.ranking import Ranker
from xmr.pipelines.provenance import Provenance
from xmr.pipelines.sync import sync_from_dataset
from xmr.search.retriever import Retriever

COLOURS = ("red", "green", "blue", "orange")
CORNERS = {"triangle": 3, "square": 4, "circle": 60}
MARKUP = '<img src=x onerror="window.injected=1"> & <b>bold</b>'


def fit_ridge_model(dataset, seed=0):
    """Ridge regressions from each modality to the labels, and to a random view of the image."""
    pairs, rng = dataset.read("train", "val", "test"), np.random.default_rng(seed)
    centred = pairs.image - pairs.image.mean(axis=0)
    traits = centred @ rng.normal(size=(centred.shape[1], 16))

    def fit_projector(features, owners):
        def fit_regression(targets):
            rows = np.hstack([features, np.ones((len(features), 1))]).astype(np.float64)
            solved = np.linalg.solve(rows.T @ rows + 1e-3 * np.eye(rows.shape[1]), rows.T @ targets[owners])
            return Linear(weight=solved[:-1].astype(np.float32), bias=solved[-1].astype(np.float32))

        head = LabelHead(network=fit_regression(6.0 * pairs.labels - 3), exclusive=False)
        return ModalityProjector(
            tower=[fit_regression(traits[:, :8])], head=head, pair=fit_regression(traits)
        )

    return Model(
        label_names=dataset.manifest.label_names,
        image=fit_projector(pairs.image, np.arange(len(pairs))),
        text=fit_projector(pairs.text, pairs.text_owners),
        ranker=Ranker(spaces=("labels", "item"), default_focus=0.5, slope=0.1, weight=3, tau=0.02),
    )


def create_bundle(dataset, name, key, seed=0):
    """Stores a model, and syncs the collection as a release does."""
    provenance = Provenance(
        dataset=dataset.manifest.name,
        dataset_fingerprint=dataset.manifest.fingerprint,
        dataset_folder=dataset.directory.name,
        validated=True,
        config={"method": "ridge"},
    )
    directory = workspace.get_bundle_directory(name, key)
    write_bundle(
        directory, fit_ridge_model(dataset, seed), dataset.manifest.encoders, provenance.model_dump()
    )
    sync_from_dataset(name, dataset)
    return directory


def open_unregistered_retriever(dataset, name=None, seed=0):
    """A retriever that needs no MLflow."""
    name = name or dataset.manifest.name
    directory = create_bundle(dataset, name, uuid.uuid4().hex, seed)
    return Retriever.open(workspace.ModelVersion(name, seed + 1, "run", directory))


def register_model(dataset, name, seed=0, promote=True):
    run = tracking.Run.start(name, dataset.manifest, "train")
    version = tracking.register_version(name, create_bundle(dataset, name, run.id, seed), run.id)
    return tracking.set_champion(str(version)) if promote else version


def draw_shape(colour, shape="square"):
    """A PNG file's bytes."""
    image, file = Image.new("RGB", (96, 96), "white"), io.BytesIO()
    ImageDraw.Draw(image).regular_polygon((48, 48, 40), CORNERS[shape], fill=colour)
    image.save(file, "PNG")
    return file.getvalue()


def write_shapes(directory):
    """A catalogue of twelve drawings with two texts each. Their ids hold a slash and a space."""
    rows = [("id", "image", "text", "labels", "price")]
    for price, (colour, shape) in enumerate(itertools.product(COLOURS, CORNERS)):
        (directory / f"{price}.png").write_bytes(draw_shape(colour, shape))
        for text in (f"a {colour} {shape}", f"the {shape} is painted {colour}"):
            rows.append((f"shapes/{colour} {shape}", f"{price}.png", text, f"{colour}|{shape}", price))
    with (directory / "shapes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "shapes.csv"
