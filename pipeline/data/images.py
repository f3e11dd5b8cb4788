"""Decoding image files to upright sRGB pixels, and lossless PNG encoding."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Literal

import numpy as np
import pillow_heif
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import putchunk

Pixels = NDArray[np.uint8]  # shape (..., height, width, 3)


MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million

# An allowlist: Pillow would otherwise pass PostScript with an image extension to Ghostscript.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_SUPPORTED_EXTENSIONS = (
    "jpg jpeg jpe jfif mpo png apng webp heic heif hif avif tif tiff bmp gif ppm pgm pbm pnm"
    " jp2 j2k"
)
_UNSUPPORTED_EXTENSIONS = (
    "arw cr2 cr3 dcm dng eps exr hdr ico jxl nef orf pef psd raf raw rw2 srw svg tga xcf"
)
_IMAGE_SUFFIXES = tuple(
    f".{extension}" for extension in f"{_SUPPORTED_EXTENSIONS} {_UNSUPPORTED_EXTENSIONS}".split()
)

# Fast integer downscaling stops at this multiple of the final size, so it causes no aliasing.
_REDUCING_GAP = 3

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_SUB_FILTER = 1  # each byte is stored as its difference from the pixel to its left
_PNG_COMPRESSION_LEVEL = 1

Image.init()
pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS


class UnreadableImageError(Exception):
    """The file is corrupt, too large or in an unsupported format. The message has the reason."""


def has_image_suffix(name: str) -> bool:
    """Return whether `name` is an image file. Unsupported formats count, to be reported later."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def read_image(path: Path, size: int, fit: Literal["stretch", "crop"]) -> Pixels:
    """Decode an image as a viewer displays it: upright, in sRGB, on a white background.

    Args:
        path: The image file.
        size: The height and width of the result, in pixels.
        fit: Whether a non-square image is stretched or center-cropped.

    Returns:
        uint8 pixels of shape (size, size, 3).

    Raises:
        UnreadableImageError: The file is missing, corrupt, too large or in an unsupported format.
    """
    with _open_image(path) as image:
        image.draft(None, (size * _REDUCING_GAP, size * _REDUCING_GAP))
        image.load()
        # Rotation and color conversion commute with a centered resize, and are cheaper after it.
        square = _resize_to_square(_convert_to_8_bit(image), size, fit)
        rgb = _convert_to_srgb(square, image.info.get("icc_profile"))
        if square.has_transparency_data:
            background = Image.new("RGB", rgb.size, "white")
            rgb = Image.composite(rgb, background, square.getchannel("A"))
        return np.array(_apply_orientation(rgb, image))


def encode_png(pixels: Pixels) -> bytes:
    """Encode uint8 `pixels` of shape (height, width, 3) as a PNG without metadata.

    Pillow's encoder tries four filters on every row. One fixed filter and ISA-L's compressor are
    six times faster, and the files are less than a tenth larger.
    """
    height, width, _ = pixels.shape
    differences = np.diff(pixels, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    scanlines = np.hstack([np.full((height, 1), _PNG_SUB_FILTER, np.uint8), differences])
    buffer = BytesIO()
    buffer.write(_PNG_SIGNATURE)
    # 8 bits per channel, color type 2 (RGB), default compression and filtering, no interlacing.
    putchunk(buffer, b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
    putchunk(buffer, b"IDAT", isal_zlib.compress(scanlines.tobytes(), _PNG_COMPRESSION_LEVEL))
    putchunk(buffer, b"IEND")
    return buffer.getvalue()


def decode_png(data: bytes) -> np.ndarray:
    """Decode a PNG from `encode_png`. Corrupt `data` raises `UnreadableImageError`."""
    with _open_image(BytesIO(data)) as image:
        return np.array(image.convert("RGB"))


@contextmanager
def _open_image(source: Path | BytesIO) -> Iterator[Image.Image]:
    """Open and verify an image. Decoding errors in the block become `UnreadableImageError`."""
    size_error = UnreadableImageError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    formats = [name for name in _ALLOWED_FORMATS if name in Image.OPEN]
    try:
        with Image.open(source, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            image.verify()  # decoding does not check a PNG's checksums
        with Image.open(source, formats=formats) as image:
            yield image
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise size_error from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("corrupt, or not in a supported image format") from error
    except Exception as error:  # decoders raise nearly every built-in exception on corrupt files
        reason = getattr(error, "strerror", None) or f"corrupt or truncated ({error})"
        raise UnreadableImageError(reason) from error


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Convert to an 8-bit mode that supports resampling, with transparency as an alpha channel."""
    if image.mode.startswith(("I", "F")):
        return _scale_grayscale(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode in (mode, "CMYK") else image.convert(mode)


def _scale_grayscale(image: Image.Image) -> Image.Image:
    """Scale 16-bit or float grayscale to 8 bits. Pillow's conversion would clip it at 255."""
    values = np.asarray(image)
    max_value = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= max_value:
        raise UnreadableImageError(
            f"pixel values are outside 0 to {max_value}; export the image with 8 or 16 bits"
        )
    scaled = values * np.float32(255 / max_value)
    grayscale = Image.fromarray(scaled.round(out=scaled).astype(np.uint8))
    if "transparency" in image.info:
        grayscale.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grayscale


def _resize_to_square(image: Image.Image, size: int, fit: str) -> Image.Image:
    width, height = image.size
    if fit == "crop":
        width = height = min(image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    box = (left, top, left + width, top + height)
    return image.resize((size, size), Image.Resampling.BICUBIC, box, _REDUCING_GAP)


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    opaque = image.convert(image.mode.removesuffix("A"))
    unmanaged = opaque.convert("RGB")
    if profile:
        # Viewers ignore a profile that is corrupt or for another color mode.
        with suppress(ImageCms.PyCMSError, ValueError):
            managed = _build_srgb_transform(profile, opaque.mode).apply(opaque)
            # Converting between sRGB profiles only adds rounding error: keep the exact pixels.
            if np.max(ImageChops.difference(managed, unmanaged).getextrema()) > 1:
                return managed
    return unmanaged


@lru_cache(maxsize=32)  # building a transform takes longer than decoding a small image
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")


def _apply_orientation(image: Image.Image, original: Image.Image) -> Image.Image:
    """Rotate or flip `image` by the EXIF orientation of `original`."""
    image.info.clear()  # inherited EXIF and XMP data would override the tag
    with suppress(Exception):  # viewers ignore a corrupt EXIF block
        orientation = original.getexif()[ExifTags.Base.Orientation]
        image.getexif()[ExifTags.Base.Orientation] = int(orientation)
    return ImageOps.exif_transpose(image)
