"""Train on corrected masks, and score the resulting models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from monai.transforms import Compose

from shared_ops.bundling import Bundle
from shared_ops.bundling.bundle import StageWeights
from shared_ops.datasets.labelled_dataset import LabelledDataset
from shared_ops.handlers.mlflow_run import MlflowRun
from shared_ops.images.geometry import make_ras_grid
from shared_ops.images.label_ids import remap_labels
from shared_ops.images.resample import resample_volume
from shared_ops.inferers.scans import segment_crops, segment_or_empty, segment_scan
from shared_ops.io.checks import check_labels, find_present_ids, read_scan
from shared_ops.io.nifti import write_array
from shared_ops.io.reader import read_labels
from shared_ops.metrics.label_mapping import MAX_ABSENT
from shared_ops.metrics.overlap import compute_dice, compute_mean_or_zero
from shared_ops.registration.head import SIDES
from shared_ops.training.plans import build_plan_from_bundle, get_model_type
from shared_ops.training.runner import FINE_TUNING, make_epoch_settings
from shared_ops.training.stages import run_training_plan
from shared_ops.transforms import ReadScand
from shared_ops.transforms.anchoring import AnchorTargetsd
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import Case, DataDict

# Without the original training data, a higher learning rate causes catastrophic forgetting.
FINE_TUNING_SETTINGS = {"schedule": FINE_TUNING | {"peak": 0.03}, "freeze_norm_after": 0}
_MIN_VALIDATION_DICE = 0.3
# In 1 - Dice. Smaller differences are rounding differences between machines.
_MIN_CORRECTION_SIZE = 0.005


class CorrectionScores(NamedTuple):
    correction_dice: float
    validation_dice: float


class CorrectionEvaluator:
    """Score models on `corrections`, weighting each structure by the size of its correction.

    Raises:
        UsageError: no mask differs from the prediction of `initial_model`, or that model fails on
            the `validation` cases.
    """

    def __init__(
        self, initial_model: Bundle, corrections: Sequence[Case], validation: Sequence[Case]
    ) -> None:
        self.corrections = corrections
        self.validation = validation
        self.correction_sizes = 1 - _score_served_masks(initial_model, corrections)
        is_corrected = (self.correction_sizes > _MIN_CORRECTION_SIZE).any(0)
        self.corrected_ids: list[int] = (np.flatnonzero(is_corrected) + 1).tolist()
        if not self.corrected_ids:
            raise UsageError("the submitted masks equal the predictions; nothing was corrected")
        validation_dice = self._score_validation(initial_model)
        if validation and validation_dice < _MIN_VALIDATION_DICE:
            raise UsageError(
                f"the model's Dice on the validation cases is {validation_dice:.2f}, below "
                f"{_MIN_VALIDATION_DICE}; check that their masks have all of its label ids"
            )
        correction_dice = self._average_dice(1 - self.correction_sizes)
        self.initial_scores = CorrectionScores(correction_dice, validation_dice)

    def score_model(self, model: Bundle) -> CorrectionScores:
        return CorrectionScores(self.score_corrections(model), self._score_validation(model))

    def score_corrections(self, model: Bundle) -> float:
        return self._average_dice(_score_served_masks(model, self.corrections))

    def _average_dice(self, dice: np.ndarray) -> float:
        return float(np.average(dice, weights=self.correction_sizes))

    def _score_validation(self, model: Bundle) -> float:
        case_means = map(compute_mean_or_zero, _compute_dice_scores(model, self.validation))
        return compute_mean_or_zero(np.array(list(case_means)))


def build_training_cases(
    corrections: Sequence[Case], model: Bundle, work_directory: Path
) -> tuple[list[Case], dict[str, str]]:
    """Return the training cases for `model`, and the cause for each unusable scan."""
    cases = []
    failures = {}
    for index, case in enumerate(corrections):
        try:
            with unwrap_user_errors():
                if get_model_type(model) == "unet":
                    cases += _extract_crops(case, model, work_directory / str(index))
                else:
                    _require_complete_labels(case, model)
                    cases.append({key: case[key] for key in ("image", "label")})
        except ImageError as error:
            failures[case["image"]] = str(error)
    return cases, failures


def train_on_corrections(
    model: Bundle,
    cases: list[Case],
    corrected_ids: list[int],
    steps: int,
    directory: Path,
    tracking_run: MlflowRun | None,
) -> Bundle:
    """Fine-tune each stage; labels other than `corrected_ids` keep its prediction as the target."""
    plan = build_plan_from_bundle(model)
    network = model.get("network")
    for stage, (_, stage_settings) in plan.stages.items():
        anchor = AnchorTargetsd(getattr(network, stage, network), corrected_ids)
        is_refiner = stage == "refiner"
        loss = "BCEWithLogitsLoss" if is_refiner else "CrossEntropyLoss"
        stage_settings["loss"] = {"_target_": f"torch.nn.{loss}"}
        stage_settings["train#dataloader#batch_transform"] = Compose([anchor])
        stage_settings["train#dataloader#keys"] = ["image", "label", *["organ"] * is_refiner]
    settings = make_epoch_settings(steps) | FINE_TUNING_SETTINGS | {"device": model.get("device")}
    dataset = LabelledDataset(cases, [], model.names, model.get("modality"))
    return run_training_plan(plan, settings, dataset, model, directory, tracking_run)


def interpolate_weights(
    initial_model: Bundle, tuned_model: Bundle, fraction: float
) -> dict[str, StageWeights]:
    """Return each stage's weights between `initial_model` (0) and `tuned_model` (1)."""
    stages = initial_model.get_all_stages()
    for name, tuned in tuned_model.get_all_stages().items():
        if name != "body_part":
            weights = {
                key: torch.lerp(initial, tuned.weights[key].to(initial), fraction)
                if initial.is_floating_point()
                else initial
                for key, initial in stages[name].weights.items()
            }
            stages[name] = replace(
                tuned, weights=weights, provenance=tuned.provenance | {"share": fraction}
            )
    return stages


