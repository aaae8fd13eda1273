from typing import Any

import litserve  # type: ignore[import-not-found]
from starlette.responses import Response

from bench.speed.peers.plan import Plan


class Api(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, _device: str) -> None:
        from bench.speed.peers.painter import Painter  # so that only workers import torch

        self._paint = Painter()

    def decode_request(self, request: dict[str, Any]) -> Any:
        return request["request"]

    def predict(self, batch: Any) -> list[bytes]:
        return self._paint(batch)

    def encode_response(self, file: bytes) -> Response:
        return Response(file, media_type="image/png")


if __name__ == "__main__":
    plan = Plan.read()
    server = litserve.LitServer(
        Api(max_batch_size=plan.gather, batch_timeout=plan.delay_ms / 1000),
        accelerator="cpu",  # the workers take their devices from the plan
        workers_per_device=len(plan.devices),
        timeout=False,
    )
    server.run(
        host="127.0.0.1",
        port=plan.port,
        num_api_servers=1,
        generate_client_file=False,
        log_level="warning",
    )
