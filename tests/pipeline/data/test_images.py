import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from sea_eval.pipeline.data.images import UnreadableImageError, decode_png, encode_png, read_image

SHARED_DATA = Path(__file__).parents[4] / "shared/data"
COLORS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (220, 220, 40)]], np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)

# Maps upright pixels to the stored pixels, for each EXIF orientation.
ORIENTATION_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, 3),
}


def create_quadrants():
    return COLORS.repeat(32, axis=0).repeat(48, axis=1)


def assert_quadrants(pixels):
    assert pixels.shape == (32, 32, 3)
    assert pixels.dtype == np.uint8
    assert np.abs(pixels[8::16, 8::16].astype(int) - COLORS).max() <= 8


def encode_chunk(chunk_type, data):
    return (
        struct.pack(">I", len(data))
        + chunk_type
        + data
        + struct.pack(">I", zlib.crc32(chunk_type + data))
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif", "ppm", "avif"])
def test_read_image_decodes_supported_formats(tmp_path, suffix):
    Image.fromarray(create_quadrants()).save(tmp_path / f"a.{suffix}")
    assert_quadrants(read_image(tmp_path / f"a.{suffix}", 32, "stretch"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(ORIENTATION_TRANSFORMS[orientation](create_quadrants())).save(
        tmp_path / f"a.{suffix}", exif=exif
    )
    assert_quadrants(read_image(tmp_path / f"a.{suffix}", 32, "crop"))


def test_read_image_rotates_heic_once():
    assert_quadrants(read_image(Path(__file__).parent / "quadrants_turned.heic", 32, "crop"))


def test_read_image_ignores_corrupt_metadata(tmp_path):
    Image.fromarray(create_quadrants()).save(
        tmp_path / "a.png", exif=b"nonsense", icc_profile=b"junk"
    )
    assert_quadrants(read_image(tmp_path / "a.png", 32, "stretch"))


def test_read_image_converts_cmyk(tmp_path):
    Image.fromarray(create_quadrants()).convert("CMYK").save(tmp_path / "a.jpg", quality=95)
    assert_quadrants(read_image(tmp_path / "a.jpg", 32, "stretch"))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_read_image_scales_16_bit_values(tmp_path, suffix):
    Image.fromarray(NOISE[..., 0].astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    assert (read_image(tmp_path / f"a.{suffix}", 32, "stretch") == NOISE[..., :1]).all()


def test_read_image_requires_floats_in_unit_range(tmp_path):
    Image.fromarray(NOISE[..., 0] / np.float32(255)).save(tmp_path / "a.tif")
    assert (read_image(tmp_path / "a.tif", 32, "stretch") == NOISE[..., :1]).all()
    Image.fromarray(NOISE[..., 0].astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImageError, match="outside 0 to 1"):
        read_image(tmp_path / "a.tif", 32, "stretch")


@pytest.mark.parametrize(
    ("mode", "color", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), {}, (127, 127, 255)),
        ("LA", (0, 51), {}, (204, 204, 204)),
        ("P", 0, {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("I;16", 300, {"transparency": 300}, (255, 255, 255)),
        ("1", 0, {}, (0, 0, 0)),
    ],
)
def test_read_image_composites_transparency_on_white(tmp_path, mode, color, options, expected):
    Image.new(mode, (20, 30), color).save(tmp_path / "a.png", **options)
    assert (read_image(tmp_path / "a.png", 8, "stretch") == expected).all()


def test_read_image_applies_icc_profile(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.fromarray(create_quadrants()[..., ::-1]).save(tmp_path / "a.png", icc_profile=swapped)
    assert_quadrants(read_image(tmp_path / "a.png", 32, "stretch"))


@pytest.mark.parametrize("fit", ["stretch", "crop"])
@pytest.mark.parametrize("has_profile", [False, True])
def test_read_image_keeps_pixels_at_requested_size(tmp_path, fit, has_profile):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(NOISE).save(tmp_path / "a.png", icc_profile=srgb if has_profile else None)
    assert (read_image(tmp_path / "a.png", 32, fit) == NOISE).all()


def test_read_image_crops_center(tmp_path):
    Image.fromarray(np.pad(NOISE, ((0, 0), (20, 20), (0, 0)))).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png", 32, "crop") == NOISE).all()
    assert not read_image(tmp_path / "a.png", 32, "stretch")[:, :4].any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1)])
@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_read_image_accepts_extreme_aspect_ratios(tmp_path, shape, fit):
    Image.new("L", shape, 77).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png", 16, fit), np.full((16, 16, 3), 77))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "gif"])
def test_read_image_rejects_truncated_file(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UnreadableImageError):
        read_image(path, 8, "stretch")


@pytest.mark.parametrize("content", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n"])
def test_read_image_rejects_unsupported_content(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImageError, match="format"):
        read_image(tmp_path / "a.jpg", 8, "stretch")


def test_read_image_rejects_missing_file(tmp_path):
    with pytest.raises(UnreadableImageError, match="No such file"):
        read_image(tmp_path / "a.jpg", 8, "stretch")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [16_000, 100_000])
def test_read_image_rejects_oversized_image_from_header(tmp_path, size):
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", b""))
    with pytest.raises(UnreadableImageError, match="250 megapixels"):
        read_image(tmp_path / "a.png", 8, "stretch")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_read_image_decodes_large_jpeg_at_reduced_resolution(tmp_path):
    Image.new("RGB", (8160, 6144), (200, 30, 30)).save(tmp_path / "a.jpg")
    script = (
        "import re, sys; from sea_eval.pipeline.data.images import read_image\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak(); read_image(sys.argv[1], 224, 'stretch'); print(peak() - before)"
    )
    kilobytes = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.jpg"])
    assert int(kilobytes) < 30_000  # a full-resolution decode takes 200,000


def test_png_round_trip_is_lossless_without_metadata():
    data = encode_png(NOISE)
    assert (decode_png(data) == NOISE).all()
    assert data == encode_png(NOISE.copy())
    start, chunk_types = 8, set()
    while start < len(data):
        chunk_types.add(data[start + 4 : start + 8])
        start += 12 + int.from_bytes(data[start : start + 4])
    assert chunk_types == {b"IHDR", b"IDAT", b"IEND"}


def test_decode_png_rejects_corrupt_data():
    data = encode_png(NOISE)
    flipped = data[:500] + bytes([data[500] ^ 1]) + data[501:]
    for corrupt in (flipped, data[:-20], b""):
        with pytest.raises(UnreadableImageError):
            decode_png(corrupt)


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the shared samples")
def test_read_image_decodes_exif_and_pngsuite_samples():
    paths = sorted(SHARED_DATA.glob("exif/*.jpg"))
    upright, *rotated = (read_image(path, 64, "crop") for path in paths)
    assert len(rotated) == 3
    for pixels in rotated:
        assert np.abs(pixels.astype(int) - upright).mean() < 2
    for name in ("tbbn3p08", "tbrn2c08", "tbwn0g16", "basn6a16", "basn4a08"):
        assert (read_image(SHARED_DATA / f"pngsuite/{name}.png", 32, "crop")[0, 0] == 255).all()
    for path in SHARED_DATA.glob("pngsuite/basn*.png"):
        assert read_image(path, 32, "crop").std() > 20
