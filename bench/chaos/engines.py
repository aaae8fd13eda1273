from dataclasses import dataclass

from denoised_server.command import ENGINE


@dataclass(frozen=True, slots=True)
class Engine:
    factory: str  # "module:name"
    model: str
    log_seconds: float | None = None  # between step log segments, where it is traced

    @property
    def is_fake(self) -> bool:
        return self.model.startswith("fake:")


DEMO = Engine(ENGINE, "demo")


def fake(step_seconds: float) -> Engine:
    return Engine("tests.support.fake_engine:FakeEngine", f"fake:step={step_seconds}")
