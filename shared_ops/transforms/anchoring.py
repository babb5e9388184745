"""Fine-tuning targets: the corrected labels, and elsewhere the initial model's prediction."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from monai.transforms import Transform
from torch import nn

from shared_ops.runtime.device import make_autocast_context
from shared_ops.utils.types import DataDict


class AnchorTargetsd(Transform):
    """Replace a batch's `label` with the probabilities of `teacher`, except for `corrected_ids`.

    In a refiner's batch, `organ` holds the label id of each patch.
    """

    def __init__(self, teacher: nn.Module, corrected_ids: Collection[int]) -> None:
        self.teacher = teacher
        self.corrected_ids = torch.tensor(list(corrected_ids))

    @torch.no_grad()
    def __call__(self, data: DataDict) -> DataDict:
        image = data["image"]
        label = data["label"].long()
        with make_autocast_context(image.device):
            logits = self.teacher(image).float()
        corrected_ids = self.corrected_ids.to(image.device)
        if "organ" in data:
            is_corrected = torch.isin(data["organ"].to(image.device), corrected_ids).view(
                -1, 1, 1, 1, 1
            )
            return {"image": image, "label": torch.where(is_corrected, label, logits.sigmoid())}
        predicted = logits.argmax(1, keepdim=True)
        is_corrected = torch.isin(label, corrected_ids) | torch.isin(predicted, corrected_ids)
        one_hot_label = F.one_hot(label[:, 0], logits.shape[1]).movedim(-1, 1)
        return {
            "image": image,
            "label": torch.where(is_corrected, one_hot_label, logits.softmax(1)),
        }
