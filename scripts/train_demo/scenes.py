"""The training set: drawings of one shape on a plain background."""

import itertools
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

Rgb = tuple[int, int, int]

SIDE = 64
SHAPES = ("circle", "square", "triangle")
COLOURS: dict[str, Rgb] = {
    "red": (225, 35, 35),
    "green": (35, 175, 60),
    "blue": (35, 70, 225),
    "yellow": (245, 220, 40),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
}
_SUPERSAMPLING = 4  # Pillow does not smooth the edges that it draws


class Scene(NamedTuple):
    colour: str
    shape: str
    background: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} on {self.background}"


SCENES = tuple(
    Scene(colour, shape, background)
    for shape in SHAPES
    for colour, background in itertools.permutations(COLOURS, 2)
)


def draw_scene(scene: Scene, rng: random.Random) -> Image.Image:
    return draw_shape(scene.shape, COLOURS[scene.colour], COLOURS[scene.background], rng)


def draw_shape(shape: str, colour: Rgb, background: Rgb, rng: random.Random) -> Image.Image:
    """Draws it upright and near the middle, at a random size."""
    side = SIDE * _SUPERSAMPLING
    radius = side * rng.uniform(0.25, 0.34)
    x, y = (side * rng.uniform(0.41, 0.59) for _ in range(2))
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius

    image = Image.new("RGB", (side, side), background)
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    else:
        pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    return image.reduce(_SUPERSAMPLING)
