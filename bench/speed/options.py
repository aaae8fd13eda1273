from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    model: str
    devices: list[str]
    speed: str
    peers: list[str]
    batch_cap: int
    rounds: int
    calls: int
    jobs: int
    window: float
    telemetry: bool
    out: Path
