"""Serves a full-size Stable Diffusion 1.5 with random weights once, beside the stock pipeline.

    python -m bench.full_size FOLDER [--size 512] [--steps 20]

FOLDER gets 4.3 GB of weights on the first run, and is reused after that.
"""

import argparse
import io
import multiprocessing
import socket
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from numpy.typing import NDArray
from PIL import Image

import denoised

PROMPT = "a lighthouse at dusk"
SEED = 0
GUIDANCE = 7.5


@dataclass(frozen=True)
class Outcome:
    pixels: NDArray[np.uint8]
    start_seconds: float
    job_seconds: float
    start_peak_bytes: int
    job_peak_bytes: int


class Meter:
    """Samples the resident memory of a process and its children."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._peak = 0
        self._began = time.perf_counter()
        threading.Thread(target=self._sample, daemon=True).start()

    def lap(self) -> tuple[float, int]:
        """The seconds and the peak since the last lap."""
        now = time.perf_counter()
        lap = (now - self._began, max(self._peak, self._resident()))
        self._began, self._peak = now, 0
        return lap

    def _resident(self) -> int:
        processes = [self._process, *self._process.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)

    def _sample(self) -> None:
        while self._process.is_running():
            with suppress(psutil.Error):
                resident = self._resident()
                self._peak = max(self._peak, resident)
            time.sleep(0.05)


def build(folder: Path) -> None:
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {word: i for i, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            sample_size=512,
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77),
        scheduler=diffusers.EulerDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def run_stock(folder: Path, size: int, steps: int) -> Outcome:
    meter = Meter(psutil.Process().pid)
    import diffusers
    import torch

    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    # The server warms up before it serves, so this side does too.
    pipeline(PROMPT, width=size, height=size, num_inference_steps=1)
    start_seconds, start_peak = meter.lap()
    [image] = pipeline(
        PROMPT,
        width=size,
        height=size,
        num_inference_steps=steps,
        guidance_scale=GUIDANCE,
        generator=torch.Generator().manual_seed(SEED),
    ).images
    job_seconds, job_peak = meter.lap()
    return Outcome(np.asarray(image), start_seconds, job_seconds, start_peak, job_peak)


def run_served(folder: Path, size: int, steps: int) -> Outcome:
    with _server(folder) as (url, server):
        meter = Meter(server.pid)
        _wait_until_serving(url, server)
        start_seconds, start_peak = meter.lap()
        with denoised.Client(url) as client:
            result = client.generate(
                prompt=PROMPT,
                steps=steps,
                width=size,
                height=size,
                seed=SEED,
                sampler="euler",
                guidance_scale=GUIDANCE,
            )
        job_seconds, job_peak = meter.lap()
    pixels = np.asarray(Image.open(io.BytesIO(result.image.data)))
    return Outcome(pixels, start_seconds, job_seconds, start_peak, job_peak)


@contextmanager
def _server(folder: Path) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"127.0.0.1:{probe.getsockname()[1]}"
    program = Path(sys.executable).with_name("denoised")
    with tempfile.TemporaryDirectory() as data:
        options = ["--listen", url, "--data-dir", data, "--devices", "cpu"]
        with subprocess.Popen([program, "serve", folder, *options]) as server:
            try:
                yield url, server
            finally:
                server.terminate()


def _wait_until_serving(url: str, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with grpc.insecure_channel(url) as channel, suppress(grpc.RpcError):
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            if health.status == health_pb2.HealthCheckResponse.SERVING:
                return
        time.sleep(0.5)
    sys.exit("the server ended before it was ready")


def _in_child(function: Callable[..., Any], *arguments: object) -> Any:
    """So that its memory is its own, and is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=512, help="width and height, in pixels")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not (folder / "model_index.json").exists():
        _in_child(build, folder)
    stock = _in_child(run_stock, folder, options.size, options.steps)
    served = run_served(folder, options.size, options.steps)

    print(f"{options.size} px, {options.steps} steps, float32 on the CPU")
    print(f"{'':9}{'job s':>9}{'peak GiB':>10}{'start-up s':>12}{'peak GiB':>10}{'max diff':>10}")
    for name, outcome in (("stock", stock), ("denoised", served)):
        difference = np.abs(outcome.pixels.astype(int) - stock.pixels).max()
        print(
            f"{name:9}{outcome.job_seconds:9.1f}{outcome.job_peak_bytes / 2**30:10.2f}"
            f"{outcome.start_seconds:12.1f}{outcome.start_peak_bytes / 2**30:10.2f}"
            f"{difference:6}/255"
        )


if __name__ == "__main__":
    main()
