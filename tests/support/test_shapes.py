import random

import pytest
from PIL import Image, ImageDraw, ImageFilter

from scripts.train_demo.scenes import SCENES, draw_scene
from tests.support.shapes import UNKNOWN, describe


@pytest.mark.parametrize("blur", [0, 1])
def test_judge_names_every_true_drawing(blur):
    rng = random.Random(0)
    for scene in SCENES * 3:
        assert describe(draw_scene(scene, rng).filter(ImageFilter.GaussianBlur(blur))) == scene


@pytest.mark.parametrize(
    "corners",
    [
        pytest.param([], id="nothing"),
        pytest.param([(8, 22), (56, 22), (56, 42), (8, 42)], id="bar"),
        pytest.param([(32, 8), (56, 32), (32, 56), (8, 32)], id="diamond"),
        pytest.param([(12, 12), (52, 12), (32, 52)], id="upside down triangle"),
        pytest.param([(12, 12), (32, 12), (32, 32), (52, 32), (52, 52), (12, 52)], id="L"),
    ],
)
def test_judge_finds_no_shape_in_other_figures(corners):
    image = Image.new("RGB", (64, 64), "blue")
    if corners:
        ImageDraw.Draw(image).polygon(corners, "red")
    assert describe(image)[1:] == (UNKNOWN, "blue")


def test_judge_finds_no_shape_in_noise():
    noise = Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3))
    assert describe(noise)[1] == UNKNOWN


def test_judge_does_not_force_a_name_on_other_colours():
    image = Image.new("RGB", (64, 64), "grey")
    image.paste("magenta", (16, 16, 48, 48))
    assert describe(image) == (UNKNOWN, "square", UNKNOWN)
