"""`data.image_pixels` and `data.image_size`: scaling an image before the model's processor gets it."""

import io
import math

from PIL import Image, ImageOps

from ftlaunch.config.schema import DataConfig


def scaled(image: Image.Image, settings: DataConfig) -> Image.Image:
    """Returns the image itself where the settings leave it as it is."""
    if len(settings.image_size) == 1:
        return ImageOps.pad(image, (settings.image_size[0],) * 2, Image.Resampling.BILINEAR, color="black")
    if settings.image_size:
        return image.resize((settings.image_size[0], settings.image_size[1]), Image.Resampling.BILINEAR)
    if not settings.image_pixels:
        return image
    fewest, most = settings.image_pixels
    pixels = image.width * image.height
    if fewest <= pixels <= most:
        return image
    factor = math.sqrt((most if pixels > most else fewest) / pixels)
    return image.resize((max(1, int(image.width * factor)), max(1, int(image.height * factor))))


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
