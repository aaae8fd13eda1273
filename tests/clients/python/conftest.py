import socket

import pytest

from denoised import Client
from tests.clients.python.scripted import ScriptedServer
from tests.support.server import Server

# One job at a time, so that a second one queues. A job on `slow` outlasts any test.
SETTINGS = """
[scheduler]
max_batch_size = 1

[models.quick]
source = "fake:step=0.002"
loras = { ink = "ink" }
controlnets = { edges = "edges" }

[models.slow]
source = "fake:step=0.1"
defaults = { steps = 500 }
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), None, config=SETTINGS) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client
    with Client(server.url) as sweeper:
        for job in list(sweeper.list_jobs()):
            sweeper.delete_job(job.id)


@pytest.fixture
def scripted():
    server = ScriptedServer()
    yield server
    server.stop()


@pytest.fixture
def dead_url():
    """A port of ours that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
