"""One score from two: whether an item shares the query's labels, and whether it is the very item."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, ConfigDict

RANKINGS = ("default", "labels", "item", "embedding")
BALANCED_FOCUS = 0.5


class Ranker(BaseModel):
    """Scores candidates for a focus from 0 (`labels`) to 1 (`item`). At `BALANCED_FOCUS` the score is

        labels + slope * item + weight * exp((item - the query's best item score) / tau)

    so the closest matches come first and the rest follow by labels. Below it both additional terms shrink
    to 0; above it the score is interpolated towards `item`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    spaces: tuple[str, ...] = ("embedding",)  # those to index: this one, ("labels", "item") or ("item",)
    default_focus: float = 0.0
    slope: float = 0.0
    weight: float = 0.0
    tau: float = 1.0

    def get_spaces(self, focus: float | None = None) -> tuple[str, ...]:
        """The spaces whose inner products `score` needs."""
        focus = self.default_focus if focus is None else focus
        return self.spaces[:1] if focus == 0 else self.spaces[-1:] if focus == 1 else self.spaces

    def score(self, similarities: Mapping[str, np.ndarray], focus: float | None = None) -> np.ndarray:
        """The last axis holds one query's candidates, among them its best match in the `item` space."""
        focus = self.default_focus if focus is None else focus
        spaces = self.get_spaces(focus)
        if len(spaces) == 1:
            return similarities[spaces[0]]
        labels, item = similarities["labels"], similarities["item"]
        best = item.max(axis=-1, keepdims=True, initial=-np.inf)
        # The lower bound keeps exp from returning subnormal numbers, which are slow.
        bonus = np.exp(np.maximum((item - best) / self.tau, -30))
        ramp = min(focus / BALANCED_FOCUS, 1)
        score = labels + ramp * self.slope * item + ramp**3 * self.weight * bonus
        item_weight = max(focus - BALANCED_FOCUS, 0) / (1 - BALANCED_FOCUS)
        return (1 - item_weight) ** 2 * score + item_weight * item if item_weight else score
