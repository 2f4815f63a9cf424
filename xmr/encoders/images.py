"""From the bytes of an image file to an upright sRGB image of a bounded size."""

from __future__ import annotations

import contextlib
import io
import warnings

import numpy as np
import pi_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from xmr.core.errors import TooLarge, UserError
from xmr.encoders.color_profiles import find_srgb_transform
from xmr.encoders.memory_budget import MemoryBudget
from xmr.encoders.png_metadata import remove_oversized_metadata

MAX_PIXELS = 120_000_000
# Rows and resampling coefficients take memory in proportion to the length, whatever the pixel count.
MAX_LENGTH = 500_000
# Pillow's other plugins are rarely used, and some start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
# Large images are reduced by an integer factor while width and height stay at least this.
MIN_REDUCED_LENGTH = 512
# Encoders scale the short edge up, which would turn an image one pixel high into gigabytes.
MAX_ASPECT_RATIO = 20
THUMBNAIL_LENGTH = 256
# The peak of decoding: the decoder's buffers, the image, and its rotated or converted copies.
PEAK_BYTES_PER_PIXEL = 16
DECODING_BUDGET = MemoryBudget(1 << 30)  # for all threads of the process

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# MAX_PIXELS applies instead. The filter is global because `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(content: bytes) -> Image.Image:
    """Return the first frame as a viewer shows it: in sRGB, rotated by its EXIF tag, and on white.

    Thread-safe. It blocks while other threads hold too much of `DECODING_BUDGET`.
    """
    if not content:
        raise UserError("The image file is empty.")
    try:
        image: Image.Image = Image.open(io.BytesIO(remove_oversized_metadata(content)), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_LENGTH:
            raise Image.DecompressionBombError
        # A progressive JPEG holds two bytes for each coefficient, at any output scale.
        is_progressive = bool(image.info.get("progressive"))
        coefficient_bytes = is_progressive * 2 * len(image.getbands()) * image.width * image.height
        image.draft(None, (MIN_REDUCED_LENGTH, MIN_REDUCED_LENGTH))  # JPEG decodes at a reduced scale
        with DECODING_BUDGET.reserve(coefficient_bytes + PEAK_BYTES_PER_PIXEL * image.width * image.height):
            image = _load_srgb(image)  # frees the full-size pixels before the reservation ends
        return image
    except Image.DecompressionBombError as error:
        raise TooLarge(
            f"The image is too large: the limits are {MAX_PIXELS // 10**6} megapixels, "
            f"and {MAX_LENGTH:,} pixels of width or height."
        ) from error
    except UnidentifiedImageError as error:
        raise UserError(f"The file is not an image in a supported format ({', '.join(FORMATS)}).") from error
    except Exception as error:  # Pillow's decoders raise many types for damaged files
        raise UserError(f"The image is truncated or damaged: {error}") from error


def create_thumbnail(image: Image.Image) -> bytes:
    """Return a small JPEG of a decoded image, without metadata."""
    scale = THUMBNAIL_LENGTH / max(image.size)
    if scale < 1:
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, comment=b"")
    return buffer.getvalue()


def _load_srgb(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # cameras write invalid tags beside valid pixels
        ImageOps.exif_transpose(image, in_place=True)
    transform = find_srgb_transform(image)
    if transform is None:
        return _reduce_size(_convert_to_rgb(image))
    # The transform is slow, so it follows the reduction.
    image = _reduce_size(image if image.mode == "CMYK" else _convert_to_rgb(image))
    return transform.apply(image.convert(transform.input_mode))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _convert_to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background


def _convert_to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit greyscale white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        return Image.fromarray((values >> 8).astype(np.uint8))
    # 32-bit images have no fixed white level, so their own range is used.
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    values -= min(values.min(), 0)
    values *= 255 / (values.max() or 1)
    return Image.fromarray(values.round().astype(np.uint8))


def _reduce_size(image: Image.Image) -> Image.Image:
    if (factor := min(image.size) // MIN_REDUCED_LENGTH) > 1:
        image = image.reduce(factor)
    max_length = MAX_ASPECT_RATIO * min(image.size)
    if max(image.size) > max_length:
        size = (min(image.width, max_length), min(image.height, max_length))
        image = image.resize(size, Image.Resampling.BOX)
    return image
