"""`denoised top`."""

import sys
import time
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.live import Live

from denoised import Client, Stats
from denoised._cli.command import JsonFlag, Server, client_command
from denoised._cli.dashboard import dashboard
from denoised._cli.terminal import say, say_json
from denoised.errors import TimedOutError, UnavailableError

_PIPE_WIDTH = 200  # so that nothing is cut, and the diagnosis stays one line for `grep`


@client_command
def top(
    server: Server,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print once, as into a pipe.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show devices, batches and queues live, and what limits the server."""
    console = Console()
    if not (once or json) and sys.stdout.isatty() and not console.is_dumb_terminal:
        # An outage is shown, not waited out behind numbers that look current.
        with server.connect(retry_for=0) as client:
            _follow(client, client.stats(), console, interval)
    with server.connect() as client:
        stats = client.stats()
    if json:
        say_json(stats)
    elif sys.stdout.isatty():
        console.print(dashboard(stats))
    else:
        plain = Console(width=_PIPE_WIDTH, color_system=None)
        for line in plain.render_lines(dashboard(stats, bars=False), pad=False):
            say("".join(segment.text for segment in line).rstrip())


def _follow(client: Client, stats: Stats, console: Console, interval: float) -> NoReturn:
    trouble = None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(dashboard(stats, trouble), refresh=True)
            time.sleep(interval)
            try:
                stats, trouble = client.stats(), None
            except (UnavailableError, TimedOutError) as error:
                trouble = str(error)
