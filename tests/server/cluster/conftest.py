from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.support.redis import RedisServer
from tests.support.rpc import Rpc
from tests.support.server import Server


@dataclass
class Replica:
    server: Server
    rpc: Rpc

    def runs(self, job):
        stats = self.rpc.stats()
        return any(member.job_id == job.id for one in stats.devices for member in one.batch)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Starts a Redis and a replica for each of the given settings files."""
    with ExitStack() as module:

        def start(*configs, stack=module, redis_options=()):
            redis = stack.enter_context(RedisServer(tmp_path_factory.mktemp("r"), *redis_options))
            servers = [
                Server(
                    tmp_path_factory.mktemp("s"), None, config=f'store = "{redis.url}"\n{config}'
                )
                for config in configs
            ]
            for server in servers:
                stack.callback(server.start(wait=False).kill)
            for server in servers:
                server.wait_for_log("serving on")
            return redis, *(Replica(server, Rpc(server.url)) for server in servers)

        yield start


@pytest.fixture
def own_cluster(cluster):
    with ExitStack() as stack:
        yield lambda *configs, **options: cluster(*configs, stack=stack, **options)
