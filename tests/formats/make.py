"""Writes this release's stored formats as fixtures: `python -m tests.formats.make`."""

import csv
import itertools
import json
import os
import shutil
from pathlib import Path

from PIL import Image, ImageDraw

from tests.commands import run_command
from xmr.core import environment, workspace
from xmr.core.storage import Location
from xmr.search import index_store
from xmr.search.retriever import Retriever

SCRATCH = Path("/tmp/shapes")  # datasets record the paths of their images
COLOURS = ("red", "green", "blue", "orange")
SIDES = {"triangle": 3, "square": 4, "hexagon": 6}
SIZES = {"small": 12, "large": 28}


def draw_shape(name, colour, side_count, radius):
    image = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(image).regular_polygon((32, 32, radius), side_count, fill=colour)
    image.save(SCRATCH / f"{name}.png")
    return f"{name}.png"


def write_catalogue(file, colours):
    with file.open("w", newline="") as output:
        table = csv.writer(output)
        table.writerow(["id", "image", "text", "note", "labels", "split", "radius"])
        splits = itertools.cycle(["train", "train", "val", "train", "test"])
        for colour, shape, size in itertools.product(colours, SIDES, SIZES):
            name = f"{size}-{colour}-{shape}"
            image = draw_shape(name, colour, SIDES[shape], SIZES[size])
            texts = [
                f"a {size} {colour} {shape}",
                f"{SIDES[shape]} {colour} sides" if size == "large" else "",
            ]
            table.writerow([name, image, *texts, f"{colour}|{shape}", next(splits), SIZES[size]])
    return [file, "--text", "text,note", "--metadata", "radius"]


def open_retriever():
    [bundle] = (workspace.get_model_directory("shapes") / "bundles").list_children()
    return Retriever.open(workspace.ModelVersion("shapes", 1, "", bundle))


def main():
    environment.configure()
    target = Path(__file__).parent / str(workspace.FORMAT_VERSION)
    if target.exists():
        raise SystemExit(f"{target} exists, and a released format's fixtures never change.")
    SCRATCH.mkdir()
    os.environ["XMR_HOME"] = str(home := SCRATCH / "home")
    encoders = ("--encoders", "light", "--text-encoder", "words")
    run_command("prepare", *write_catalogue(SCRATCH / "shapes.csv", COLOURS), "--name", "shapes", *encoders)
    small = ("image_layers=[16]", "text_layers=[16]", "embedding_size=8", "graph_width=8", "lr=0.02")
    trained = run_command("train", "shapes", *itertools.chain(*(("--set", setting) for setting in small)))
    run_command("index", "shapes", *write_catalogue(SCRATCH / "more.csv", ["black"]))
    run_command("index", "shapes", "--remove", "small-red-square")

    retriever = open_retriever()
    queries = [{"id": "small-black-hexagon"}, {"id": "large-red-triangle"}]
    searches = [query | {"target": "text", "focus": focus, "k": 5} for query in queries for focus in (0, 1)]
    expected = {
        "test": trained["test"],
        "searches": [[query, retriever.search(**query)] for query in searches],
    }
    # The index has the edits, so that the tests need no encoder.
    index_store.get_indexes_directory("shapes").delete()
    open_retriever()
    for part in ("datasets/shapes", "collections/shapes", "models/shapes/bundles", "models/shapes/indexes"):
        Location.of(home / part).copy_to(Location.of(target / part))
    (target / "expected.json").write_text(json.dumps(expected, indent=1))
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
