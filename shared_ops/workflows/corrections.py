"""Fine-tune a bundle on a few corrected masks, without its training data."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shared_ops.adaptation.corrections import (
    CorrectionEvaluator,
    build_training_cases,
    interpolate_weights,
    train_on_corrections,
)
from shared_ops.adaptation.runner import open_initial_model
from shared_ops.bundling import Bundle
from shared_ops.bundling.export import rewrite_bundle
from shared_ops.training.runner import start_tracking_run
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.utils.types import Case

STEPS = 50
MAX_VALIDATION_DICE_DROP = 0.01
# From the initial weights (0) to the fine-tuned ones (1). The first accepted candidate is kept.
INTERPOLATION_FRACTIONS = (1, 0.5, 0.25)


@dataclass(frozen=True)
class FineTuningResult:
    """MONAI Label returns these fields to its client.

    Attributes:
        bundle: None if no candidate was accepted.
        corrections, validation: the Dice before and after.
        unused: the cause for each unusable scan.
    """

    bundle: Path | None
    corrections: tuple[float, float]
    validation: tuple[float, float] | None
    unused: dict[str, str]


def fine_tune_on_corrections(
    cases: Sequence[Case],
    bundle: str | Path,
    target: str | Path,
    validation: Sequence[Case] = (),
    device: str = "auto",
    steps: int = STEPS,
    track: bool = True,
    current: str | Path | None = None,
    unused: Mapping[str, str] | None = None,
) -> FineTuningResult:
    """Fine-tune `bundle` on `cases`, each an `image` and its complete `label`.

    Args:
        target: the directory to create for the new bundle.
        validation: cases whose mean Dice may fall by at most 0.01 below that of `bundle`.
        steps: per network.
        track: record the training in MLflow, beside `target`.
        current: an earlier fine-tuned version of `bundle`, whose Dice on the corrections the new
            weights must exceed.
        unused: the cause for each scan that the caller has excluded; it is added to the result.

    Raises:
        UsageError: no case is usable or differs from the prediction, or an argument is invalid.
    """
    target = Path(target).resolve()
    if target.exists():
        raise UsageError(f"{target}: exists already; target must be a new directory")
    with unwrap_user_errors(), tempfile.TemporaryDirectory(prefix="shiftseg-") as directory:
        work_directory = Path(directory)
        initial_model = open_initial_model(bundle, device, steps)
        torch_device = initial_model.get("device")
        training, failures = build_training_cases(cases, initial_model, work_directory)
        unused = {**(unused or {}), **failures}
        if not training:
            name = initial_model.inherited_metadata["name"]
            raise UsageError(f"no correction suits {name}: {unused or 'none was submitted'}")
        usable_cases = [case for case in cases if case["image"] not in unused]
        evaluator = CorrectionEvaluator(initial_model, usable_cases, validation)
        baseline = evaluator.initial_scores
        if current and Path(current).resolve() != initial_model.root:
            current_dice = evaluator.score_corrections(Bundle(current, device=torch_device))
            baseline = baseline._replace(correction_dice=current_dice)
        with start_tracking_run(
            "corrections", target.parent, work_directory, {"steps": steps}, track
        ) as tracking_run:
            tuned_model = train_on_corrections(
                initial_model,
                training,
                evaluator.corrected_ids,
                steps,
                work_directory,
                tracking_run,
            )
        for fraction in INTERPOLATION_FRACTIONS:
            stages = interpolate_weights(initial_model, tuned_model, fraction)
            rewrite_bundle(initial_model, work_directory / "candidate", stages=stages)
            candidate = Bundle(work_directory / "candidate", device=torch_device)
            scores = evaluator.score_model(candidate)
            has_improved = scores.correction_dice > baseline.correction_dice
            validation_drop = baseline.validation_dice - scores.validation_dice
            if is_accepted := has_improved and validation_drop <= MAX_VALIDATION_DICE_DROP:
                rewrite_bundle(candidate, target)
                break
    return FineTuningResult(
        target if is_accepted else None,
        (baseline.correction_dice, scores.correction_dice),
        (baseline.validation_dice, scores.validation_dice) if validation else None,
        unused,
    )
