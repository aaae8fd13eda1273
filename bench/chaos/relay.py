import asyncio
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from bench.chaos.calls import Stub, connect
from denoised.v1 import images_pb2_grpc

_RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@asynccontextmanager
async def brittle_connection(address: str) -> AsyncIterator[Stub]:
    """A connection that ends in a TCP reset, with no word from gRPC, as when a caller crashes."""
    host, port = address.split(":")
    cuts: list[Callable[[], None]] = []

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, port)
        far_writer.get_extra_info("socket").setsockopt(*_RESET_ON_CLOSE)
        cuts.extend((far_writer.transport.abort, writer.transport.abort))
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    listener = await asyncio.start_server(relay, host, 0)
    channel = connect(f"{host}:{listener.sockets[0].getsockname()[1]}")
    try:
        yield images_pb2_grpc.ImageServiceStub(channel)
    finally:
        listener.close()
        for cut in cuts:
            cut()
        await channel.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(data)
