"""Reads an image's bytes from wherever a row names them, and opens them as people see the picture."""

import base64
import http.client
import io
import urllib.request
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ftlaunch.data.rows import BadRow
from ftlaunch.data.store import images_of

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 80_000_000
FETCH_SECONDS = 30
THUMBNAIL_PIXELS = 160
MOST_THUMBNAILS = 4
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow knows more, and hands some of those to other programs."""
DEEP_MODES = ("I", "F")
_ORIENTATION = 0x0112


def is_path(source: str | bytes) -> bool:
    return isinstance(source, str) and not source.lower().startswith(("data:", "http://", "https://"))


def path_of(source: str, folder: Path) -> Path:
    """A list that was written on Windows has backslashes."""
    text = urllib.request.url2pathname(source.removeprefix("file://")) if source.startswith("file://") else source
    path = Path(text.replace("\\", "/"))
    return folder / (path.expanduser() if text.startswith("~/") else path)


def read_image(source: str | bytes, folder: Path, may_fetch: bool) -> bytes:
    if isinstance(source, bytes):
        data = source
    elif is_path(source):
        data = _read_file(path_of(source, folder))
    elif source.lower().startswith("data:"):
        try:
            data = base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise BadRow("has an embedded image that is not base64") from None
    elif may_fetch:
        data = _fetch(source)
    else:
        fix = "if you trust these addresses, have them fetched with data.image_urls=true"
        raise BadRow("has an image that is named by a URL", fix, source.partition("?")[0][:100])
    if len(data) > MAX_BYTES:
        raise BadRow(f"has an image of more than {MAX_BYTES >> 20} MiB", "scale it down", name_of(source))
    return data


def name_of(source: str | bytes) -> str:
    return "" if isinstance(source, bytes) or source.startswith("data:") else source.partition("?")[0][:200]


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadRow(
                "has an image that is missing",
                "name the folder that their paths start at with data.image_dir=FOLDER, correct the paths",
                str(path)[:200],
            )
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as failure:
        raise BadRow("has an image that cannot be read", detail=f"{str(path)[:200]}: {failure.strerror}") from None


def _fetch(address: str) -> bytes:
    try:
        with urllib.request.urlopen(address, timeout=FETCH_SECONDS) as response:
            return bytes(response.read(MAX_BYTES + 1))
    except (OSError, ValueError, http.client.HTTPException) as failure:
        raise BadRow("has an image that cannot be fetched", detail=f"{name_of(address)}: {failure}") from None


def open_image(data: bytes, name: str = "", remarks: set[str] | None = None) -> Image.Image:
    """Decodes all of it, into upright RGB. A new row's image is checked, and what changed is added to `remarks`."""
    too_large = BadRow(f"has an image of more than {MAX_PIXELS // 10**6} megapixels", "scale it down", name)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            if remarks is not None:
                _check_range(image, name)
            return _upright_rgb(image, set() if remarks is None else remarks)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadRow("has an image that is damaged, or of an unknown format", "save it as PNG or JPEG", name) from None


def thumbnails(ids: Sequence[int]) -> dict[str, list[str]]:
    """For a row that the report shows: small copies of its first images as data: URLs, if it has any."""
    return {"images": list(map(_thumbnail, images[:MOST_THUMBNAILS]))} if (images := images_of(ids)) else {}


def _thumbnail(data: bytes) -> str:
    image = open_image(data)
    file = io.BytesIO()
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.save(file, "WEBP", quality=80, lossless=max(image.size) < THUMBNAIL_PIXELS // 2)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def _brightness(image: Image.Image) -> NDArray[np.float32]:
    """Scales every deep image alike, so that a dark one stays dark: white is 65,535 in whole numbers, 1 in floats."""
    white = 1 if image.mode == "F" else 2**16 - 1
    return np.nan_to_num(np.asarray(image, dtype=np.float32)) / np.float32(white)


def _check_range(image: Image.Image, name: str) -> None:
    if image.mode.startswith(DEEP_MODES):
        values = _brightness(image)
        if values.min() < -0.01 or values.max() > 1.01:  # Resampling overshoots a little.
            problem = "has an image with values outside 0 to 1, or 0 to 65,535 in whole numbers"
            raise BadRow(problem, "save it as a PNG of 8 or 16 bits", name)


def _upright_rgb(image: Image.Image, remarks: set[str]) -> Image.Image:
    if image.getexif().get(_ORIENTATION, 1) != 1:
        remarks.add("image_changed:turned upright, as its EXIF tag says")
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(DEEP_MODES):  # Pillow would clip these to white.
        remarks.add("image_changed:reduced to 8 bits")
        image = Image.fromarray(np.rint(np.clip(_brightness(image), 0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data and (layer := image.convert("RGBA")).getchannel("A").getextrema()[0] != 255:
        remarks.add("image_changed:put on white where it is transparent")
        image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if image.mode == "CMYK":
        remarks.add("image_changed:converted from CMYK")
    return image.convert("RGB")
