from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

_FILE = "plan.json"


@dataclass(frozen=True)
class Plan:
    """How a peer is to serve. It is a file in the peer's working folder, so workers see it too."""

    port: int
    model: str
    dtype: str
    size: int
    compiled: bool
    devices: list[str]  # one a worker
    threads: int
    delay_ms: int
    batch_cap: int  # images in one pipeline call
    gather: int  # requests that the batcher hands a worker at once, to sort into calls

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(TypeAdapter(Plan).dump_json(self))

    @staticmethod
    def read() -> "Plan":
        return TypeAdapter(Plan).validate_json(Path(_FILE).read_bytes())
