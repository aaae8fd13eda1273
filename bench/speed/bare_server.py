"""The floor for the overhead rows: grpc.aio on uvloop, with nothing behind it.

python -m bench.speed.bare_server PORT EVENTS_FILE
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import grpc
import uvloop

from denoised.v1 import images_pb2 as pb


async def serve(port: int, events: list[pb.JobEvent]) -> None:
    async def generate(_requests: object, context: Any) -> None:
        request = await context.read()
        for event in events:
            await context.write(event)
            if request.spec.prompt == "hold":
                await asyncio.Future()

    async def echo(request: pb.SubmitJobRequest, _context: object) -> pb.SubmitJobRequest:
        return request

    handlers: dict[str, Any] = {
        "Generate": grpc.stream_stream_rpc_method_handler(
            generate, pb.GenerateRequest.FromString, pb.JobEvent.SerializeToString
        ),
        "SubmitJob": grpc.unary_unary_rpc_method_handler(
            echo, pb.SubmitJobRequest.FromString, pb.SubmitJobRequest.SerializeToString
        ),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("denoised.v1.ImageService", handlers)],
        options=[
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        ],
    )
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print("serving on", port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    lines = Path(sys.argv[2]).read_text().split()
    uvloop.run(serve(int(sys.argv[1]), [pb.JobEvent.FromString(bytes.fromhex(e)) for e in lines]))
