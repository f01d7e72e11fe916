"""Decodes one image file, without losing its levels or what its alpha channel draws."""

import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from dfl_dist.errors import InputError

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # others, such as EPS, may start a program
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_VANISHING = 0.1  # the share of a picture that must merge with its background for alpha to be needed


class Picture(NamedTuple):
    """One image as its file holds it."""

    file: str
    pixels: np.ndarray  # upright, and H×W×1 if stored as grey, otherwise H×W×3
    alpha: np.ndarray | None  # H×W×1, unless it is the same everywhere
    has_more_frames: bool


def read_picture(file: str) -> Picture:
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is turned.
        with open(file, "rb") as stream:
            stored = Image.open(stream, formats=_FORMATS)
            has_more_frames = stored.format != "MPO" and getattr(stored, "is_animated", False)
            if tiles := _tiles_of_each_byte(stored):
                upper, lower = (_decode(Image.open(stream, formats=_FORMATS), part) for part in tiles)
                pixels = upper.astype(np.uint16) << 8 | lower
                if tiles[0][0].args == "LA;16B":
                    pixels = np.ascontiguousarray(lower).view(">u2").astype(np.uint16)
            else:
                pixels = _decode(stored, stored.tile)
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ValueError("it holds NaN or infinity")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise unreadable(file, error) from error
    if pixels.shape[2] in (1, 3):
        return Picture(file, pixels, None, has_more_frames)
    alpha = pixels[..., -1:]
    return Picture(file, pixels[..., :-1], alpha if np.ptp(alpha) else None, has_more_frames)


def unreadable(file: str, error: Exception) -> InputError:
    return InputError(f"{file} cannot be read as an image ({error}). Replace or remove it.")


def _decode(stored: Any, tiles: list[Any]) -> np.ndarray:
    """Upright H×W×C pixels: grey or RGB, and then alpha if there is any."""
    stored.tile = tiles
    ImageOps.exif_transpose(stored, in_place=True)
    if stored.mode == "F" or stored.mode.startswith("I"):
        pixels = np.atleast_3d(np.asarray(stored))
        if stored.mode == "I" and stored.format == "TIFF" and stored.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1:
            return pixels.view(np.uint32)  # Pillow takes all 32-bit integers as signed
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    mode = {"1": "L", "L": "L", "LA": "LA", "RGB": "RGB"}.get(stored.mode, "RGBA")
    return np.atleast_3d(np.asarray(stored if stored.mode == mode else stored.convert(mode)))


def _tiles_of_each_byte(stored: Any) -> list[list[Any]]:
    """How to decode the upper and the lower bytes of 16-bit colour, of which Pillow keeps only the upper."""
    if stored.mode not in ("RGB", "RGBA") or not stored.tile:
        return []
    first = stored.tile[0]
    if first.codec_name == "ppm" and first.args[-1] > 255:
        return [[first._replace(codec_name="raw", args=f"RGB;{byte}")] for byte in ("16B", "16L")]
    if first.args == "LA;16B":  # as RGBA, its four bytes come as they are stored
        return [[first], [first._replace(args="RGBA")]]
    if stored.format == "PNG" and first.args.endswith(";16B"):
        return [[first], [first._replace(args=f"{stored.mode};16L")]]
    if stored.format != "TIFF" or stored.tag_v2.get(BITSPERSAMPLE, (1,))[0] != 16:
        return []
    if stored.tag_v2.get(PLANAR_CONFIGURATION) == 2:
        raise ValueError("its 16-bit colours are stored in separate planes, and must be interleaved")
    other = first.args[0][:-3] + _OTHER_BYTE[first.args[0][-3:]]
    return [stored.tile, [tile._replace(args=(other, *tile.args[1:])) for tile in stored.tile]]


def on_background(picture: Picture, grey: int | None) -> np.ndarray:
    """The pixels without alpha: laid on this grey, or else with the colours that are under it."""
    _, pixels, alpha, _ = picture
    if grey is None or alpha is None:
        return pixels
    top = np.iinfo(pixels.dtype).max
    return np.rint(alpha / top * pixels + (top - alpha) * (grey / 255)).astype(pixels.dtype)


def vanishing_ink(picture: Picture) -> int | None:
    """The grey level, of 255, of strokes that only alpha tells from their background."""
    if picture.alpha is None:
        return None
    hidden = picture.alpha[..., 0] == picture.alpha.min()
    background = np.median(picture.pixels[hidden], axis=0)
    if (picture.pixels[~hidden] == background).all(1).mean() < _VANISHING:
        return None
    return round(background.mean() * 255 / np.iinfo(picture.pixels.dtype).max)
