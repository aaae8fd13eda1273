"""Starts servers cheaply: each is forked from a process that has done nothing but import.

The fork is a server like any other. It opens its own store, loads and warms its own model, and
dies of a real SIGKILL. Its executors' processes start as they always do, with all their imports.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import typer

from bench.chaos.census import write_census
from denoised_server import command

CENSUS_SIGNAL = signal.SIGUSR1
LOG_NAME = "server.log"
CENSUS_NAME = "census.json"

_ROOT = Path(__file__).parents[2]
_SOURCES = [_ROOT, _ROOT / "server", _ROOT / "scheduler", _ROOT / "clients/python"]
_SERVER_MODULES = [__name__, "denoised_server.app"]
_ENGINE_MODULES = [
    command.ENGINE.partition(":")[0],
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion_img2img",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion_inpaint",
]
_context = multiprocessing.get_context("forkserver")


def preload(*, torch: bool) -> None:
    """Takes effect only before this process's first `launch`."""
    _context.set_forkserver_preload(_SERVER_MODULES + (_ENGINE_MODULES if torch else []))


def launch(
    folder: Path, engine: str, arguments: Sequence[str], env: Mapping[str, str]
) -> BaseProcess:
    """`denoised serve ARGUMENTS` on that engine, with its output in the folder."""
    process = _context.Process(target=_serve, args=(folder, engine, arguments, env), daemon=True)
    process.start()
    return process


def _serve(folder: Path, engine: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
    log = os.open(folder / LOG_NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    # The caller's own settings could point this server at a real store or collector.
    for name in [name for name in os.environ if name.startswith(("DENOISED_", "OTEL_"))]:
        del os.environ[name]
    os.environ.update(env, PYTHONPATH=os.pathsep.join(map(str, _SOURCES)))
    signal.signal(CENSUS_SIGNAL, lambda *_: write_census(folder / CENSUS_NAME))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    command.ENGINE = engine
    sys.argv = ["denoised serve", *arguments]
    typer.run(command.serve)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
