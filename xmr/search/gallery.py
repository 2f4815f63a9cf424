"""The items at one collection version: a stored segment, less removed items, plus later segments.

A gallery is immutable. A change makes a new one that shares the segments, so searches take no lock.
An item's index in the gallery is its position in its segment plus that segment's offset.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from xmr.core.errors import NotFound, UserError
from xmr.data.sources.record import normalize_name
from xmr.search.field_index import LABELS, FieldIndex
from xmr.search.gallery_field import GalleryField
from xmr.search.segment import Segment

MIN_SEGMENT_ITEMS = 64  # merging this many costs less than searching them apart
SAMPLE_ITEMS = 256
_EMPTY_FIELD = FieldIndex([], np.empty(0, dtype=int), np.empty(0, dtype=int))


@dataclass(frozen=True, eq=False)
class SegmentView:
    segment: Segment
    alive: np.ndarray  # [items] bool

    @classmethod
    def from_segment(cls, segment: Segment) -> SegmentView:
        return cls(segment, np.ones(len(segment), dtype=bool))

    @functools.cached_property
    def item_count(self) -> int:
        return int(np.count_nonzero(self.alive))

    def remove_items(self, ids: Iterable[str]) -> SegmentView:
        positions = [position for id_ in ids if (position := self.segment.find_position(id_)) is not None]
        if not self.alive[positions].any():
            return self
        alive = self.alive.copy()
        alive[positions] = False
        return SegmentView(self.segment, alive)


@dataclass(frozen=True, eq=False)
class Gallery:
    views: tuple[SegmentView, ...]  # the stored segment's first
    _fields: dict[str, GalleryField] = field(default_factory=dict)

    @classmethod
    def from_segment(cls, segment: Segment) -> Gallery:
        return cls((SegmentView.from_segment(segment),))

    def apply_changes(self, removed_ids: Iterable[str], added: Segment | None = None) -> Gallery:
        """An item in `added` replaces the one with its id."""
        ids = [*removed_ids, *(added.items["id"].to_pylist() if added else ())]
        base, *later = (view.remove_items(ids) for view in self.views)
        later = [view for view in later if view.item_count]
        if added:
            later.append(SegmentView.from_segment(added))
        # Each segment stays under half of the one before, so there are few, and an item is copied few times.
        while len(later) > 1 and later[-2].item_count <= max(2 * later[-1].item_count, MIN_SEGMENT_ITEMS):
            merged = Segment.merge([(view.segment, view.alive) for view in later[-2:]])
            later[-2:] = [SegmentView.from_segment(merged)]
        return Gallery((base, *later))

    def __len__(self) -> int:
        return sum(view.item_count for view in self.views)

    def __contains__(self, id_: str) -> bool:
        return self._find_item(id_) is not None

    def _find_item(self, id_: str) -> tuple[Segment, int] | None:
        for view in self.views:
            position = view.segment.find_position(id_)
            if position is not None and view.alive[position]:
                return view.segment, position
        return None

    def locate_id(self, id_: str) -> tuple[Segment, int]:
        if (found := self._find_item(id_)) is None:
            raise NotFound(f"There is no item {id_!r}.")
        return found

    def locate_index(self, index: int) -> tuple[Segment, int]:
        number = int(self.offsets.searchsorted(index, "right")) - 1
        return self.views[number].segment, int(index - self.offsets[number])

    def split_indexes(self, indexes: np.ndarray) -> Iterator[tuple[Segment, np.ndarray | slice, np.ndarray]]:
        """Per segment: which of `indexes` lie in it, and their positions there."""
        if len(self.views) == 1:
            yield self.views[0].segment, slice(None), indexes
            return
        for view, start, end in zip(self.views, self.offsets, self.offsets[1:], strict=False):
            if len(selected := np.flatnonzero((indexes >= start) & (indexes < end))):
                yield view.segment, selected, indexes[selected] - start

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *(len(view.segment) for view in self.views)])

    @property
    def size(self) -> int:
        """The number of indexes, those of removed items included."""
        return int(self.offsets[-1])

    @functools.cached_property
    def alive(self) -> np.ndarray:
        return np.concatenate([view.alive for view in self.views])

    @functools.cached_property
    def spaces(self) -> frozenset[str]:
        return frozenset(name for view in self.views for name in view.segment.vectors)

    def sample_indexes(self, count: int, mask: np.ndarray) -> np.ndarray:
        """The `count` items in `mask` with the lowest id hashes, however the items are segmented."""
        indexes, hashes = [], []
        for view, offset in zip(self.views, self.offsets, strict=False):
            order = view.segment.hash_order
            positions = order[mask[offset + order]][:count]
            indexes.append(offset + positions)
            hashes.append(view.segment.id_hashes[positions])
        return np.concatenate(indexes)[np.argsort(np.concatenate(hashes))[:count]]

    @functools.cached_property
    def reference_sample(self) -> np.ndarray:
        """The items whose scores estimate a signal's mean and deviation over the collection."""
        return self.sample_indexes(SAMPLE_ITEMS, self.alive)

    @functools.cached_property
    def mean_length(self) -> float:
        """In words, of the live items."""
        total = sum(view.segment.terms.lengths.sum(where=view.alive, dtype=float) for view in self.views)
        return float(total / max(len(self), 1)) or 1.0

    def count_term(self, term: int) -> int:
        """The number of live items that have `term`."""
        count = 0
        for view in self.views:
            items, _ = view.segment.terms.get_postings(term)
            has_removals = view.item_count < len(view.segment)
            count += int(np.count_nonzero(view.alive[items])) if has_removals else len(items)
        return count

    def warm_up(self) -> None:
        """Builds the tables that the first searches would otherwise wait for."""
        _ = self.reference_sample, self.mean_length
        for name in (LABELS, *self.field_names):
            _ = self.get_field(name).spellings, self.get_field(name).type

    @functools.cached_property
    def field_names(self) -> list[str]:
        names = {name for view in self.views for name in view.segment.field_indexes} - {LABELS}
        return sorted(name for name in names if any(c.any() for c in self._open_field(name).live_counts))

    def get_field(self, name: str, required: bool = True) -> GalleryField:
        """`name` is a field, in any letter case, or `labels`."""
        if name == LABELS or name in self.field_names:
            return self._open_field(name)
        known = {normalize_name(each): each for each in (*self.field_names, LABELS)}
        if normalize_name(name) in known:
            return self._open_field(known[normalize_name(name)])
        if not required:
            return self._create_field(name)
        close = difflib.get_close_matches(normalize_name(name[:100]), known, n=1)
        hint = f"Did you mean {known[close[0]]!r}?" if close else "Columns are kept with --metadata."
        raise UserError(f"No item has the field {name[:100]!r}. {hint}")

    def _open_field(self, name: str) -> GalleryField:
        return self._fields.get(name) or self._fields.setdefault(name, self._create_field(name))

    def _create_field(self, name: str) -> GalleryField:
        indexes = [
            segment.label_index if name == LABELS else segment.field_indexes.get(name, _EMPTY_FIELD)
            for segment in (view.segment for view in self.views)
        ]
        return GalleryField(name, indexes, [view.alive for view in self.views], self.offsets)
