"""What a write, a delete and a sync do to one id. Commit order decides; no clock is read."""

from __future__ import annotations

from typing import Literal, NamedTuple

Origin = Literal["source", "api"]


class ItemState(NamedTuple):
    id: str | None  # None once a deleted item is erased
    origin: Origin  # of the last write or delete
    deleted: bool
    source_hash: str | None  # of the last synced row; None while the source has no such row
    content_hash: str | None  # None if deleted


def is_live(state: ItemState | None) -> bool:
    return state is not None and not state.deleted


def apply_put(state: ItemState | None, item_id: str, content_hash: str) -> ItemState:
    """The source hash is kept, so that the write lasts until the source row changes."""
    return ItemState(item_id, "api", False, state.source_hash if state else None, content_hash)


def apply_delete(state: ItemState) -> ItemState:
    return state._replace(origin="api", deleted=True, content_hash=None)


def apply_source_row(state: ItemState | None, item_id: str, content_hash: str) -> ItemState:
    if state is not None and state.source_hash == content_hash:
        return state
    if state is not None and state.deleted and state.origin == "api":
        return state._replace(source_hash=content_hash)  # only a PUT restores it
    return ItemState(item_id, "source", False, content_hash, content_hash)


def apply_source_removal(state: ItemState) -> ItemState:
    """For an id that the source lacks. An id that never came from the source is unchanged."""
    if state.source_hash is None:
        return state
    return ItemState(state.id, state.origin if state.deleted else "source", True, None, None)
