"""Copies and spoilt images with a known truth, made by Pillow so that they share no code with the audit."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from sigmaview.data import open_images
from sigmaview.data.decode.encoded import open_encoded


def read(location, most=None, seed=0):
    """Return a random choice of the images at their own size, and their labels."""
    source = open_images(location)
    rows = np.sort(np.random.default_rng(seed).permutation(len(source))[:most])
    images = [Image.open(open_encoded(raw)).convert("RGB") for raw in source.fetcher()(rows)]
    return images, [source.labels[row] if source.labels else "" for row in rows]


def resized(image, random):
    scale = (
        random.uniform(np.clip(24 / min(image.size), 0.4, 0.9), 0.9)
        if random.random() < 0.7
        else random.uniform(1.2, 2)
    )
    method = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS][random.integers(3)]
    return image.resize([round(side * scale) for side in image.size], method)


def recoded(image, random):
    file = io.BytesIO()
    image.save(file, random.choice(["JPEG", "WEBP"]), quality=int(random.integers(40, 90)))
    return Image.open(file).convert("RGB")


def recoloured(image, random):
    kind = random.integers(4)
    if kind == 0:
        return ImageOps.grayscale(image).convert("RGB")
    if kind == 1:
        hue, *rest = image.convert("HSV").split()
        turn = int(random.integers(10, 246))
        return Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *rest]).convert("RGB")
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(0.7, 1.3))
    return image


def cropped(image, random):
    """Each side loses up to a quarter."""
    width, height = (round(side * random.uniform(0.75, 0.97)) for side in image.size)
    left, top = random.integers([image.width - width + 1, image.height - height + 1]).tolist()
    return image.crop((left, top, left + width, top + height))


def tilted(image, random):
    return image.rotate(random.uniform(2, 10) * random.choice([-1, 1]), Image.Resampling.BICUBIC)


def edited_twice(image, random):
    for name in random.choice(list(EDITS)[1:], 2, replace=False):
        image = EDITS[name](image, random)
    return image


EDITS = {
    "exact": lambda image, random: image.copy(),
    "resized": resized,
    "recoded": recoded,
    "recoloured": recoloured,
    "mirrored": lambda image, random: ImageOps.mirror(image),
    "turned": lambda image, random: image.rotate(90 * int(random.integers(1, 4)), expand=True),
    "cropped": cropped,
}
HARDER_EDITS = {"edited twice": edited_twice, "tilted": tilted}


def blurred(image, random):
    return image.filter(ImageFilter.GaussianBlur(max(1.5, min(image.size) * random.uniform(0.012, 0.03))))


def blank(image, random):
    noise = random.normal(random.choice([0, 128, 255]), random.choice([0, 1]), (image.height, image.width, 1))
    return Image.fromarray(noise.clip(0, 255).astype(np.uint8).repeat(3, axis=2))


SPOILERS = {
    "blurred": blurred,
    "dark": lambda image, random: ImageEnhance.Brightness(image).enhance(random.uniform(0.06, 0.15)),
    "blank": blank,
}
