"""Seconds as the contract's messages hold them."""

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp


def duration(seconds: float) -> Duration:
    whole, micros = divmod(round(max(seconds, 0) * 1e6), 1_000_000)
    return Duration(seconds=whole, nanos=micros * 1000)


def timestamp(seconds: float) -> Timestamp:
    since_epoch = duration(seconds)
    return Timestamp(seconds=since_epoch.seconds, nanos=since_epoch.nanos)


def seconds_of(value: Duration | Timestamp) -> float:
    return value.seconds + value.nanos / 1e9
