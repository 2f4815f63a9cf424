"""A catalogue that a test edits, and releases of it that need no training."""

from tests.data.sources.reading import format_csv, make_image, write_file
from tests.search.models import create_bundle
from xmr import tracking
from xmr.data.sources.options import SourceOptions
from xmr.pipelines.champion import promote_version
from xmr.pipelines.prepare import prepare
from xmr.pipelines.sync import sync_collection
from xmr.search.live_index import LiveIndex

OPTIONS = SourceOptions(label_columns="Type", metadata_columns="Price")


class Catalogue:
    def __init__(self, directory, has_ids=True):
        self.directory, self.has_ids, self.rows = directory, has_ids, {}

    def add_rows(self, *numbers, first_seed=0):
        for number in numbers:
            write_file(self.directory / f"{number}.png", make_image(first_seed + number))
            self.rows[f"sku-{number:03}"] = {
                "image": f"{number}.png",
                "text": f"product{number:03}",
                "Type": f"kind {number % 3}",
                "Price": f"${number}",
            }

    def write(self):
        rows = [({"id": key} if self.has_ids else {}) | row for key, row in self.rows.items()]
        return str(write_file(self.directory / "items.csv", format_csv([rows[0], *map(dict.values, rows)])))

    def prepare(self, name="shop"):
        return prepare(self.write(), name, OPTIONS)

    def sync(self, **options):
        self.write()
        return sync_collection("shop", **options)

    def release(self, dataset=None, name="shop", promote=True):
        dataset = dataset or self.prepare()
        run = tracking.Run.start(name, dataset.manifest, "train")
        version = tracking.register_version(name, create_bundle(dataset, name, run.id), run.id)
        return promote_version(str(version)) if promote else version

    def get_texts(self):
        return {key: row["text"] for key, row in self.rows.items()}


def open_index(reference="shop"):
    return LiveIndex.open(tracking.resolve_version(reference))


def read_served(index, column="texts"):
    """The first value of `column`, or the value itself, by id."""
    index.refresh()
    tables = [view.segment.items.filter(view.alive) for view in index.gallery.views]
    rows = [row for table in tables for row in table.select(["id", column]).to_pylist()]
    served = {row["id"]: row[column][0] if isinstance(row[column], list) else row[column] for row in rows}
    assert len(served) == len(rows)
    return served
