import argparse
import random
from pathlib import Path

import torch

from .model import FOLDER, build_pipeline, save_pipeline
from .training import train_autoencoder, train_denoiser, train_text_encoder

_TIME_SHARES = ((train_text_encoder, 0.03), (train_autoencoder, 0.2), (train_denoiser, 0.77))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo model from scratch, on the CPU.")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=FOLDER)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.seed)
    rng = random.Random(arguments.seed)
    pipeline = build_pipeline()
    for train, share in _TIME_SHARES:
        train(pipeline, 60 * arguments.minutes * share, rng)
    save_pipeline(pipeline, arguments.output)


if __name__ == "__main__":
    main()
