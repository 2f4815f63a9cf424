"""Quick training runs on small datasets."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xmr.core.storage import Location
from xmr.methods.configs import NetworkConfig
from xmr.methods.registry import METHODS, get_method_spec
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import fit

NETWORKS = tuple(name for name in METHODS if issubclass(get_method_spec(name).config, NetworkConfig))
TINY = {"image_layers": [32], "text_layers": [32], "embedding_size": 16, "batch_size": 32, "epochs": 4}
# The kernel and the name scores predict labels without the towers, and would mask a failure of training.
TOWERS_ONLY = {"landmarks": 0, "name_scores": False}


def make_config(dataset, method="dscgcn", recipe="default", **settings):
    return resolve_config(method, recipe, (TINY if method in NETWORKS else {}) | settings, dataset.manifest)


def train_model(dataset, method="dscgcn", recipe="default", **settings):
    config = make_config(dataset, method, recipe, **settings)
    return fit(config, TrainingData.load(dataset, config))


def serialize_model(model, directory):
    model.save(Location.of(directory))
    return (directory / "model.json").read_bytes(), (directory / "model.safetensors").read_bytes()


def drop_seconds(history):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in history]


def rewrite_dataset(dataset, group_rows=None, captions=1):
    """Store the items in smaller row groups. Item i gets 1 + i % captions texts, each a little different."""
    [file] = dataset.files
    table = pq.read_table(file.path)
    firsts = [np.array(texts[0], dtype=np.float32) for texts in table["text_features"].to_pylist()]
    features = [[first + 0.01 * n for n in range(1 + i % captions)] for i, first in enumerate(firsts)]
    texts = [[f"caption {n} of {i}" for n in range(len(rows))] for i, rows in enumerate(features)]
    for name, values in (("text_features", features), ("text", texts)):
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
    pq.write_table(table, file.path, row_group_size=group_rows)
    return dataset
