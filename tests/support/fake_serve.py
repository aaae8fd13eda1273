"""`denoised serve`, on the fake engine."""

import typer

from denoised_server import command

if __name__ == "__main__":
    command.ENGINE = "tests.support.fake_engine:FakeEngine"
    typer.run(command.serve)
