"""An image reaches the model as a viewer shows it."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from jspec import JspecError
from jspec.text.images import image_source, open_image

pytestmark = pytest.mark.lowest
GREYS = np.array([[0, 64], [128, 255]])


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(source):
    return np.asarray(open_image(source)).tolist()


def in_colour(greys):
    return np.stack([greys] * 3, axis=-1).tolist()


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("int32", 65535, "TIFF"),
        ("int32", 255, "TIFF"),
        ("float32", 1, "TIFF"),
        ("uint8", 255, "PNG"),
    ],
)
def test_deep_grey_is_scaled(dtype, white, kind):
    image = Image.fromarray((GREYS * white / 255).astype(dtype))
    assert seen(saved(image, kind)) == seen(image) == in_colour(GREYS)


@pytest.mark.parametrize(("white", "brightest"), [(1, 1.14), (255, 255.5), (9, 9)])
def test_floats_may_overshoot_their_range_or_have_their_own(white, brightest):
    assert seen(Image.fromarray(np.float32([[0, 0.2 * white, brightest]]))) == in_colour(
        [[0, 51, 255]]
    )


def test_a_tiff_may_count_from_white():
    scan = saved(Image.fromarray(np.uint16(GREYS * 257)), "TIFF", tiffinfo={262: 0})
    assert seen(scan) == in_colour(255 - GREYS)


def test_a_dark_16_bit_image_stays_dark():
    assert seen(saved(Image.fromarray(np.uint16([[0, 257]])))) == in_colour([[0, 1]])


@pytest.mark.filterwarnings("error")
def test_what_is_clear_shows_white():
    ink = Image.fromarray(np.uint8([[[0, 0], [0, 255], [0, 128]]]))
    for source in (ink, ink.convert("La"), saved(ink), saved(ink.convert("RGBA"), "TIFF")):
        assert seen(source) == in_colour([[255, 0, 127]])
    grey = Image.fromarray(np.uint8([[0, 50]]))
    deep = Image.fromarray(np.uint16([[0, 50 * 257]]))
    keyed = [saved(x, transparency=0) for x in (grey, grey.convert("P"), deep)]
    keyed += [saved(grey.convert("RGB"), transparency=(0, 0, 0))]
    keyed += [saved(grey.convert("P"), transparency=bytes([0, 254]))]
    assert list(map(seen, keyed)) == [in_colour([[255, 50]])] * 5


def test_a_colour_profile_is_applied_unless_it_is_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    red = Image.new("RGB", (1, 1), (255, 0, 0))
    assert seen(saved(red, icc_profile=swapped)) == [[[0, 0, 255]]]
    assert seen(saved(red, icc_profile=srgb[:99])) == [[[255, 0, 0]]]


def test_a_photo_is_turned_upright_and_cmyk_keeps_its_colours():
    (exif := Image.Exif())[0x0112] = 6
    assert seen(saved(Image.fromarray(np.uint16(GREYS * 257)), exif=exif)) == in_colour(
        np.rot90(GREYS, -1)
    )
    assert seen(saved(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF")) == [[[255, 0, 0]]]


def test_the_home_of_an_unknown_user_is_a_missing_file():
    with pytest.raises(JspecError, match="No such file"):
        open_image(image_source("~nouser/a.png"))
