"""Learning-rate schedules: functions of a run's progress (0..1) and epoch (from 1)."""

from collections.abc import Callable
from dataclasses import dataclass

Schedule = Callable[[float, int], float]


@dataclass(frozen=True)
class LinearDecay:
    """Rises to `peak` until `warmup`, holds until `hold`, then falls to 0 at the end."""

    warmup: float
    hold: float
    peak: float = 1.0

    def __call__(self, progress: float, epoch: int) -> float:
        rising = 0.1 + 0.9 * progress / self.warmup if self.warmup else 1.0
        return self.peak * max(0.0, min(1.0, rising, (1 - progress) / (1 - self.hold)))


@dataclass(frozen=True)
class StepDecay:
    """Multiplies by `factor` after every `epochs` epochs."""

    epochs: int
    factor: float

    def __call__(self, progress: float, epoch: int) -> float:
        return self.factor ** ((epoch - 1) // self.epochs)
