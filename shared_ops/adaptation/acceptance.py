"""The decision between the adapted and the starting weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AcceptanceResult:
    """The outcome of a strategy's acceptance criteria.

    Attributes:
        summary: the measured values, one sentence each.
        rejection_reasons: the violated criteria; without any, the adapted weights are accepted.
        unverified_reason: why the data cannot verify a gain; None if it does.
        metrics: the values to log in MLflow.
    """

    summary: list[str]
    rejection_reasons: list[str]
    unverified_reason: str | None
    metrics: dict[str, float]

    @property
    def is_accepted(self) -> bool:
        return not self.rejection_reasons

    @property
    def is_verified(self) -> bool:
        return self.is_accepted and not self.unverified_reason

    def format_lines(self) -> list[str]:
        """Return the summary and the decision, for the console and the report."""
        if not self.is_accepted:
            decision = [*self.rejection_reasons, "The bundle keeps the starting weights."]
        else:
            decision = ["The bundle has the adapted weights."]
            if self.unverified_reason:
                decision.append(f"The gain is not verified: {self.unverified_reason}.")
        return self.summary + decision
