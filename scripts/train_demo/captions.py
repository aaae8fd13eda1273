"""The ways in which a prompt may ask for a scene."""

import random
import string
from typing import NamedTuple

from .scenes import COLOURS, SHAPES, Scene

_OPENINGS = ("a", "a", "a", "", "", "the", "one", "draw a", "a picture of a", "an image of a")
_SETTINGS = ("on {}", "on {}", "on a {} background", "on {} background", "with a {} background")
_ENDINGS = ("", "", "", "", ".", "!")

WORDS = sorted(
    {*COLOURS, *SHAPES, *" ".join(_OPENINGS + _SETTINGS).replace("{}", "").split()},
)


class Caption(NamedTuple):
    """A prompt, and what it says of each part of the scene: "" where it says nothing."""

    text: str
    colour: str = ""
    shape: str = ""
    background: str = ""


def write_caption(scene: Scene, rng: random.Random) -> Caption:
    """Some captions are empty, which guidance needs, and some are partial or nonsense."""
    if rng.random() < 0.1:
        return Caption(rng.choice(("", "", _nonsense(rng, longest=20))))

    colour, shape, background = (part if rng.random() < 0.95 else "" for part in scene)
    words = (
        rng.choice(_OPENINGS) if rng.random() < 0.85 else f"a {_nonsense(rng, longest=6)}",
        colour,
        shape or _nonsense(rng, longest=4),
        rng.choice(_SETTINGS).format(background) if background else "",
    )
    text = " ".join(filter(None, words)) + rng.choice(_ENDINGS)
    if rng.random() < 0.1:
        text += f", {_nonsense(rng, longest=12)}"
    return Caption(text, colour, shape, background)


def _nonsense(rng: random.Random, longest: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase + "  ", k=rng.randint(1, longest)))
