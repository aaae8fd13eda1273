"""The two rows on a full-size SD 1.5, which bench.full_size measures."""

import asyncio
import sys

from bench.speed.errors import BenchError
from bench.speed.options import Options
from bench.speed.processes import ROOT
from bench.speed.results import Report


async def full_size(options: Options) -> Report:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "bench.full_size", options.out / "sd15", "--size", "256"),
        *("--speed", options.speed, "--rounds", str(options.rounds), "--together", "8"),
        cwd=ROOT,
        stdout=asyncio.subprocess.PIPE,
    )
    table, _ = await process.communicate()
    if process.returncode:
        raise BenchError(f"bench.full_size ended with status {process.returncode}")
    return Report([], [f"Full-size SD 1.5, with random weights:\n```\n{table.decode()}```"])
