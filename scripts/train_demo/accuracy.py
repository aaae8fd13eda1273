"""Counts how often the demo model draws what it is asked for, over every scene."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from tests.support.shapes import describe

from .model import FOLDER
from .samplers import SAMPLERS
from .scenes import SCENES, SIDE

_SHEET_COLUMNS = 15
_SHEET_CELL = SIDE + 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=FOLDER)
    parser.add_argument("--sampler", choices=SAMPLERS, default="euler")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1, help="images of each scene")
    parser.add_argument("--sheet", type=Path, help="save the first round here, as one picture")
    arguments = parser.parse_args()

    pipeline = DiffusionPipeline.from_pretrained(arguments.model)
    pipeline.scheduler = SAMPLERS[arguments.sampler](pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    images: list[Image.Image] = []
    for _ in range(arguments.rounds):
        seeds = range(len(images), len(images) + len(SCENES))
        images += pipeline(
            [scene.prompt for scene in SCENES],
            num_inference_steps=arguments.steps,
            guidance_scale=2,
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
        ).images

    right = 0
    for seed, (scene, image) in enumerate(zip(SCENES * arguments.rounds, images, strict=True)):
        if (seen := describe(image)) == scene:
            right += 1
        else:
            print(f"seed {seed}: asked for {scene.prompt}, saw {', '.join(seen)}")
    print(f"{arguments.sampler}, {arguments.steps} steps: {right} of {len(images)} right")
    if arguments.sheet:
        _contact_sheet(images[: len(SCENES)]).save(arguments.sheet)


def _contact_sheet(images: Sequence[Image.Image]) -> Image.Image:
    rows = len(images) // _SHEET_COLUMNS
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _SHEET_CELL, rows * _SHEET_CELL), "grey")
    for index, image in enumerate(images):
        row, column = divmod(index, _SHEET_COLUMNS)
        sheet.paste(image, (column * _SHEET_CELL + 1, row * _SHEET_CELL + 1))
    return sheet


if __name__ == "__main__":
    main()
