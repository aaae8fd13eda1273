from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import denoised
from denoised_server.monitoring.exporting import start_tracing
from tests.support.receiver import SECRET, Receiver
from tests.support.server import Server, wait_until

TRACE_ID, SPAN_ID = "ab" * 16, "cd" * 8


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _context):
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                self.spans += scope.spans
        return trace_service_pb2.ExportTraceServiceResponse()

    def named(self, name):
        return [span for span in self.spans if span.name == name]


@pytest.fixture
def collector():
    server, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    collector.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    server.start()
    yield collector
    server.stop(0)


def test_one_connected_trace_from_the_client_through_a_child_and_a_restart(serve, collector):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(collector.url)))
    with Receiver() as receiver:
        config = f"""
            isolation = "process"
            memory.device = 1500
            webhooks = {{ allow = ["{receiver.url}/"], secret = "{SECRET}" }}
            models.a.source = "fake:step=0.02"
            models.b.source = "fake:step=0.02"
            scheduler.max_batch_size = 1
        """
        server, rpc = serve(None, config=config, env=collector.env)
        rpc.run(model="b")
        with (
            denoised.Client(server.url) as client,
            provider.get_tracer("shop").start_as_current_span("checkout"),
        ):
            job = client.submit("secret", model="a", steps=150, webhook_url=f"{receiver.url}/hook")
        rpc.wait_for_step(job, 1)
        rpc.run(model="a", priority="premium")
        wait_until(lambda: collector.named("pause"))
        server.kill()
        server.start()
        (webhook,) = wait_until(lambda: collector.named("webhook"))

    (root,) = collector.named("checkout")
    spans = [span for span in collector.spans if span.trace_id == root.trace_id]
    (whole,) = [span for span in spans if span.parent_span_id == root.span_id]
    parts = [span for span in spans if span.parent_span_id == whole.span_id]
    assert len(spans) == 2 + len(parts)
    assert {span.name for span in parts} == {
        *("queue", "load", "encode", "denoise", "pause", "decode", "webhook")
    }
    assert job.id in str(whole.attributes)
    assert "secret" not in str(spans)
    assert (
        f"{root.trace_id.hex()}-{webhook.span_id.hex()}" in receiver.posts[0].headers["traceparent"]
    )


def test_callers_choice_not_to_sample_holds_and_a_bad_traceparent_starts_afresh(serve, collector):
    server, rpc = serve(env={**collector.env, "OTEL_BSP_SCHEDULE_DELAY": "600000"})
    for traceparent in (f"00-{TRACE_ID}-{SPAN_ID}-00", "nonsense"):
        rpc.options["metadata"] = [("traceparent", traceparent)]
        job = rpc.run(prompt="[oom]")
    server.terminate()

    (span,) = collector.named("job")
    assert job.id in str(span.attributes)
    assert (span.parent_span_id, span.status.message) == (b"", "OUT_OF_MEMORY")


@pytest.mark.parametrize(
    "off", [{}, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}]
)
def test_nothing_is_exported_unless_asked(monkeypatch, collector, off):
    for name, value in ({**collector.env, **off} if off else {}).items():
        monkeypatch.setenv(name, value)

    assert start_tracing() is None


def test_unknown_exporter_gets_one_clear_message(tmp_path):
    server = Server(tmp_path, env={"OTEL_TRACES_EXPORTER": "jaeger"})

    assert "OTEL_TRACES_EXPORTER names 'jaeger'" in server.only_error()
