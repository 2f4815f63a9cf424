"""Varied inputs for calibrating an optimized backend, and separate ones for parity checks."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from xmr.core.encoder_spec import Modality

CALIBRATION_TEXTS = (
    "A brown dog jumps over a fallen tree in the snow.",
    "sunset beach clouds sky water travel 2009 nikon",
    "Women's waterproof hiking jacket, navy blue, size M (SKU 48213)",
    "bicycle",
    "what does a red panda eat?",
    "After the war, a retired detective returns to his home town, where a string of thefts leads him to a "
    "secret that his family has kept for three generations.",
    "Ein altes Haus am See, umgeben von Bergen",
    "一只猫坐在窗台上",
    "Figure 2: cross-section of a leaf at 400x magnification",
    "two people are talking at a table",
    "green apple",
    "Map of the railway lines north of the river",
)
CHECK_TEXTS = (
    "violin",
    "a child flying a kite",
    "Stainless steel kettle, 1.7 L, with temperature control",
    "street night city lights rain blackandwhite",
    "The cathedral was rebuilt in 1421 after a fire, and its tower remained the tallest in the region "
    "until the nineteenth century.",
    "un plato de pasta con tomate",
    "Several trucks are parked beside a warehouse.",
    "happy birthday!",
)


def create_calibration_inputs(modality: Modality) -> list[Any]:
    if modality == "text":
        return list(CALIBRATION_TEXTS)
    temple, flower, portrait = _load_photos()
    return [temple, flower.crop((150, 50, 500, 400)), portrait.crop((0, 280, 512, 600)), _draw_shapes(0)]


def create_check_inputs(modality: Modality) -> list[Any]:
    if modality == "text":
        return [*CHECK_TEXTS, " ".join(CHECK_TEXTS * 8)]  # the last exceeds 512 tokens
    temple, flower, portrait = _load_photos()
    gray = ImageOps.grayscale(temple.crop((300, 150, 640, 427))).convert("RGB")
    return [portrait, flower, gray, temple.crop((60, 100, 300, 340)), _draw_shapes(1), _draw_shapes(2)]


def _load_photos() -> list[Image.Image]:
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    portrait = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
    return [*map(Image.fromarray, load_sample_images().images), portrait]


def _draw_shapes(seed: int) -> Image.Image:
    """Flat shapes and lettering on white, as in icons and product images."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (256, 256), "white")
    canvas = ImageDraw.Draw(image)
    for shape in (canvas.ellipse, canvas.rectangle, canvas.ellipse):
        corners = np.sort(rng.integers(20, 236, size=(2, 2)), axis=0)
        shape(corners.ravel().tolist(), tuple(rng.integers(256, size=3).tolist()), "black", 4)
    canvas.text((40, 200), CHECK_TEXTS[seed][:12], "black", font_size=28)
    return image
