"""A real redis-server on loopback, which keeps its data and its port across restarts."""

import os
import socket
import subprocess
from pathlib import Path

import redis

from tests.support.programs import require
from tests.support.server import free_port, wait_until


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    def __init__(self, folder, *options):
        """`options` are redis-server's flags. TEST_REDIS_SERVER names another build, or Valkey."""
        program = os.environ.get("TEST_REDIS_SERVER", "redis-server")
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", protocol=2, retry=None)
        self.command = [
            require(program, "apt-get install redis-server"),
            *("--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder)),
            *("--save", "", "--appendonly", "yes", "--appendfsync", "always"),
            *("--logfile", "redis.log", *map(str, options)),
        ]

    def start(self):
        self.process = subprocess.Popen(self.command)
        wait_until(lambda: is_listening(self.port), what="redis-server")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
