"""The `.mat` and HDF5 feature packs of ALGCN, GNN4CMR, DSCMR, DCMH and UCCH."""

from __future__ import annotations

import dataclasses

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import files, matlab
from xmr.data.sources.ready import FeaturePartition, build_ready_source
from xmr.data.sources.record import PAPER_TEST_ITEMS, Source

SUFFIXES = (".mat", ".h5", ".hdf5", ".hdf")
# The names of the image, text and label variables, for each split. Letter case is ignored.
KEYS = {
    split: ((f"{split}_img",), (f"{split}_txt",), (f"{split}_lab", f"{split}_img_lab"))
    for split in ("train", "val", "valid", "test")
} | {"": (("XAll",), ("YAll",), ("LAll",))}
# A pack is a benchmark if its path has the word and it has that many labels.
BENCHMARKS = {
    "nuswide": ("nus", 21),
    "mirflickr": ("flickr", 24),
    "coco": ("coco", 80),
    "wikipedia": ("wiki", 10),
}


def open_source(location: Location) -> Source | None:
    directory = location if location.is_directory() else location.parent
    candidates = directory.list_children() if location == directory else [location]
    found = [
        v for file in candidates if files.get_suffix(file) in SUFFIXES for v in matlab.list_variables(file)
    ]
    if not found:
        return None
    parts = [part for split in KEYS if (part := _find_partition(split, found, location))]
    if not parts:
        raise UserError(
            f"{location} is not a feature pack: it has neither train_img, train_txt and train_lab nor "
            f"XAll, YAll and LAll. Its variables: {', '.join(variable.name for variable in found[:20])}."
        )
    parts = [part for part in parts if part.splits] or parts  # the splits are copies of the whole
    names_file = directory / "label_names.txt"
    source = build_ready_source(parts, files.read_names(names_file) if names_file.exists() else None)
    benchmark = _detect_benchmark(
        f"{directory.name}/{found[0].file.name}".lower(), len(source.label_names or ())
    )
    return dataclasses.replace(
        source, benchmark=benchmark, test_items=PAPER_TEST_ITEMS if benchmark else None
    )


def _find_partition(
    split: str, found: list[matlab.MatlabVariable], location: Location
) -> FeaturePartition | None:
    matches = [[v for v in found if v.name.lower() in map(str.lower, keys)] for keys in KEYS[split]]
    if not any(matches):
        return None
    for description, keys, variables in zip(
        ("image features", "text features", "labels"), KEYS[split], matches, strict=True
    ):
        if not variables:
            hint = "" if location.is_directory() else " Name the directory that holds all the pack's files."
            raise UserError(
                f"{location} has no {description}: no variable is named {' or '.join(keys)}.{hint}"
            )
        if len(variables) > 1:
            raise UserError(
                f"Both {variables[0]} and {variables[1]} could be the {description}. "
                "Keep one pack in a directory."
            )
    image, text, labels = matlab.orient_matrices(*(variables[0] for variables in matches))
    return FeaturePartition(image, text, labels, split)


def _detect_benchmark(path: str, labels: int) -> str | None:
    return next(
        (name for name, (word, count) in BENCHMARKS.items() if word in path and labels == count), None
    )
