"""Says what a picture from the demo model shows, from its pixels alone."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

UNKNOWN = "unknown"

# Its own idea of each colour and shape, so that it shares no mistake with the training set.
_COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 160, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "white": (255, 255, 255),
    "black": (0, 0, 0),
}
_MAX_COLOUR_DISTANCE = 120
_MIN_AREA = 0.04
_MIN_OVERLAP = 0.85


def describe(image: Image.Image) -> tuple[str, str, str]:
    """The colour, shape and background, each UNKNOWN unless it is clear."""
    pixels = np.asarray(image.convert("RGB"), dtype=float)
    edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background = np.median(edge, axis=0)
    contrast = np.linalg.norm(pixels - background, axis=2)
    figure = contrast > max(60, np.quantile(contrast, 1 - _MIN_AREA) / 2)
    if figure.mean() < _MIN_AREA:
        return UNKNOWN, UNKNOWN, _name_colour(background)
    colour = np.median(pixels[figure], axis=0)
    return _name_colour(colour), _name_shape(figure), _name_colour(background)


def _name_colour(rgb: NDArray[np.float64]) -> str:
    distance, name = min((np.linalg.norm(rgb - pure), name) for name, pure in _COLOURS.items())
    return name if distance <= _MAX_COLOUR_DISTANCE else UNKNOWN


def _name_shape(figure: NDArray[np.bool_]) -> str:
    """Lays each ideal shape, with the figure's centroid and area, over the figure."""
    rows, columns = np.mgrid[: figure.shape[0], : figure.shape[1]]
    x, y = columns - columns[figure].mean(), rows - rows[figure].mean()
    area = figure.sum()
    height = np.sqrt(2 * area)  # of an upright triangle that is as wide as it is high
    ideals = {
        "circle": np.hypot(x, y) <= np.sqrt(area / np.pi),
        "square": np.maximum(abs(x), abs(y)) <= np.sqrt(area) / 2,
        "triangle": (y <= height / 3) & (2 * abs(x) <= y + 2 * height / 3),
    }
    overlap, name = max(
        ((figure & ideal).sum() / (figure | ideal).sum(), name) for name, ideal in ideals.items()
    )
    return name if overlap >= _MIN_OVERLAP else UNKNOWN
