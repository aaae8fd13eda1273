import os
from typing import Any

import mosec  # type: ignore[import-not-found]

from bench.speed.peers.plan import Plan

_TIMEOUT_MS = 3_600_000


class Worker(mosec.Worker):  # type: ignore[misc]
    resp_mime_type = "image/png"

    def __init__(self) -> None:
        from bench.speed.peers.painter import Painter  # so that only workers import torch

        super().__init__()
        self._paint = Painter()

    def forward(self, batch: list[Any]) -> list[bytes]:
        return self._paint([body["request"] for body in batch])

    def serialize(self, file: bytes) -> bytes:
        return file


if __name__ == "__main__":
    plan = Plan.read()
    os.environ.update(
        MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=str(plan.port), MOSEC_TIMEOUT=str(_TIMEOUT_MS)
    )
    server = mosec.Server()
    server.append_worker(
        Worker, num=len(plan.devices), max_batch_size=plan.gather, max_wait_time=plan.delay_ms
    )
    server.run()
