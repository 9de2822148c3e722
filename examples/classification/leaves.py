"""Synthetic leaves for the demo. They exercise the code, and say nothing about real crops."""

import math
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

SIDE = 128
# How many lesions a leaf has, their half length and half width in pixels, and their colour.
CONDITIONS = {
    "healthy": ((0, 0), (0, 0), (0, 0), (0, 0, 0)),
    "blight": ((1, 2), (8, 14), (6, 10), (105, 75, 40)),
    "leaf spot": ((3, 7), (3, 5), (3, 5), (95, 70, 45)),
    "rust": ((8, 20), (1, 2), (1, 2), (170, 105, 35)),
    "streak": ((2, 5), (8, 16), (1, 2), (140, 115, 60)),
}


def draw_leaf(condition: str, rng: random.Random) -> Image.Image:
    def vary(colour: tuple[int, ...], spread: int) -> tuple[int, ...]:
        return tuple(value + rng.randint(-spread, spread) for value in colour)

    middle, length, width = SIDE / 2, rng.uniform(46, 60), rng.uniform(24, 36)
    green = vary((70, 130, 55), 22)
    vein = tuple(value + 30 for value in green)
    blade = Image.new("RGB", (SIDE, SIDE), green)
    pen = ImageDraw.Draw(blade)
    pen.line([(0, middle), (SIDE, middle)], vein, 2)
    for fork in range(10, SIDE, 16):
        pen.line([(fork + 24, middle - 40), (fork, middle), (fork + 24, middle + 40)], vein)
    count, half_length, half_width, colour = CONDITIONS[condition]
    for _ in range(rng.randint(*count)):
        x, y = middle + rng.uniform(-0.6, 0.6) * length, middle + rng.uniform(-0.55, 0.55) * width
        dx, dy = rng.uniform(*half_length), rng.uniform(*half_width)
        pen.ellipse([x - dx, y - dy, x + dx, y + dy], vary(colour, 20))

    angles = [step * math.tau / 48 for step in range(48)]
    edge = [(middle + length * math.cos(a), middle + width * math.sin(a) * abs(math.sin(a)) ** 0.5) for a in angles]
    outline = Image.new("L", blade.size)
    ImageDraw.Draw(outline).polygon(edge, 255)
    turn = rng.uniform(0, 360)
    photo = Image.new("RGB", blade.size, vary((150, 140, 135), 25))
    photo.paste(blade.rotate(turn, Image.Resampling.BILINEAR), mask=outline.rotate(turn, Image.Resampling.BILINEAR))
    return photo.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.0)))


def write_leaves(folder: Path, per_class: int, seed: int = 0) -> None:
    """A folder of classes."""
    rng = random.Random(seed)
    for condition in CONDITIONS:
        (folder / condition).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            draw_leaf(condition, rng).save(folder / condition / f"synthetic-{index}.jpg", quality=90)
