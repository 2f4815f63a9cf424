import base64
import io
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile

from xmr.core.errors import TooLarge, UserError
from xmr.encoders import images
from xmr.encoders.images import (
    MAX_ASPECT_RATIO,
    MIN_REDUCED_LENGTH,
    THUMBNAIL_LENGTH,
    create_thumbnail,
    decode,
)
from xmr.encoders.memory_budget import MemoryBudget

# 64 x 32, red on the left and blue on the right, with EXIF orientation 6. pi-heif has no encoder.
ROTATED_HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAA"
    "ADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAACUAAgAAAAACEQABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAA"
    "AAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADmaXBjbwAAAHZodmNDAQNwAAAA"
    "kAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq"
    "5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xh"
    "cAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBpeGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEA"
    "AQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAFFtZGF0AAAAISgBrxmA70mlv//ihh/5rWv+v7IX//LxJ34ken/W"
    "5ENtbwAAAAZFeGlmAABNTQAqAAAACAABARIAAwAAAAEABgAAAAAAAA=="
)


pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")


def save_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def create_gradient(width=60, height=40):
    return Image.merge("RGB", [Image.linear_gradient("L").rotate(90 * n) for n in range(3)]).resize(
        (width, height)
    )


def compute_mean_error(first, second):
    assert (first.mode, first.size) == ("RGB", second.size)
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("pattern", "reference", "count", "limit"),
    [
        ("same*", "reference", 6, 4),
        ("grey_16bit*", "grey_reference", 1, 0.5),
        ("mark_t*", "mark_reference", 1, 0.5),
    ],
)
def test_odd_files_show_the_reference_image(data, pattern, reference, count, limit):
    files = list((data / "odd_images").glob(pattern))
    assert len(files) == count
    for file in files:
        assert (
            compute_mean_error(decode(file.read_bytes()), Image.open(file.with_name(f"{reference}.png")))
            < limit
        ), file.name


def test_a_single_pixel_and_an_animation_decode(data):
    assert decode((data / "odd_images/valid_1x1.png").read_bytes()).getpixel((0, 0)) == (255, 0, 0)
    animation = data / "odd_images/valid_animated.gif"
    assert compute_mean_error(decode(animation.read_bytes()), Image.open(animation)) == 0


@pytest.mark.parametrize(
    ("name", "error_type", "cause"),
    [
        ("bad_196_megapixels.png", TooLarge, "megapixels"),
        ("bad_empty.jpg", UserError, "empty"),
        ("bad_html.jpg", UserError, "not an image"),
        ("bad_truncated.jpg", UserError, "truncated"),
    ],
)
def test_bad_files_are_refused_with_their_cause(data, name, error_type, cause):
    with pytest.raises(error_type, match=cause):
        decode((data / "odd_images" / name).read_bytes())


def test_the_pixel_limit_holds_below_pillows_own():
    with pytest.raises(TooLarge):
        decode(save_image(Image.new("1", (11_000, 11_000))))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_a_large_image_is_reduced_and_still_upright(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = decode(
        save_image(create_gradient(3200, 2200).transpose(Image.Transpose.ROTATE_90), image_format, exif=exif)
    )
    assert MIN_REDUCED_LENGTH <= image.height < 2 * MIN_REDUCED_LENGTH
    assert compute_mean_error(image, create_gradient(*image.size)) < 2


def test_a_faulty_tag_is_ignored():
    rotation, text_for_a_number = (0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, 4, b"abc\0")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (rotation, text_for_a_number))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert decode(save_image(create_gradient(60, 40), "JPEG", exif=exif)).size == (40, 60)


def test_a_strip_cannot_grow_without_bound():
    assert decode(save_image(Image.new("L", (60_000, 1)))).size == (MAX_ASPECT_RATIO, 1)


