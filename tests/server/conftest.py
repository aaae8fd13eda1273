from contextlib import ExitStack

import pytest

from tests.support.rpc import Rpc
from tests.support.server import Server


@pytest.fixture
def serve(tmp_path):
    """Starts a server for this test alone, and gives it with a connection."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            server = stack.enter_context(Server(tmp_path, *arguments, **options))
            return server, Rpc(server.url)

        yield start


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    config = """
        limits = { max_upload_bytes = "1MiB", spec_timeout_seconds = 0.5 }
        [models.fake]
        source = "fake:"
        loras = { ink = "ink" }
        controlnets = { edges = "edges" }
    """
    with Server(tmp_path_factory.mktemp("shared"), None, config=config) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def rpc(shared_server):
    return Rpc(shared_server.url)
