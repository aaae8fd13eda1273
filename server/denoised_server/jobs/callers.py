from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    admin: bool = False
    classes: tuple[str, ...] = ()  # empty: every class
    max_streams: int | None = None

    def may_see(self, tenant: str) -> bool:
        return self.admin or tenant == self.tenant


# Whoever calls a server that has no keys.
ANYONE = Caller(tenant="", admin=True)
