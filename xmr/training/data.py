"""Training batches through one interface, whether or not the features fit in memory.

An epoch shuffles the dataset's row groups into windows of bounded size, then the rows within each window.
Streaming reads one window at a time. The order is the same in both modes, and so is the result.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from torch import Tensor

from xmr.core.errors import UserError
from xmr.data.dataset import Dataset
from xmr.data.pairs import Pairs
from xmr.methods.base import Batch
from xmr.methods.configs import Config
from xmr.methods.statistics import TrainingStatistics
from xmr.training import workers
from xmr.training.dataset_scan import (
    RowGroup,
    hash_ids,
    join_pairs,
    read_row_groups,
    scan_dataset,
    select_one_text,
)

WINDOW_BYTES = 512 << 20  # streaming holds two windows: the current one and the next
RESIDENT_FRACTION = 0.5  # of free memory


@dataclass(frozen=True)
class FeatureBuffer:
    """The training pairs of some row groups, concatenated."""

    image: Tensor
    text: Tensor
    text_starts: np.ndarray
    text_counts: np.ndarray
    set_indices: np.ndarray


class TrainingData:
    """Of the config it reads only `keep`, so one instance serves many runs."""

    def __init__(self, dataset: Dataset, config: Config, free_bytes: Mapping[str, float]) -> None:
        """Features stay on the first device in `free_bytes` that can hold them, if there is one."""
        self.manifest = manifest = dataset.manifest
        scan = scan_dataset(dataset, hold_out_validation=config.keep == "best")
        self._groups = [group for group in scan.row_groups if group.train_mask.any()]
        self._starts = np.cumsum([0] + [len(group.set_indices) for group in self._groups])
        self.pair_count = int(self._starts[-1])
        self._widths = manifest.encoders.image.dimension, manifest.encoders.text.dimension
        text_count = sum(group.text_count for group in self._groups)
        self.byte_count = 4 * (self.pair_count * self._widths[0] + text_count * self._widths[1])
        device = next((device for device, free in free_bytes.items() if self.byte_count <= free), None)

        samples, validation = [], []

        def read_first_pass() -> Iterator[Pairs]:
            groups = [group for group in scan.row_groups if (group.train_mask | group.validation_mask).any()]
            contents = read_row_groups(groups, manifest, torch.get_num_threads())
            for group, pairs in zip(groups, contents, strict=True):
                samples.append(select_one_text(pairs.take(np.flatnonzero(group.sample_mask))))
                validation.append(pairs.take(np.flatnonzero(group.validation_mask)))
                if group.train_mask.any():
                    yield pairs

        self._buffer = None
        if device and self._groups:
            self._buffer = self._fill_buffer(self._groups, read_first_pass(), device)
        else:
            for _ in read_first_pass():
                pass
        pa.default_memory_pool().release_unused()  # Arrow would keep its read buffers
        self.validation = join_pairs(validation, manifest) or None
        sample = join_pairs(samples, manifest)
        self.statistics = TrainingStatistics(
            label_names=manifest.label_names,
            label_vectors=np.array(manifest.label_vectors, np.float32) if manifest.label_vectors else None,
            label_sets=scan.label_sets,
            set_counts=scan.set_counts,
            sample=sample.take(np.argsort(hash_ids(sample.ids))),
            aligned=manifest.encoders.aligned,
        )

    @classmethod
    def load(
        cls, dataset: Dataset, config: Config, device: str | torch.device = "cpu", workers_on_node: int = 1
    ) -> TrainingData:
        """Keep the features on `device` if they fit, else in memory if they fit, else stream them."""
        free_bytes = {"cpu": RESIDENT_FRACTION * _get_free_memory() / workers_on_node}
        if torch.device(device).type == "cuda":
            free_bytes = {str(device): RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]} | free_bytes
        return cls(dataset, config, free_bytes)

    @property
    def is_resident(self) -> bool:
        return self._buffer is not None

    def iterate_batches(
        self, batch_size: int, seed: Sequence[int], device: torch.device
    ) -> Iterator[tuple[Batch, int]]:
        """One epoch: this worker's slice of each global batch, with that batch's size.

        Batches have nearly equal sizes of at most `batch_size`, so the last is never a single row.
        """
        random, world_size = np.random.default_rng(seed), workers.get_world_size()
        # Index -1, for an unlabelled pair, selects the appended empty set.
        label_sets = torch.tensor(np.pad(self.statistics.label_sets, ((0, 1), (0, 0))), device=device)
        for buffer, rows in self._iterate_windows(random):
            rows = random.permutation(rows)
            text_rows = buffer.text_starts[rows] + random.integers(buffer.text_counts[rows])
            step_count = max(min(math.ceil(len(rows) / batch_size), len(rows) // world_size), 1)
            window_indices = np.stack([rows, text_rows, buffer.set_indices[rows]])
            for indices in np.array_split(window_indices, step_count, axis=1):
                total = indices.shape[1]
                if total < world_size:
                    raise UserError(f"workers={world_size} exceeds the {total} training pairs. Use fewer.")
                local_indices = torch.from_numpy(indices[:, workers.get_rank_slice(total)])
                image_indices, text_indices, set_indices = local_indices.to(buffer.image.device)
                set_indices = set_indices.to(device)
                batch = Batch(
                    image=buffer.image.index_select(0, image_indices).to(device),
                    text=buffer.text.index_select(0, text_indices).to(device),
                    labels=label_sets[set_indices].float(),
                    set_indices=set_indices,
                    all_gather=functools.partial(workers.all_gather, total=total),
                    all_average=functools.partial(workers.all_average, total=total),
                )
                yield batch, total

    def _iterate_windows(self, random: np.random.Generator) -> Iterator[tuple[FeatureBuffer, np.ndarray]]:
        order = random.permutation(len(self._groups))
        ends = np.cumsum(np.diff(self._starts)[order])
        window_indices = (ends - 1) * math.ceil(self.byte_count / WINDOW_BYTES) // self.pair_count
        windows = [order[window_indices == index] for index in np.unique(window_indices)]
        if self._buffer:
            for window in windows:
                yield self._buffer, np.concatenate([np.arange(*self._starts[i : i + 2]) for i in window])
            return
        with ThreadPoolExecutor(1) as reader:
            future = reader.submit(self._read_window, windows[0])
            for next_window in [*windows[1:], None]:
                buffer = future.result()
                if next_window is not None:
                    future = reader.submit(self._read_window, next_window)
                yield buffer, np.arange(len(buffer.set_indices))

    def _read_window(self, window: np.ndarray) -> FeatureBuffer:
        groups = [self._groups[index] for index in window]
        return self._fill_buffer(groups, read_row_groups(groups, self.manifest), "cpu")

    def _fill_buffer(self, groups: list[RowGroup], contents: Iterable[Pairs], device: str) -> FeatureBuffer:
        """Fills preallocated tensors, since concatenation would need twice the memory."""
        set_indices = np.concatenate([group.set_indices for group in groups])
        image = torch.empty(len(set_indices), self._widths[0], device=device)
        text = torch.empty(sum(group.text_count for group in groups), self._widths[1], device=device)
        image_slices = image.split([len(group.set_indices) for group in groups])
        text_slices = text.split([group.text_count for group in groups])
        counts = []
        for group, pairs, images, texts in zip(groups, contents, image_slices, text_slices, strict=True):
            pairs = pairs.take(np.flatnonzero(group.train_mask))
            images.copy_(torch.from_numpy(pairs.image))
            texts.copy_(torch.from_numpy(pairs.text))
            counts.append(pairs.text_counts)
        text_counts = np.concatenate(counts)
        return FeatureBuffer(image, text, np.cumsum(text_counts) - text_counts, text_counts, set_indices)


def _get_free_memory() -> int:
    """In bytes, and at most the container's limit."""
    free = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return int(free)
