from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    admin: bool = False
    classes: tuple[str, ...] = ()  # empty: every class
    max_streams: int | None = None
    trace: str = ""  # the call's W3C traceparent, then a space and its tracestate

    def in_trace(self, traceparent: str | None, tracestate: str | None) -> Self:
        if not traceparent:
            return self
        return replace(self, trace=f"{traceparent.strip()[:128]} {(tracestate or '')[:512]}")

    def may_see(self, tenant: str) -> bool:
        return self.admin or tenant == self.tenant


# Whoever calls a server that has no keys.
ANYONE = Caller(tenant="", admin=True)
