"""The demo's synthetic dataset: crops of scikit-image's sample photographs, pasted at random onto its textures."""

from pathlib import Path

import numpy as np
import skimage.data
from lxml import etree
from lxml.builder import E
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from .readers.voc import COORDINATE_TAGS

# Class name: (the image in skimage.data, the object's box). All are public domain or CC0, and are in the wheel.
OBJECT_SOURCES = {
    "astronaut": ("astronaut", (130, 10, 320, 230)),
    "cat": ("chelsea", (70, 10, 400, 295)),
    "cup": ("coffee", (150, 10, 430, 310)),
}
TEXTURE_NAMES = ("brick", "grass", "gravel")
IMAGE_COUNT_BY_SPLIT = {"trainval": 200, "test": 30}
WIDTH, HEIGHT = 224, 160


def _load_sample_image(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)())


def _generate_background(textures: list[Image.Image], rng: np.random.Generator) -> Image.Image:
    """Return a randomly tinted crop of one of the grayscale `textures`."""
    texture = textures[rng.integers(len(textures))]
    x = int(rng.integers(texture.width - WIDTH))
    y = int(rng.integers(texture.height - HEIGHT))
    tint = tuple(rng.integers(150, 256, 3).tolist())
    return ImageOps.colorize(texture.crop((x, y, x + WIDTH, y + HEIGHT)), "black", tint)


def _paste_object(image: Image.Image, crop: Image.Image, x_offset: int, rng: np.random.Generator) -> tuple[int, ...]:
    """Paste an ellipse of `crop` into the half of `image` that starts at `x_offset`, and return its box."""
    scale = rng.uniform(60, WIDTH / 2 - 2) / max(crop.size)
    width = round(crop.width * scale)
    height = round(crop.height * scale)
    crop = crop.resize((width, height))
    crop = ImageEnhance.Brightness(crop).enhance(rng.uniform(0.8, 1.2))
    x = x_offset + int(rng.integers(WIDTH // 2 - width))
    y = int(rng.integers(HEIGHT - height))
    if rng.random() < 0.5:
        crop = ImageOps.mirror(crop)
    mask = Image.new("L", crop.size)
    ImageDraw.Draw(mask).ellipse((1, 1, width - 2, height - 2), fill=255)
    image.paste(crop, (x, y), mask.filter(ImageFilter.BoxBlur(1)))
    return x, y, x + width, y + height


def _generate_sample(
    crops: dict[str, Image.Image], textures: list[Image.Image], rng: np.random.Generator
) -> tuple[Image.Image, bytes]:
    """Return an image with one or two of the object `crops`, and its annotation as VOC XML."""
    image = _generate_background(textures, rng)
    annotation = E.annotation(E.size(E.width(str(WIDTH)), E.height(str(HEIGHT))))
    x_offsets = rng.permutation([0, WIDTH // 2])
    object_count = 1 if rng.random() < 0.25 else 2
    for x_offset in x_offsets[:object_count]:
        class_name = str(rng.choice(list(crops)))
        box = _paste_object(image, crops[class_name], int(x_offset), rng)
        # VOC coordinates are 1-based.
        coordinates = (E(tag, str(value + 1)) for tag, value in zip(COORDINATE_TAGS, box, strict=True))
        annotation.append(E.object(E.name(class_name), E.bndbox(*coordinates)))
    return image, etree.tostring(annotation, pretty_print=True)


def make_demo_dataset(root: Path, seed: int) -> list[Path]:
    """Write the dataset for `seed` to `root` in the VOC layout, and return the paths of its test images."""
    rng = np.random.default_rng(seed)
    crops = {name: _load_sample_image(source).crop(box) for name, (source, box) in OBJECT_SOURCES.items()}
    textures = [_load_sample_image(name) for name in TEXTURE_NAMES]
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for split, image_count in IMAGE_COUNT_BY_SPLIT.items():
        image_ids = [f"{split}_{index:03}" for index in range(image_count)]
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(image_ids) + "\n", "utf-8")
        for image_id in image_ids:
            image, xml = _generate_sample(crops, textures, rng)
            image.save(root / f"JPEGImages/{image_id}.jpg", quality=92)
            (root / f"Annotations/{image_id}.xml").write_bytes(xml)
    return sorted(root.glob("JPEGImages/test_*.jpg"))
