"""Write tests/fixtures/decoding: small images of every kind, each beside what transformers sees.

`NAME.rgb.png` holds the pixels that PIL and transformers make of `NAME`. `resized-*` are PIL's
resamplings of `rgb.png`. `large-*` measure the decoders' memory.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

FOLDER = Path(__file__).parent.parent / "tests/fixtures/decoding"
ORIENTATION = 0x0112


def picture(width: int, height: int) -> Image.Image:
    """Gradients with a hard edge, and every degree of transparency."""
    y, x = np.mgrid[:height, :width]
    blue = np.where((x < width // 3) & (y < height // 2), 255, 0)
    planes = [255 * x // width, 255 * y // height, blue, 255 * (x + y) // (width + height - 2)]
    return Image.fromarray(np.stack(planes, -1).astype(np.uint8))


def turned(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def save(name: str, image: Image.Image, **options: Any) -> None:
    image.save(FOLDER / name, **options)
    if not name.startswith("large-"):
        seen = convert_to_rgb(ImageOps.exif_transpose(Image.open(FOLDER / name)), return_numpy=True)
        Image.fromarray(seen).save(FOLDER / f"{name}.rgb.png")


def tiles(width: int, height: int) -> Image.Image:
    """Regions with unlike statistics, for which WebP's encoder makes several groups of codes."""
    random = np.random.default_rng(1)
    pixels = np.zeros((height, width, 3), np.uint8)
    for index, channel in enumerate([0, 1, 2, 0]):
        left = index * width // 4
        noise = random.integers(0, 3, (height // 3, width // 4)) * (7 + 20 * index)
        pixels[: height // 3, left : left + width // 4, channel] = noise + 9 * index
    pixels[-16:, :32] = np.asarray(picture(32, 16))[..., :3]
    return Image.fromarray(pixels)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rgba = picture(37, 22)
    rgb = rgba.convert("RGB")
    for mode in ["RGB", "RGBA", "L", "LA", "1"]:
        save(f"{mode.lower()}.png", rgba.convert(mode))
    save("palette.png", rgb.quantize(12), transparency=3)
    save("keyed.png", rgb, transparency=(0, 0, 255))
    for orientation in range(2, 9):
        save(f"turned-{orientation}.png", rgb, exif=turned(orientation))
    save("plain.jpg", rgb, quality=90)
    save("progressive.jpg", rgb, quality=90, progressive=True, subsampling=0)
    save("grey.jpg", rgb.convert("L"))
    save("cmyk.jpg", rgb.convert("CMYK"), quality=90)
    save("turned.jpg", rgb, quality=90, exif=turned(6))
    save("lossy.webp", rgb)
    save("alpha.webp", rgba, exif=turned(8))
    save("lossless.webp", rgba, lossless=True)
    save("palette.webp", rgb.quantize(4).convert("RGB"), lossless=True)
    save("groups.webp", tiles(192, 96), lossless=True, method=6, quality=100)
    more: dict[str, Any] = {"save_all": True, "append_images": [rgba.rotate(180)]}
    save("animated.webp", rgba, lossless=True, **more)
    save("animated.gif", rgb.quantize(30), transparency=2, **more)

    for name, resampling in [("bicubic", Image.BICUBIC), ("lanczos", Image.LANCZOS)]:
        for size in [(11, 7), (96, 48), (37, 9), (64, 10)]:
            # Rows first, as torchvision has it. Pillow 13 chooses the order by the sizes.
            rows = rgb.resize((size[0], rgb.height), resampling)
            rows.resize(size, resampling).save(FOLDER / f"resized-{name}-{size[0]}.png")

    large = Image.new("RGBA", (2000, 1500), (9, 99, 199, 128))
    large.paste(rgba)
    flat = large.convert("RGB")
    save("large-progressive.jpg", flat, progressive=True, subsampling=0, quality=10)
    save("large-turned.jpg", flat, optimize=True, quality=10, exif=turned(6))
    save("large-alpha.webp", large, quality=10)
    save("large-lossless.webp", flat, lossless=True)
    more["append_images"] = [large.rotate(180)]
    save("large-animated.webp", large, lossless=True, **more)
    save("large-interlaced.gif", flat.quantize(4))


if __name__ == "__main__":
    main()
