"""Balanced accuracy of a domain classifier, with a confidence interval over subjects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Loads scipy.stats lazily, which is slow to import.


@dataclass(frozen=True, eq=False)
class DomainClassificationResult:
    """`confusion[i, j]` counts the subjects of `domains[i]` classified as `domains[j]`."""

    domains: Sequence[str]
    confusion: np.ndarray

    @property
    def subjects(self) -> np.ndarray:
        return self.confusion.sum(1)

    @property
    def accuracy(self) -> float:
        """Balanced accuracy: the mean of the per-domain recalls."""
        return float(np.mean(self.confusion.diagonal() / self.subjects))

    @property
    def chance(self) -> float:
        return 1 / len(self.domains)

    @property
    def interval(self) -> tuple[float, float]:
        """95% CI: per-domain Wilson intervals, combined by MOVER (Zou and Donner, 2008).

        Unlike a bootstrap interval, it has a nonzero width at an accuracy of 1.
        """
        counts = zip(self.confusion.diagonal().tolist(), self.subjects.tolist(), strict=True)
        limits = np.array(
            [scipy.stats.binomtest(k, n).proportion_ci(method="wilson") for k, n in counts]
        )
        recalls = (self.confusion.diagonal() / self.subjects)[:, None]
        below, above = np.linalg.norm(limits - recalls, axis=0) / len(self.domains)
        return self.accuracy - float(below), self.accuracy + float(above)

    def get_report_fields(self) -> dict[str, Any]:
        return {
            "balanced_accuracy": round(self.accuracy, 4),
            "interval": [round(limit, 4) for limit in self.interval],
            "chance": round(self.chance, 4),
            "domains": list(self.domains),
            "confusion": self.confusion.tolist(),
        }

    def format_summary(self) -> str:
        low, high = self.interval
        return (
            f"{self.accuracy:.2f} (95% interval {low:.2f} to {high:.2f}; chance {self.chance:.2f})"
        )

    def format_lines(self) -> list[str]:
        rows = [["predicted:", *self.domains]]
        rows += [
            [name, *map(str, row)] for name, row in zip(self.domains, self.confusion, strict=True)
        ]
        width = max(len(cell) for row in rows for cell in row) + 2
        table = ["".join(cell.rjust(width) for cell in row) for row in rows]
        return [f"Balanced accuracy on unseen subjects: {self.format_summary()}", *table]
