"""Plots of what a model learned: t-SNE maps and the label graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.path import Path
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from xmr.evaluation.report.figures import COLOURS, FAINT, INK, MUTED, render_svg_uri, truncate_label
from xmr.evaluation.report.sample import ReportSample
from xmr.model.model import normalize_rows

MAX_LABELS = 36  # more names would overlap
ITEMS_PER_SET = 16
MAX_EDGES = 90


def compute_tsne(vectors: np.ndarray) -> np.ndarray:
    """[n, 2] by cosine distance. Needs at least three vectors."""
    directions = normalize_rows(vectors.astype(np.float64))
    distances = np.sqrt((2 - 2 * directions @ directions.T).clip(1e-9))
    perplexity = min(30, max(len(vectors) / 5, 1))
    mapper = TSNE(
        metric="precomputed",
        init="random",
        perplexity=perplexity,
        early_exaggeration=4,
        max_iter=500,
        angle=0.7,
        random_state=0,
    )
    with threadpool_limits(1):  # for so few points, threads only wait for each other
        return np.asarray(mapper.fit_transform(distances))


def _create_canvas(width: float, height: float, box: tuple[float, float, float, float]) -> tuple[Figure, Any]:
    figure = Figure((width, height))
    axes = figure.add_axes(box)
    axes.set_axis_off()
    return figure, axes


def plot_embeddings(
    sample: ReportSample, names: Sequence[str], learned: Mapping[str, np.ndarray]
) -> str | None:
    """Images and texts of the commonest label sets, with each set's classifier if the model has one."""
    labels = sample.pairs.labels
    sets, counts = np.unique(labels, axis=0, return_counts=True)
    sets = sets[np.argsort(-counts, kind="stable")[: len(COLOURS)]]
    images, texts = (vectors.spaces["embedding"] for vectors in sample.vectors)
    groups = []
    for colour, members in zip(COLOURS, sets, strict=False):
        items = np.flatnonzero((labels == members).all(axis=1))[:ITEMS_PER_SET]
        groups += [(colour, "image", images[items]), (colour, "text", texts[sample.pairs.text_starts[items]])]
        if "set_classifiers" in learned and (same := (learned["label_sets"] == members).all(axis=1)).any():
            groups.append((colour, "label set", learned["set_classifiers"][same]))
    sizes = [len(vectors) for _, _, vectors in groups]
    if sum(sizes) < 3:
        return None
    positions = np.split(
        compute_tsne(np.vstack([vectors for _, _, vectors in groups])), np.cumsum(sizes)[:-1]
    )
    figure, axes = _create_canvas(10.6, 4.6, (0.01, 0.02, 0.64, 0.96))
    shapes = {"image": ("o", 36), "text": ("^", 44), "label set": ("*", 230)}
    for (colour, kind, _), points in zip(groups, positions, strict=True):
        edge = INK if kind == "label set" else "white"
        marker, size = shapes[kind]
        axes.scatter(*points.T, size, colour, marker=marker, edgecolors=edge, linewidths=0.5, zorder=size)
    keys = [(MUTED, shapes[kind][0], kind) for kind in dict.fromkeys(kind for _, kind, _ in groups)]
    for colour, members in zip(COLOURS, sets, strict=False):
        keys.append((colour, "s", truncate_label(", ".join(np.array(names)[members]) or "no label", 48)))
    handles = [
        Line2D([], [], color=colour, marker=marker, linestyle="", markersize=7) for colour, marker, _ in keys
    ]
    figure.legend(handles, [name for _, _, name in keys], loc="center left", bbox_to_anchor=(0.655, 0.5))
    return render_svg_uri(figure)


def select_connected_labels(prior: np.ndarray) -> np.ndarray:
    """The best connected labels, in an order that puts linked ones side by side."""
    links = _symmetrize_adjacency(prior)
    chosen = np.argsort(-links.sum(axis=1), kind="stable")[:MAX_LABELS]
    if len(chosen) < 3:
        return chosen
    return chosen[
        leaves_list(linkage(squareform(links.max() - links[np.ix_(chosen, chosen)], checks=False), "average"))
    ]


