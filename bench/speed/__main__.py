"""Measures denoised beside its peers, and prints the table of docs/performance.md."""

import argparse
import sys
from pathlib import Path

import uvloop

from bench.speed import overhead, streams
from bench.speed.errors import BenchError
from bench.speed.options import Options
from bench.speed.processes import ROOT
from bench.speed.results import markdown

ROWS = {
    "generate": overhead.generate,
    "submit": overhead.submit,
    "submit-and-run": overhead.submit_and_run,
    "streams": streams.streams,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.speed", description=__doc__)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--window", type=float, default=4)
    parser.add_argument("--telemetry", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / ".venv/bench")
    given = parser.parse_args()
    options = Options(
        "demo",
        ["cpu"],
        "tuned",
        [],
        16,
        given.rounds,
        given.calls,
        0,
        given.window,
        given.telemetry,
        given.out,
    )
    try:
        print(markdown(uvloop.run(ROWS[row](options)) for row in given.rows or ROWS))
    except BenchError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