@pytest.mark.parametrize(
    ("mode", "options"), [("LA", {}), ("P", {"transparency": 0}), ("L", {"transparency": 0})]
)
def test_every_kind_of_transparency_is_white(mode, options):
    assert decode(save_image(Image.new(mode, (2, 2)), **options)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(("dtype", "white"), [(np.float32, 1), (np.int32, 65535), (">u2", 65535)])
def test_high_bit_depth_greyscale_keeps_its_shades(dtype, white):
    grey = Image.linear_gradient("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert compute_mean_error(decode(save_image(deep, "TIFF")), grey) < 1


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP"]), st.integers(0, 300), st.binary(max_size=6)
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damage_gives_a_image_or_a_user_error(image_format, position, damage):
    content = save_image(create_gradient(16, 12), image_format)
    try:
        assert decode(content[:position] + damage + content[position + 4 :]).mode == "RGB"
    except UserError as error:
        assert "image" in str(error)


def test_a_thumbnail_is_small_and_carries_no_metadata():
    exif = Image.Exif()
    exif[0x013B] = "private"
    content = create_thumbnail(
        decode(save_image(create_gradient(900, 300), "JPEG", exif=exif, comment="private"))
    )
    assert Image.open(io.BytesIO(content)).size == (THUMBNAIL_LENGTH, 85)
    assert b"private" not in content


def test_heic_is_decoded_upright():
    image = decode(ROTATED_HEIC)
    assert image.size == (32, 64)
    np.testing.assert_allclose(np.asarray(image)[[8, 56], 16], [(255, 0, 0), (0, 0, 255)], atol=12)
    with pytest.raises(UserError, match="image"):
        decode(ROTATED_HEIC[:-40])


def create_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


@pytest.mark.parametrize("size", [(1, 120_000_000), (120_000_000, 1), (200, 600_000)])
def test_an_extreme_length_is_refused_before_decoding(monkeypatch, size):
    content = save_image(Image.new("RGBA", (1, 1)))
    header = create_png_chunk(b"IHDR", struct.pack(">II", *size) + content[24:29])
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")  # allocates the pixels
    with pytest.raises(TooLarge, match="500,000 pixels"):
        decode(content[:8] + header + content[33:])


@pytest.mark.parametrize("offset", [33, -12], ids=["before the pixels", "after the pixels"])
@pytest.mark.parametrize(
    ("chunk_type", "prefix", "byte_count", "repeat_count"),
    [
        (b"zTXt", b"Comment\0\0", 2_000_000, 1),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0", 2_000_000, 1),
        (b"iCCP", b"printer\0\0", 2_000_000, 1),
        (b"zTXt", b"Comment\0\0", 1_000_000, 70),
    ],
)
def test_large_png_metadata_is_skipped(chunk_type, prefix, byte_count, repeat_count, offset):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = save_image(create_gradient(), exif=exif)
    metadata = create_png_chunk(chunk_type, prefix + zlib.compress(b"x" * byte_count)) * repeat_count
    assert compute_mean_error(decode(content[:offset] + metadata + content[offset:]), decode(content)) == 0


def test_large_images_are_decoded_one_at_a_time_while_small_ones_proceed(monkeypatch):
    monkeypatch.setattr(images, "DECODING_BUDGET", budget := MemoryBudget(1_000_000))
    large, small = save_image(create_gradient(300, 300)), save_image(create_gradient(20, 20))
    is_reserved, reservations_seen, load_srgb = threading.Event(), [], images._load_srgb
    monkeypatch.setattr(
        images, "_load_srgb", lambda image: reservations_seen.append(is_reserved.is_set()) or load_srgb(image)
    )
    with ThreadPoolExecutor(2) as threads:
        with budget.reserve(10**9):
            is_reserved.set()
            blocked = threads.submit(decode, large)
            assert threads.submit(decode, small).result(60).size == (20, 20)
            with pytest.raises(TimeoutError):
                blocked.result(0.2)
            is_reserved.clear()
        assert blocked.result(60).size == (300, 300) and reservations_seen == [True, False]
        for _ in range(2):  # a failure releases its reservation
            assert isinstance(threads.submit(decode, large[:-200]).exception(60), UserError)


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile with its red and blue primaries exchanged.
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB"), ("TIFF", "RGB")],
)
def test_a_color_profile_is_applied(image_format, mode):
    content = save_image(
        Image.new("RGB", (8, 8), (204, 102, 0)).convert(mode), image_format, icc_profile=BGR_PROFILE
    )
    np.testing.assert_allclose(decode(content).getpixel((4, 4)), (0, 102, 204), atol=4)


def test_a_linear_gray_profile_is_applied():
    curve = b"curv" + bytes(8)  # no entries: the identity
    tags = struct.pack(">I4sII", 1, b"kTRC", 144, len(curve))
    profile = struct.pack(">I", 156) + SRGB_PROFILE[4:128].replace(b"RGB ", b"GRAY") + tags + curve
    image = decode(save_image(Image.new("L", (4, 4), 128), icc_profile=profile))
    np.testing.assert_allclose(image.getpixel((0, 0)), (188, 188, 188), atol=1)


@pytest.mark.parametrize(
    ("mode", "profile"),
    [
        ("RGB", SRGB_PROFILE),
        ("RGB", BGR_PROFILE[:200]),
        ("RGB", b"junk"),
        ("CMYK", BGR_PROFILE),
        ("L", BGR_PROFILE),
    ],
    ids=["sRGB", "truncated", "not a profile", "RGB on CMYK", "RGB on gray"],
)
def test_other_profiles_leave_the_pixels_exact(mode, profile):
    image = create_gradient().convert(mode)
    content = save_image(image, "TIFF", icc_profile=profile)
    assert compute_mean_error(decode(content), image) == 0
