import logging


def configure_logs(level: str) -> None:
    """The level is for our own lines. Libraries' debug lines would quote prompts and URLs."""
    logging.basicConfig(
        level=logging.WARNING,
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S%z",
    )
    for package in ("denoised_server", "denoised_scheduler"):
        logging.getLogger(package).setLevel(level.upper())
