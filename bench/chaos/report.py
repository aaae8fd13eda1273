from dataclasses import dataclass, field

_VIOLATIONS_SHOWN = 20


class ChaosError(Exception):
    """A scenario could not go on, such as with a server that does not come back."""


@dataclass
class Report:
    title: str
    figures: dict[str, object] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)

    def require(self, holds: object, violation: str) -> None:
        if not holds:
            self.violations.append(violation)

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self.figures.items()]
        lines += [f"VIOLATION: {text}" for text in self.violations[:_VIOLATIONS_SHOWN]]
        lines.append(f"violations: {len(self.violations)}")
        return "\n  ".join([self.title, *lines])