def _symmetrize_adjacency(adjacency: np.ndarray) -> np.ndarray:
    """Undirected, without self-loops."""
    links = (adjacency + adjacency.T).clip(0) / 2
    np.fill_diagonal(links, 0)
    return np.asarray(links)


def plot_label_vectors(vectors: np.ndarray, names: Sequence[str]) -> str | None:
    if len(vectors) < 3:
        return None
    figure, axes = _create_canvas(5.2, 4.4, (0, 0, 1, 1))
    positions = compute_tsne(vectors - vectors.mean(axis=0))
    positions = (positions - positions.min(axis=0)) / np.ptp(positions, axis=0).clip(1e-9) * (0.72, 0.84) + (
        0.14,
        0.07,
    )
    names = [truncate_label(name, 18) for name in names]
    label_positions = _position_labels(positions, [0.0125 * len(name) for name in names])
    axes.add_collection(
        LineCollection(list(np.stack([positions, label_positions], axis=1)), colors=FAINT, zorder=1)
    )
    axes.scatter(*positions.T, 18, COLOURS[0], zorder=2)
    for name, label_position in zip(names, label_positions, strict=True):
        axes.text(*label_position, name, ha="center", va="center", size=7.5)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    return render_svg_uri(figure)


def _position_labels(positions: np.ndarray, widths: Sequence[float], height: float = 0.03) -> np.ndarray:
    """For each point in the unit square, the nearest centre for its name that covers no dot or other name."""
    grid = np.stack(np.meshgrid(*[np.linspace(0.02, 0.98, 80)] * 2), axis=-1).reshape(-1, 2)
    centres, sizes = positions, np.full(positions.shape, 0.018)
    for position, width in zip(positions, widths, strict=True):
        covers = (
            (np.abs(grid[:, None] - centres) < (sizes + np.array([width, height])) / 2)
            .all(axis=2)
            .any(axis=1)
        )
        outside = np.abs(grid[:, 0] - 0.5) > (1 - width) / 2
        label_position = grid[np.argmin(np.linalg.norm(grid - position, axis=1) + 2 * (covers | outside))]
        centres, sizes = np.vstack([centres, label_position]), np.vstack([sizes, (width, height)])
    return centres[len(positions) :]


def plot_label_graph(adjacency: np.ndarray, names: Sequence[str]) -> str:
    """The labels on a circle, and the strongest links as chords."""
    figure, axes = _create_canvas(5.2, 5.2, (0, 0, 1, 1))
    angles = np.linspace(0, 2 * np.pi, len(names), endpoint=False)
    positions = np.column_stack([np.cos(angles), np.sin(angles)])
    links = np.triu(_symmetrize_adjacency(adjacency))
    strongest = np.argsort(-links, axis=None)[: min(MAX_EDGES, np.count_nonzero(links))]
    ends = np.column_stack(np.unravel_index(strongest, links.shape))
    weights = links.ravel()[strongest] / (links.max() or 1)
    chords = [
        Path(
            [positions[a], 0.15 * (positions[a] + positions[b]), positions[b]],
            [Path.MOVETO, Path.CURVE3, Path.CURVE3],
        )
        for a, b in ends
    ]
    colours = [to_rgba(COLOURS[0], 0.12 + 0.7 * float(weight)) for weight in weights]
    axes.add_collection(
        PathCollection(chords, facecolors="none", edgecolors=colours, linewidths=0.4 + 2.6 * weights)
    )
    axes.scatter(*positions.T, 18, INK, zorder=3)
    for name, position, angle in zip(names, positions, np.degrees(angles), strict=True):
        left = position[0] < 0
        turn = {"rotation": angle + 180 * left, "rotation_mode": "anchor", "ha": "right" if left else "left"}
        axes.text(*1.06 * position, truncate_label(name, 17), va="center", size=8, **turn)
    axes.set(xlim=(-1.85, 1.85), ylim=(-1.85, 1.85))
    return render_svg_uri(figure)
