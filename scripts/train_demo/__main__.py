import argparse
import random
from pathlib import Path

import torch

from .model import FOLDER, build_pipeline, save_pipeline
from .training import train_autoencoder, train_denoiser, train_text_encoder

_STEPS = ((train_text_encoder, 2000), (train_autoencoder, 5000), (train_denoiser, 9000))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo model from scratch, on the CPU.")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=FOLDER)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.seed)
    rng = random.Random(arguments.seed)
    pipeline = build_pipeline()
    for train, steps in _STEPS:
        train(pipeline, round(steps * arguments.scale), rng)
    save_pipeline(pipeline, arguments.output)


if __name__ == "__main__":
    main()
