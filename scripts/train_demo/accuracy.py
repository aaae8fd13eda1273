"""Counts how often the demo model draws what it is asked for, over every scene."""

import argparse
import itertools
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
    parser.add_argument("--sampler", choices=SAMPLERS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1, help="images of each scene")
    parser.add_argument("--sheet", type=Path, help="save the last sampler's first round here")
    arguments = parser.parse_args()

    pipeline = DiffusionPipeline.from_pretrained(arguments.model)
    pipeline.set_progress_bar_config(disable=True)
    config = pipeline.scheduler.config
    for sampler in arguments.sampler or SAMPLERS:
        pipeline.scheduler = SAMPLERS[sampler](config)
        images = _draw(pipeline, arguments.steps, arguments.rounds)
        right = _count_right(images)
        print(f"{sampler}, {arguments.steps} steps: {right} of {len(images)} right", flush=True)
    if arguments.sheet:
        _contact_sheet(images[: len(SCENES)]).save(arguments.sheet)


def _draw(pipeline: DiffusionPipeline, steps: int, rounds: int) -> list[Image.Image]:
    images: list[Image.Image] = []
    for _ in range(rounds):
        seeds = range(len(images), len(images) + len(SCENES))
        images += pipeline(
            [scene.prompt for scene in SCENES],
            num_inference_steps=steps,
            guidance_scale=2,
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
        ).images
    return images


def _count_right(images: Sequence[Image.Image]) -> int:
    right = 0
    for seed, (scene, image) in enumerate(zip(itertools.cycle(SCENES), images)):
        if (seen := describe(image)) == scene:
            right += 1
        else:
            print(f"seed {seed}: asked for {scene.prompt}, saw {', '.join(seen)}")
    return right


def _contact_sheet(images: Sequence[Image.Image]) -> Image.Image:
    rows = len(images) // _SHEET_COLUMNS
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _SHEET_CELL, rows * _SHEET_CELL), "grey")
    for index, image in enumerate(images):
        row, column = divmod(index, _SHEET_COLUMNS)
        sheet.paste(image, (column * _SHEET_CELL + 1, row * _SHEET_CELL + 1))
    return sheet


if __name__ == "__main__":
    main()
