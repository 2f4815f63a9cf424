"""The look that all plots share, and their two output forms."""

from __future__ import annotations

import base64
import contextlib
import io
import unicodedata
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

INK, MUTED, FAINT = "#1c2330", "#667085", "#e4e7ec"
# Paul Tol's colours, which colour-blind readers can tell apart.
COLOURS = (
    *("#0077bb", "#ee7733", "#009988", "#aa3377", "#ccbb44"),
    *("#33bbee", "#cc3311", "#332288", "#117733", "#ee99aa"),
)
STYLE: dict[str, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c4c9d4",
    "axes.labelcolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "grid.color": FAINT,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "text.color": INK,
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
    "text.parse_math": False,  # a label may hold dollar signs
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "xmr",
}


@contextlib.contextmanager
def use_plot_style() -> Iterator[None]:
    """Draw and save inside this block. Also a decorator."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_figure(width: float = 5.2, height: float = 3.4, **settings: Any) -> tuple[Figure, Any]:
    """One plot with fixed margins, which saves laying it out twice."""
    figure = Figure((width, height))
    figure.subplots_adjust(0.75 / width, 0.5 / height, 1 - 0.15 / width, 1 - 0.15 / height)
    return figure, figure.subplots(subplot_kw=settings)


def add_legend_above(axes: Any) -> None:
    """Where no line can cross it."""
    axes.figure.subplots_adjust(top=1 - 0.5 / axes.figure.get_figheight())
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(-0.02, 1), columnspacing=1.2, handlelength=1.5)


def truncate_label(text: str, length: int = 24) -> str:
    """Users' text, fit for a plot. XML has no way to write control characters."""
    text = "".join(" " if unicodedata.category(c) in ("Cc", "Cs", "Cn") else c for c in text[: length + 1])
    return text if len(text) <= length else text[: length - 1] + "…"


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def render_svg_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return build_data_uri("image/svg+xml", buffer.getvalue())


def build_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