def _read_case(case: Case, model: Bundle) -> DataDict:
    return ReadScand(model.get("modality"), model.get("labels"), label_ids=[*model.names])(case)


def _compute_dice_scores(model: Bundle, cases: Sequence[Case]) -> np.ndarray:
    """Return the Dice by case and structure."""
    segment = partial(segment_crops if get_model_type(model) == "unet" else segment_scan, model)
    scores = []
    for case in cases:
        data = _read_case(case, model)
        mask = segment_or_empty(segment, data["scan"])
        scores.append(compute_dice(mask, data["truth"].array, len(model.names)))
    return np.array(scores)


def _score_served_masks(model: Bundle, cases: Sequence[Case]) -> np.ndarray:
    """Return the Dice of the inference output, by case (or side of a head) and structure.

    A rejected scan scores 0, and a structure that both masks lack scores 1.
    """
    if get_model_type(model) != "unet":
        return np.nan_to_num(_compute_dice_scores(model, cases), nan=1)
    class_count = len(SIDES) * len(model.names)
    scores = []
    for case in cases:
        scan = read_scan(case["image"], model.get("modality"))
        mask = segment_or_empty(partial(segment_scan, model), scan)
        scores.append(compute_dice(mask, read_labels(case["label"]).array, class_count))
    return np.nan_to_num(np.reshape(scores, (-1, len(model.names))), nan=1)


def _require_complete_labels(case: Case, model: Bundle) -> None:
    """Reject an incomplete mask, from which the model would learn to omit structures."""
    data = _read_case(case, model)
    labelled_ids = find_present_ids(data["truth"].array)
    missing_ids = find_present_ids(segment_scan(model, data["scan"])) - labelled_ids
    if len(missing_ids) > MAX_ABSENT or not labelled_ids:
        raise ImageError(
            case["label"],
            f"lacks {len(missing_ids)} structures that the model detects (limit {MAX_ABSENT}); "
            "submit a complete mask",
        )


def _extract_crops(case: Case, model: Bundle, directory: Path) -> list[Case]:
    """Write each side's crop as the network reads it: tight, and mirrored to a left side."""
    data = model.get("preprocessing")({"image": case["image"]})
    label_count = len(model.names)
    ground_truth = read_labels(case["label"])
    check_labels(ground_truth, data["scan"], range(1, 1 + label_count * len(data["grids"])))
    directory.mkdir()
    crops = []
    for side, (image, grid) in enumerate(zip(data["image"], data["grids"], strict=True)):
        mapping = {side * label_count + label_id: label_id for label_id in model.names}
        side_labels = torch.from_numpy(remap_labels(ground_truth.array, mapping))
        label = resample_volume(side_labels, ground_truth.grid, grid, nearest=True)
        # A resected side, or one outside the scan, provides no training crop.
        if not label.any():
            continue
        prediction = model.get("inferer").predict_crop(image, model.get("network"))
        crops.append({key: str(directory / f"{side}_{key}.nii") for key in ("image", "label")})
        for volume, path in zip((image, label), crops[-1].values(), strict=True):
            array = prediction.to_network_frame(volume).cpu().numpy()
            write_array(array, make_ras_grid(array.shape, grid.spacing.tolist()), Path(path))
    if not crops:
        raise ImageError(ground_truth.path, "has no labelled voxel in the hippocampus region")
    return crops
