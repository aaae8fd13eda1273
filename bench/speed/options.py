import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from bench.speed.processes import ROOT


@dataclass(frozen=True)
class Options:
    """The command's flags; `--help` describes them."""

    model: str
    devices: list[str]
    dtype: str
    size: int | None
    speed: str
    peers: list[str]
    batch_cap: int
    rounds: int
    calls: int
    jobs: int
    window: float
    telemetry: bool
    out: Path

    @property
    def model_path(self) -> str:
        """For processes that know no `demo`, and have another working folder."""
        if self.model == "demo":
            return str(ROOT / "server/denoised_server/engine/demo")
        path = Path(self.model).expanduser()
        return str(path.resolve()) if path.exists() else self.model

    @property
    def cores(self) -> int:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    @property
    def thread_counts(self) -> list[int]:
        return sorted({1, self.cores})

    @property
    def folder(self) -> Path:
        """For sweeps and results, which hold only for the same model on the same devices."""
        what = (self.model_path, self.devices, self.dtype, self.size, self.batch_cap, self.cores)
        return self.out / hashlib.sha256(repr(what).encode()).hexdigest()[:12]

    def result_file(self, row: str) -> Path:
        return self.folder / f"{row}.{self.speed}{'.telemetry' * self.telemetry}.json"
