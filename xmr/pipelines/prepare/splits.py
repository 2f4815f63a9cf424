"""Seeded splits. A hash of an item's group, first image or id decides, so new rows move no old ones."""

from __future__ import annotations

import hashlib

import numpy as np

from xmr.core.errors import UserError
from xmr.data.dataset import SPLITS
from xmr.data.sources.items import SourceItems

TRAIN, VAL, TEST = range(3)  # positions in SPLITS
UNASSIGNED = -1  # the source names no split
HELD_OUT_FRACTION = 0.1  # for validation, and for test
NO_GROUP = 0.0


def split_items(items: SourceItems, seed: int) -> int:
    """Give each item without a split one. Returns how many overlap with an earlier split."""

    def hash_value(kind: str, value: str) -> float:
        digest = hashlib.blake2b(f"{seed} {kind} {value}".encode(), digest_size=6).digest()
        return (int.from_bytes(digest) + 1) / 2**48

    items.table.clear_assigned_splits()
    codes = {"": UNASSIGNED} | {name: code for code, name in enumerate(SPLITS)}
    rows = np.fromiter(
        (
            (
                i.line,
                hash_value("image", keys[0])
                if (keys := i.image_keys or i.feature_keys)
                else hash_value("id", i.id),
                hash_value("group", i.group) if i.group else NO_GROUP,
                codes[i.split],
            )
            for i in items.table
        ),
        dtype=[("line", "i8"), ("image", "f8"), ("group", "f8"), ("split", "i1")],
    )
    hashes = compute_unit_hashes(rows["image"], rows["group"])
    splits = assign_splits(hashes, rows["split"], items.source.test_items)
    changed = np.flatnonzero(splits != rows["split"])
    items.table.set_assigned_splits((SPLITS[splits[row]], int(rows["line"][row])) for row in changed)
    return count_overlaps(hashes, splits)


def compute_unit_hashes(images: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[items] a number in (0, 1], equal for items that a chain of shared images and groups links."""
    grouped = groups != NO_GROUP
    if not grouped.any():
        return images
    from scipy.sparse import coo_array, csgraph

    values, nodes = np.unique(np.concatenate([images, groups[grouped]]), return_inverse=True)
    image_nodes, group_nodes = nodes[: len(images)], nodes[len(images) :]
    links = coo_array((np.ones(len(group_nodes)), (image_nodes[grouped], group_nodes)), (len(values),) * 2)
    count, units = csgraph.connected_components(links, directed=False)
    # Only groups decide for a unit that has any, so that a group keeps its split as it gains images.
    lowest = np.full(count, np.inf)
    np.minimum.at(lowest, units[group_nodes], groups[grouped])
    of_groups = lowest[units[image_nodes]]
    return np.where(np.isfinite(of_groups), of_groups, images)


def assign_splits(hashes: np.ndarray, given: np.ndarray, test_items: int | None = None) -> np.ndarray:
    """[items] the given splits, with the unassigned ones filled in."""
    if (given != UNASSIGNED).all():
        return given
    values, units, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if test_items:
        chosen = _split_benchmark(sizes, min(test_items, len(hashes) // 5))
    else:
        chosen = np.select([values <= HELD_OUT_FRACTION, values > 1 - HELD_OUT_FRACTION], [TEST, VAL], TRAIN)
        if (given == UNASSIGNED).all():
            _fill_empty_splits(chosen)
    chosen[np.isin(chosen, given)] = TRAIN  # a test or validation set that the user chose stays as it is
    chosen[units[given != UNASSIGNED]] = given[given != UNASSIGNED]
    return np.where(given == UNASSIGNED, chosen[units], given)


def _split_benchmark(sizes: np.ndarray, test_items: int) -> np.ndarray:
    chosen = np.full(len(sizes), TRAIN)
    for unit, size in enumerate(sizes.tolist()):
        if size <= test_items:
            chosen[unit] = TEST
            test_items -= size
    return chosen


def _fill_empty_splits(chosen: np.ndarray) -> None:
    """With few units a split may get none. `chosen` is in the order of their hashes."""
    if len(chosen) < len(SPLITS):
        raise UserError(
            f"Train, val and test need at least 3 different images or groups, and there are {len(chosen)}. "
            "Add rows, or give a split column."
        )
    chosen[0], chosen[-1] = TEST, VAL
    if TRAIN not in chosen:
        chosen[len(chosen) // 2] = TRAIN


def count_overlaps(hashes: np.ndarray, splits: np.ndarray) -> int:
    values, units = np.unique(hashes, return_inverse=True)
    earliest = np.full(len(values), TEST)
    np.minimum.at(earliest, units, splits)
    return int((splits > earliest[units]).sum())
