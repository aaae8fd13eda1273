"""A gRPC server that answers from a script, for what ours cannot be made to say on cue."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from denoised.v1 import images_pb2 as pb


class ScriptedServer(grpc.GenericRpcHandler):
    """Each call takes the next answer: messages, of which the last may be a refusal."""

    def __init__(self):
        self.answers = []
        self.calls = []
        self.metadata = []
        self._server = grpc.server(ThreadPoolExecutor(2), [self])
        self.url = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def answer(self, *messages):
        self.answers.append(messages)

    def stop(self):
        self._server.stop(None).wait()

    def service(self, details):
        def play(request, context):
            self.calls.append((details.method.rpartition("/")[2], request))
            self.metadata.append(context.invocation_metadata())
            for message in self.answers.pop(0):
                if isinstance(message, status_pb2.Status):
                    context.abort_with_status(rpc_status.to_status(message))
                yield message if isinstance(message, bytes) else message.SerializeToString()

        return grpc.unary_stream_rpc_method_handler(play)


def refusal(code, reason=None, *, retry_after=None, message="refused", **metadata):
    details = []
    if reason:
        details.append(
            error_details_pb2.ErrorInfo(domain="denoised", reason=reason, metadata=metadata)
        )
    if retry_after:
        details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=retry_after)))
    status = status_pb2.Status(code=grpc.StatusCode[code].value[0], message=message)
    for detail in details:
        packed = Any()
        packed.Pack(detail)
        status.details.append(packed)
    return status


DROP = refusal("UNAVAILABLE")
SNAPSHOT = pb.JobEvent(snapshot=pb.Job(id="j1", state=pb.JOB_STATE_QUEUED))


def finished(state=pb.JOB_STATE_SUCCEEDED, **fields):
    return pb.JobEvent(finished=pb.Job(id="j1", state=state, **fields))
