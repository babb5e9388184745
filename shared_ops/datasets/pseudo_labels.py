"""Complete partial labels with a teacher's confident predictions."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from monai.transforms import Transform
from torch import Tensor

from shared_ops.bundling.bundle import Bundle
from shared_ops.bundling.teacher import open_teacher
from shared_ops.images.filters import erode_mask
from shared_ops.images.label_ids import IGNORED_ID
from shared_ops.inferers.scans import add_prediction
from shared_ops.io.checks import find_present_ids
from shared_ops.transforms.batch import to_plain_tensor
from shared_ops.utils.files import compute_file_hash
from shared_ops.utils.image_errors import ImageError
from shared_ops.utils.types import Case, DataDict

# An uncertain mask often misses part of its organ, which must not be learned as background.
_IGNORED_MARGIN_MM = 20


def merge_partial_label(
    partial_label: Tensor,
    prediction: Tensor,
    spacing: Sequence[float],
    covered_ids: Collection[int],
    uncertain_ids: Collection[int],
    enclosed_ids: Collection[int],
    outline_mm: float,
    ignored_margin_mm: float = _IGNORED_MARGIN_MM,
) -> Tensor:
    """Merge a label map that has only `covered_ids` with a teacher's `prediction` (uint8, X, Y, Z).

    Args:
        spacing: of both maps, in mm.
        uncertain_ids: predicted structures that become `IGNORED_ID`, as does the background within
            `ignored_margin_mm` of them.
        enclosed_ids: predicted structures that are kept inside a covered one, as vessels are.
        outline_mm: within this distance of a covered structure's surface, `prediction` is used, so
            that outlines follow the teacher's labelling protocol. With 0, the label is used.
    """

    def select_labels(label_ids: Collection[int]) -> Tensor:
        return torch.isin(prediction, prediction.new_tensor(list(label_ids)))

    merged = prediction.clone()
    is_uncertain = select_labels(uncertain_ids)
    is_in_margin = ~erode_mask(~is_uncertain, spacing, ignored_margin_mm)
    merged[is_uncertain | (is_in_margin & (prediction == 0))] = IGNORED_ID
    merged[select_labels(covered_ids)] = 0
    for label_id in covered_ids:
        mask = partial_label == label_id
        is_near = ~erode_mask(~mask, spacing, outline_mm)
        merged[is_near & (prediction == label_id)] = label_id
        merged[erode_mask(mask, spacing, outline_mm) & ~select_labels(enclosed_ids)] = label_id
    return merged


class CompleteLabelsd(Transform):
    """Complete the `truth` of a case whose datalist entry lists the `structures` that it covers.

    Other cases pass unchanged. The result gets `pseudo_labelled_ids`.

    Args:
        labels: names of the label ids, from 1. The teacher's labels must begin with them.
        teacher_bundle: by default the shipped CT cascade.
        min_quality: a predicted structure of lower quality is excluded from the loss.
        outline_mm: see `merge_partial_label`.
        enclosed_labels: names of its `enclosed_ids`.
    """

    def __init__(
        self,
        labels: Sequence[str],
        teacher_bundle: str | Path | None = None,
        device: str | torch.device = "cpu",
        min_quality: float = 0.75,
        outline_mm: float = 1.5,
        enclosed_labels: Sequence[str] = ("inferior_vena_cava", "portal_and_splenic_vein"),
    ) -> None:
        self.label_ids = {name: label_id for label_id, name in enumerate(labels, 1)}
        self.teacher_bundle = teacher_bundle
        self.device = device
        self.min_quality = min_quality
        self.outline_mm = outline_mm
        self.enclosed_ids = {self.label_ids[name] for name in labels if name in enclosed_labels}

    @cached_property
    def teacher(self) -> Bundle:
        return open_teacher(self.teacher_bundle, list(self.label_ids), self.device)

    def get_cache_key(self, cases: Sequence[Case]) -> list[object]:
        """Return what the completed labels of `cases` depend on; nothing if none is partial."""
        if not any("structures" in case for case in cases):
            return []
        settings = [self.min_quality, self.outline_mm, sorted(self.enclosed_ids)]
        return [compute_file_hash(self.teacher.weights_path), *settings]

    def __call__(self, data: DataDict) -> DataDict:
        if "structures" not in data:
            return data
        ground_truth = data["truth"]
        covered_ids = {self.label_ids[name] for name in data["structures"]}
        if extra_ids := sorted(find_present_ids(ground_truth.array) - covered_ids):
            raise ImageError(
                ground_truth.path, f'has label ids {extra_ids} that "structures" omits'
            )
        pseudo_labelled_ids = set(self.label_ids.values()) - covered_ids
        prediction, quality = self._predict_labels(data)
        uncertain_ids = {i for i in pseudo_labelled_ids if quality.get(i, 1) < self.min_quality}
        merged = merge_partial_label(
            torch.from_numpy(ground_truth.array).to(self.device),
            prediction,
            ground_truth.grid.spacing.tolist(),
            covered_ids,
            uncertain_ids,
            self.enclosed_ids - covered_ids,
            self.outline_mm,
        )
        completed = replace(ground_truth, array=np.asfortranarray(merged.cpu().numpy()))
        return data | {"truth": completed, "pseudo_labelled_ids": sorted(pseudo_labelled_ids)}

    def _predict_labels(self, data: DataDict) -> tuple[Tensor, dict[int, float]]:
        """Return the teacher's labels on the scan's grid, and their quality by label id."""
        item = self.teacher.get("to_working_grid")({"scan": data["scan"]})
        item = add_prediction(item, self.teacher.get("inferer"), self.teacher.get("network"))
        item = self.teacher.get("postprocessing")(item)
        prediction = to_plain_tensor(item["pred"])[0].to(self.device)
        return prediction * (prediction <= len(self.label_ids)), item["quality"]
