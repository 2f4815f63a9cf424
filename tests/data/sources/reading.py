"""Small sources, and what xmr reads from them."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from xmr.core import workspace
from xmr.core.storage import Location
from xmr.data.sources.items import read_items
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import Source
from xmr.data.sources.registry import open_source
from xmr.data.sources.rejects import Rejects


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    content = io.BytesIO()
    Image.fromarray(pixels).resize((32, 32)).save(content, "PNG")
    return content.getvalue()


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@dataclass
class ReadResult:
    source: Source
    items: list
    rejects: list
    image: np.ndarray | None = None
    text: np.ndarray | None = None

    def get_column(self, name):
        return [getattr(item, name) for item in self.items]

    @property
    def label_matrix(self):
        return np.array([[name in item.labels for name in self.source.label_names] for item in self.items])

    @property
    def notes(self):
        return " ".join(self.source.report.format_notes())

    @property
    def causes(self):
        return {reject.line: reject.cause for reject in self.rejects}


def read_source(path, **options):
    options = SourceOptions.from_keywords(**options)
    location = Location.of(str(path) if isinstance(path, str | Path) else workspace.get_home().uri)
    source, rejects = open_source(path, options), Rejects(options.max_rejects)
    with read_items(source, rejects, location.parent / "embedded") as items:
        reading = ReadResult(source, list(items), rejects.rows)
        if source.dimensions:
            _, *vectors = zip(*items.iter_with_features(), strict=True)
            reading.image, reading.text = map(np.stack, vectors)
    return reading
