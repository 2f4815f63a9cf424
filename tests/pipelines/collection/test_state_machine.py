"""Random operations on a workspace, against dictionaries that state the rules."""

import random

import pytest

from tests.data.sources.reading import make_image
from tests.pipelines.collection.catalogue import Catalogue, open_index, read_served
from xmr import tracking
from xmr.data.item import Item
from xmr.pipelines.champion import promote_version
from xmr.pipelines.prune import prune_workspace
from xmr.pipelines.sync import index_source
from xmr.search import index_store

NUMBERS = range(8, 15)  # the catalogue starts with 0 to 11, so these are few and often collide


class ReferenceCollection:
    def __init__(self, rows):
        self.items, self.synced_rows, self.deleted_through_api = dict(rows), dict(rows), set()

    def put(self, item_id, text):
        self.items[item_id] = text
        self.deleted_through_api.discard(item_id)

    def delete(self, item_id):
        del self.items[item_id]
        self.deleted_through_api.add(item_id)

    def sync(self, rows):
        for item_id in self.synced_rows.keys() - rows.keys():
            self.items.pop(item_id, None)
        for item_id, text in rows.items() - self.synced_rows.items():
            if item_id not in self.deleted_through_api:
                self.items[item_id] = text
        self.synced_rows = dict(rows)


@pytest.mark.parametrize(
    ("catalogue", "seed", "round_count"), [("home", 0, 4), ("s3_home", 1, 1)], indirect=["catalogue"]
)
def test_the_served_items_equal_the_reference(catalogue, seed, round_count, tmp_path, monkeypatch):
    monkeypatch.setattr(index_store, "MIN_REBUILD_CHANGES", 6)
    rng, reference = random.Random(seed), ReferenceCollection(catalogue.get_texts())
    catalogue.release()
    replica, idle_replica = open_index(), open_index()
    operations = ["sync", "sync", "index", "put", "put", "delete", "delete", "train", "promote", "prune"]
    for step, operation in enumerate(op for _ in range(round_count) for op in rng.sample(operations, 10)):
        number, text = rng.choice(NUMBERS), f"text {step}"
        item_id = f"sku-{number:03}"
        if operation in ("sync", "train"):
            added, changed, removed = rng.sample(NUMBERS, 3)
            catalogue.add_rows(added, changed)
            catalogue.rows[f"sku-{changed:03}"]["text"] = text
            catalogue.rows.pop(f"sku-{removed:03}", None)
            previous = dict(reference.items)
            reference.sync(catalogue.get_texts())
            if operation == "train":
                catalogue.release(promote=rng.random() < 0.5)
            else:
                result = catalogue.sync()
                assert result["added_count"] == len(reference.items.keys() - previous.keys())
                assert result["removed_count"] == len(previous.keys() - reference.items.keys())
        elif operation == "index":
            edits = Catalogue(tmp_path / "edits")
            edits.add_rows(number)
            edits.rows[item_id]["text"] = text
            index_source("shop", edits.write())
            reference.put(item_id, text)
        elif operation == "put":
            replica.put([Item(id=item_id, images=[make_image(100 + step)], texts=[text])])
            reference.put(item_id, text)
        elif operation == "delete" and item_id in reference.items:
            replica.remove([item_id])
            reference.delete(item_id)
        elif operation == "promote":  # or roll back
            promote_version(f"shop/{rng.choice(tracking.list_versions())['version']}")
            replica = open_index()
        elif operation == "prune":
            assert prune_workspace(keep_versions=2)["skipped"] == []
            assert read_served(idle_replica) == reference.items  # it missed the deletions before the erasure
        assert read_served(replica) == reference.items, (step, operation)
    assert read_served(open_index()) == reference.items
    assert open_index().problems == []
