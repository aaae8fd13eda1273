import subprocess
import sys

from opentelemetry import trace

from denoised import AsyncClient, Client
from denoised.v1 import images_pb2 as pb
from tests.clients.python.scripted import SNAPSHOT, finished

SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
SPAN = trace.NonRecordingSpan(
    trace.SpanContext(0xABC, 0xDEF, False, SAMPLED, trace.TraceState([("shop", "1")]))
)
HEADERS = {"traceparent": f"00-{0xABC:032x}-{0xDEF:016x}-01", "tracestate": "shop=1"}


def traces_sent(scripted):
    return [{k: v for k, v in sent if k.startswith("trace")} for sent in scripted.metadata]


async def test_both_clients_send_the_current_trace_and_only_that(scripted):
    for _ in range(2):
        scripted.answer(pb.Job())
        scripted.answer(SNAPSHOT, finished())
    scripted.answer(pb.Job())
    with Client(scripted.url) as blocking:
        async with AsyncClient(scripted.url) as client:
            with trace.use_span(SPAN):
                blocking.submit("p")
                blocking.generate("p")
                await client.submit("p")
                await client.generate("p")
            blocking.submit("p")

    assert traces_sent(scripted) == [HEADERS] * 4 + [{}]


def test_client_works_without_opentelemetry(scripted):
    scripted.answer(pb.Job())
    program = (
        "import sys; sys.modules['opentelemetry'] = None; import denoised; "
        f"denoised.Client('{scripted.url}').submit('p')"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)

    assert traces_sent(scripted) == [{}]
