"""The demo model under stock diffusers, with none of our engine."""

import logging
import random

import diffusers
import pytest
import torch
from PIL import Image

from scripts.train_demo.model import FOLDER
from scripts.train_demo.samplers import SAMPLERS
from scripts.train_demo.scenes import Scene, draw_scene
from tests.support.shapes import describe

SCENES = [
    Scene("red", "circle", "blue"),
    Scene("yellow", "square", "black"),
    Scene("green", "triangle", "white"),
]


@pytest.fixture(scope="module")
def demo():
    return diffusers.DiffusionPipeline.from_pretrained(FOLDER)


def draw(pipeline, prompts, steps=20, **arguments):
    generators = [torch.Generator().manual_seed(seed) for seed in range(len(prompts))]
    return pipeline(
        prompts, num_inference_steps=steps, guidance_scale=2, generator=generators, **arguments
    ).images


def test_folder_is_at_most_five_megabytes_of_safetensors_and_json():
    files = [path for path in FOLDER.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert sum(path.stat().st_size for path in files) <= 5_000_000


def test_loads_without_warnings(caplog, monkeypatch):
    for library in ("diffusers", "transformers"):
        monkeypatch.setattr(logging.getLogger(library), "propagate", True)
        caplog.set_level(logging.WARNING, library)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(FOLDER)
    assert isinstance(pipeline.scheduler, diffusers.EulerDiscreteScheduler)
    assert caplog.messages == []


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_draws_what_is_asked(demo, sampler):
    parts = demo.components | {"scheduler": SAMPLERS[sampler](demo.scheduler.config)}
    pipeline = diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)
    images = draw(pipeline, [scene.prompt for scene in SCENES])
    assert [describe(image) for image in images] == SCENES


def test_wording_may_vary(demo):
    prompts = ["A yellow triangle on a white background.", "draw a big yellow triangle on white"]
    assert {describe(image) for image in draw(demo, prompts)} == {("yellow", "triangle", "white")}


@pytest.mark.parametrize("prompt", ["", "🦊🌈", "赤い円", "دائرة حمراء", "a lighthouse " * 40])
def test_any_prompt_gives_an_image(demo, prompt):
    (image,) = draw(demo, [prompt], steps=2, output_type="pt")
    assert image.shape == (3, 64, 64)
    assert image.isfinite().all()


def test_tokenizer_loses_nothing_of_other_scripts(demo):
    tokens = demo.tokenizer("猫 🦊 кот").input_ids
    assert demo.tokenizer.decode(tokens, skip_special_tokens=True) == "猫 🦊 кот"


def test_weak_image_to_image_keeps_its_input(demo):
    pipeline = diffusers.AutoPipelineForImage2Image.from_pipe(demo)
    start = draw_scene(SCENES[1], random.Random(0))
    (image,) = draw(pipeline, [""], image=start, strength=0.3)
    assert describe(image) == SCENES[1]


def test_inpainting_draws_inside_the_mask(demo):
    pipeline = diffusers.AutoPipelineForInpainting.from_pipe(demo)
    start = draw_scene(Scene("white", "square", "blue"), random.Random(0))
    mask = Image.new("L", start.size)
    mask.paste(255, (4, 4, 60, 60))
    (image,) = draw(pipeline, [SCENES[0].prompt], image=start, mask_image=mask)
    assert describe(image) == SCENES[0]
