"""Prepare studies for the student: segment, crop and register the contrast scan, with a cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from shared_ops import ranks
from shared_ops.bundling.bundle import Bundle
from shared_ops.images.regions import expand_box, find_bounding_box
from shared_ops.inferers.scans import segment_scan
from shared_ops.inputs.studies import is_paired, report_failure
from shared_ops.io.cache_keys import get_cache_path
from shared_ops.io.checks import read_scan
from shared_ops.io.field_of_view import find_longitudinal_axis
from shared_ops.io.volume import Volume
from shared_ops.registration import register_volumes
from shared_ops.registration.aligned import AlignedStudy
from shared_ops.transforms.scan import ReadScand
from shared_ops.utils.errors import UsageError, unwrap_user_errors
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import PHASES, Case

# Two phases of one patient have a similarity of about 0.9, and two patients 0.65 or less.
SAME_PATIENT_SIMILARITY = 0.72
MAX_FOLDED_FRACTION = 0.01
_SAME_SCAN_SIMILARITY = 0.995
_MARGIN_MM = 45
# Organs that are this much darker with contrast than without indicate swapped phases.
_SWAPPED_HU = 10


@dataclass
class PairRegistrar:
    """Create an `AlignedStudy` for each paired case, and cache it in `cache_dir`.

    After a call, `failures` has the cause for each unusable study, by name.

    Args:
        teacher: segments the contrast scans.
        registration: the last stage: "deformable" or, as a control, "affine" or "none".
        reader: reads labelled cases. If set, a contrast scan with ground truth keeps that.
    """

    teacher: Bundle
    cache_dir: str | Path
    device: str | torch.device
    registration: str = "deformable"
    reader: ReadScand | None = None

    def __post_init__(self) -> None:
        self.failures: dict[str, str] = {}

    def __call__(self, cases: Sequence[Case]) -> list[Case]:
        """Return the usable `cases`; paired ones get the path of their `aligned` study."""
        usable = [case for case in cases if not is_paired(case)]
        pairs = [case for case in cases if is_paired(case)]
        label_files = {case["image"]: case["label"] for case in usable} if self.reader else {}
        register_case = partial(self._try_register_case, label_files)
        outcomes = ranks.distributed_map(register_case, pairs, "Labelling and registering")
        for case, outcome in zip(pairs, outcomes, strict=True):
            if isinstance(outcome, Path):
                usable.append(case | {"aligned": str(outcome)})
            else:
                self.failures[case["name"]] = outcome
        return usable

    def _try_register_case(self, label_files: Mapping[str, str], case: Case) -> Path | str:
        """Return the path of the aligned study, or the cause of the failure."""
        try:
            with unwrap_user_errors():
                return self._get_or_register_study(case, label_files.get(case["contrast"]))
        except ImageError as error:
            report_failure(case["name"], str(error))
            return str(error)

    @cached_property
    def _teacher_key(self) -> list[object]:
        weights = sorted(self.teacher.weights_path.parent.iterdir())
        return [[*map(compute_file_hash, weights)], self.teacher.config]

    def _get_or_register_study(self, case: Case, label: str | None) -> Path:
        files = [case[phase] for phase in PHASES] + ([label] if label else [])
        label_source = [vars(self.reader)] if label else self._teacher_key
        path = get_cache_path(
            Path(str(self.cache_dir)), files, [*label_source, self.registration], ".npz"
        )
        if not path.exists():
            self._register_pair(*files).save(path)
        return path

    def _register_pair(
        self, noncontrast: str, contrast: str, label: str | None = None
    ) -> AlignedStudy:
        modality = self.teacher.get("modality")
        fixed = read_scan(noncontrast, modality)
        if label and self.reader:
            case = self.reader({"image": contrast, "label": label})
            moving = case["scan"]
            labels = case["truth"].array
        else:
            moving = read_scan(contrast, modality)
            labels = segment_scan(self.teacher, moving)
        moving, labels = _crop_to_organs(moving, labels)
        registration = register_volumes(fixed, moving, torch.device(self.device), self.registration)
        study = AlignedStudy.from_registration(registration, labels, moving.grid)
        if self.registration == "deformable":
            _check_registration(study, fixed, moving, self.device)
        return study


def _crop_to_organs(scan: Volume, labels: np.ndarray) -> tuple[Volume, np.ndarray]:
    """Crop along the longitudinal axis only: body wall and spine stabilise the registration."""
    organs = find_bounding_box(torch.from_numpy(labels))
    if organs is None:
        raise ImageError(scan.path, "the starting model detects no organ in it")
    axis = find_longitudinal_axis(scan.grid)
    margins = list(scan.grid.shape)
    margins[axis] = round(_MARGIN_MM / scan.grid.spacing[axis])
    box = expand_box(organs, margins, scan.grid.shape)
    return scan.crop(box), labels[box]


def _check_registration(
    study: AlignedStudy, fixed: Volume, moving: Volume, device: str | torch.device
) -> None:
    similarity = study.similarity["deformable"]
    if similarity < SAME_PATIENT_SIMILARITY or study.folded > MAX_FOLDED_FRACTION:
        raise ImageError(
            moving.path,
            f"cannot be registered to {fixed.path}: similarity {similarity:.2f} (minimum "
            f"{SAME_PATIENT_SIMILARITY}), {study.folded:.1%} folded (maximum "
            f"{MAX_FOLDED_FRACTION:.0%}); check that both scans are of one patient",
        )
    if study.similarity["none"] > _SAME_SCAN_SIMILARITY:
        raise ImageError(moving.path, f"is the same scan as {fixed.path}")
    organs = study.warp_labels(fixed.grid, device)[0].cpu().numpy() > 0
    if not organs.any():
        raise ImageError(fixed.path, f"contains none of the organs of {moving.path}")
    noncontrast_hu = np.median(fixed.array[organs])
    contrast_hu = np.median(moving.array[study.labels > 0])
    if noncontrast_hu > contrast_hu + _SWAPPED_HU:
        raise ImageError(
            fixed.path,
            f"its organs have {noncontrast_hu:.0f} HU, and those of the contrast scan "
            f"{contrast_hu:.0f} HU; are the phases swapped?",
        )


def register_cases(alignment: PairRegistrar, cases: Sequence[Case], needed: bool) -> list[Case]:
    """Return `alignment(cases)`; raise `UsageError` if studies are `needed` and none is usable."""
    usable = alignment(cases)
    if needed and not any(map(is_paired, usable)):
        raise UsageError("none of the training studies could be used; see the errors above")
    return usable
