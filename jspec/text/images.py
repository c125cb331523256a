"""Opening users' images. Nothing here fetches a URL."""

import base64
import binascii
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from jspec.errors import JspecError, first_line

ImageSource = Image.Image | Path | bytes
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Other decoders may run external programs.
MAX_PIXELS = 80_000_000
TIFF_PHOTOMETRIC = 262
WHITE_IS_ZERO = 0


def image_source(given: object) -> ImageSource:
    """Take a PIL image, a path, a data URL or a file's bytes."""
    if isinstance(given, Image.Image | bytes):
        return given
    if isinstance(given, str) and given[:5].lower() == "data:":
        header, _, data = given.partition(",")
        try:
            if header.lower().endswith(";base64"):
                return base64.b64decode("".join(data.split()), validate=True)
        except (binascii.Error, ValueError):
            pass
        raise JspecError("An image's data URL must look like data:image/png;base64,<base64 text>.")
    if isinstance(given, str) and re.match(r"[A-Za-z][\w+.-]+://", given):
        raise JspecError("jspec fetches no URL; give the image as a path or a data URL.")
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        return Path(os.path.expanduser(given))
    raise JspecError(f"An image must be a PIL image, a path or a data URL, not {given!r:.40}.")


def name_of(source: ImageSource) -> str:
    return f"The image {source}" if isinstance(source, Path) else "An image"


def open_image(source: ImageSource) -> Image.Image:
    """Return the image as a viewer shows it: upright, in 8-bit sRGB, with transparency on white."""
    with _opened(source) as image:
        return _decoded(image)


def image_size(source: ImageSource) -> tuple[int, int]:
    """Return the width and height that the file's header gives, before any rotation."""
    with _opened(source) as image:
        return image.size


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, Image.Image):
                yield _checked(source, source)
                return
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=FORMATS) as image:
                yield _checked(image, source)
    except JspecError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(source) from None
    except Image.UnidentifiedImageError:
        raise JspecError(f"{name_of(source)} is not a {', '.join(FORMATS)} file.") from None
    except Exception as error:  # Each decoder has its own exception types.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise JspecError(f"{name_of(source)} could not be read: {cause}.") from error


def _checked(image: Image.Image, source: ImageSource) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(source)
    if not image.width * image.height:
        raise JspecError(f"{name_of(source)} has no pixels.")
    return image


def _decoded(image: Image.Image) -> Image.Image:
    inverted = getattr(image, "tag_v2", {}).get(TIFF_PHOTOMETRIC) == WHITE_IS_ZERO
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image, inverted)
    if image.mode in ("La", "RGBa"):  # premultiplied
        image = image.convert(image.mode.upper())
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _in_srgb(image, profile)
    if opacity is None:
        return colours
    del image  # Each copy may take hundreds of megabytes.
    page = Image.new("RGB", colours.size, "white")
    page.paste(colours, mask=opacity)
    return page


def _white(image: Image.Image, brightest: float) -> float:
    """Return the value of white. Modes wider than 16 bits fix none, so guess from `brightest`."""
    if ";16" in image.mode:
        return 2**16 - 1
    if image.mode == "I":
        return next(x for x in (255, 2**16 - 1, brightest) if x >= brightest)
    # A float image is usually in 0-1 or 0-255, but resampling can overshoot the range a little.
    return 1 if brightest < 1.5 else 255 if 64 < brightest < 1.5 * 255 else brightest


def _in_8_bits(image: Image.Image, inverted: bool) -> Image.Image:
    """Scale high-bit-depth greyscale to 8 bits. Pillow's own conversion would clip it."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    shares = (values / _white(image, values.max())).clip(0, 1)
    grey = Image.fromarray(np.rint(255 * (1 - shares if inverted else shares)).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    # By way of RGBA, since Pillow warns when a palette loses its transparency.
    image = _in_mode(image.convert("RGBA") if image.mode == "P" else image, mode)
    if profile:
        with suppress(ImageCms.PyCMSError):  # Ignore a damaged ICC profile, as viewers do.
            srgb = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            image = shown or image
    return _in_mode(image, "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # which would copy it


def _too_large(source: ImageSource) -> JspecError:
    return JspecError(f"{name_of(source)} has over {MAX_PIXELS:,} pixels; scale it down.")
