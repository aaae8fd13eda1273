"""Trains the three networks, one after another."""

import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from .captions import Caption, write_caption
from .model import LATENT_SCALE, TEXT_WIDTH
from .scenes import COLOURS, SCENES, SHAPES, Rgb, draw_scene, draw_shape

_TEXT_BATCH = 64
_AUTOENCODER_BATCH = 4
_DENOISER_BATCH = 16
_LATENT_LOG_VARIANCE = -6.0
_DRAWINGS_PER_SCENE = 30
_REPORT_EVERY = 200
_ANSWERS = ("", *COLOURS, *SHAPES)


def train_text_encoder(pipeline: StableDiffusionPipeline, steps: int, rng: random.Random) -> None:
    """Teaches every position after the prompt's end to state the colour, shape and background.

    The denoiser then finds the scene wherever it attends, and spends no steps on grammar.
    """
    head = nn.Linear(TEXT_WIDTH, 3 * len(_ANSWERS))

    def loss() -> Tensor:
        captions = [write_caption(scene, rng) for scene in rng.choices(SCENES, k=_TEXT_BATCH)]
        tokens = _tokenize(pipeline, captions)
        answers = torch.tensor([[_ANSWERS.index(part) for part in parts] for _, *parts in captions])
        rows, positions = torch.where(tokens == pipeline.tokenizer.eos_token_id)
        guesses = head(pipeline.text_encoder(tokens)[0][rows, positions])
        return functional.cross_entropy(guesses.view(-1, len(_ANSWERS)), answers[rows].flatten())

    parameters = [*pipeline.text_encoder.parameters(), *head.parameters()]
    _minimize("text encoder", loss, parameters, steps, peak_rate=4e-3)


def train_autoencoder(pipeline: StableDiffusionPipeline, steps: int, rng: random.Random) -> None:
    """Trains on shapes in any colours, so that image-to-image keeps those of its input."""

    def any_colour() -> Rgb:
        if rng.random() < 0.75:
            return rng.choice(list(COLOURS.values()))
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)

    def any_drawing() -> Image.Image:
        return draw_shape(rng.choice(SHAPES), any_colour(), any_colour(), rng)

    def loss() -> Tensor:
        images = _to_tensor([any_drawing() for _ in range(_AUTOENCODER_BATCH)])
        latents = pipeline.vae.encode(images).latent_dist
        decoded = pipeline.vae.decode(latents.sample()).sample
        thumbnails = functional.avg_pool2d(images, LATENT_SCALE)
        total: Tensor = (
            functional.smooth_l1_loss(decoded, images, beta=0.1)
            # Three channels are tied to a thumbnail, which fixes the latents' scale. One is free.
            + functional.mse_loss(latents.mean[:, :3], thumbnails)
            + 0.003 * latents.mean[:, 3].square().mean()
            # A little noise teaches the decoder to forgive the denoiser's small errors.
            + 0.01 * (latents.logvar - _LATENT_LOG_VARIANCE).square().mean()
        )
        return total

    pipeline.vae.to(memory_format=torch.channels_last)
    _minimize("autoencoder", loss, list(pipeline.vae.parameters()), steps, peak_rate=5e-3)


def train_denoiser(pipeline: StableDiffusionPipeline, steps: int, rng: random.Random) -> None:
    schedule = DDPMScheduler.from_config(pipeline.scheduler.config)
    with torch.no_grad():
        latents_of = {
            scene: pipeline.vae.encode(
                _to_tensor([draw_scene(scene, rng) for _ in range(_DRAWINGS_PER_SCENE)])
            ).latent_dist.mean
            for scene in SCENES
        }

    def loss() -> Tensor:
        scenes = rng.choices(SCENES, k=_DENOISER_BATCH)
        with torch.no_grad():
            tokens = _tokenize(pipeline, [write_caption(scene, rng) for scene in scenes])
            text = pipeline.text_encoder(tokens)[0]
        clean = torch.stack([latents_of[s][rng.randrange(_DRAWINGS_PER_SCENE)] for s in scenes])
        noise = torch.randn_like(clean)
        timesteps = torch.randint(schedule.config.num_train_timesteps, (_DENOISER_BATCH,))
        guess = pipeline.unet(schedule.add_noise(clean, noise, timesteps), timesteps, text).sample
        return functional.mse_loss(guess, schedule.get_velocity(clean, noise, timesteps))

    pipeline.unet.to(memory_format=torch.channels_last)
    _minimize("denoiser", loss, list(pipeline.unet.parameters()), steps, peak_rate=2e-3)


def _minimize(
    name: str,
    loss: Callable[[], Tensor],
    parameters: Sequence[nn.Parameter],
    steps: int,
    peak_rate: float,
) -> None:
    """The rate warms up, holds, then falls to zero at the last step."""
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), fused=True)
    losses: list[float] = []
    for step in range(1, steps + 1):
        left = 1 - step / steps
        optimizer.param_groups[0]["lr"] = peak_rate * min(step / 50, 1, left / 0.6)
        optimizer.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        losses.append(value.item())
        if step % _REPORT_EVERY == 0:
            recent = np.mean(losses[-_REPORT_EVERY:])
            print(f"{name}: step {step} of {steps}, loss {recent:.4f}", flush=True)


def _tokenize(pipeline: StableDiffusionPipeline, captions: Iterable[Caption]) -> Tensor:
    texts = [caption.text for caption in captions]
    return torch.tensor(pipeline.tokenizer(texts, padding="max_length", truncation=True).input_ids)


def _to_tensor(images: Sequence[Image.Image]) -> Tensor:
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images]))
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1
